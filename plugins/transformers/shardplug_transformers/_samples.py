"""Tiny models with random weights, for `shardplug check`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import transformers

_SIZES = {
    "vocab_size": 23,
    "hidden_size": 12,
    "intermediate_size": 10,
    "num_hidden_layers": 1,
    "num_attention_heads": 3,
    "max_position_embeddings": 8,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.2,
}
_GROUPED = {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 4}
#: Grouped heads with tied embeddings, a fused QKV, and an encoder.
_MODELS: list[tuple[Any, str, dict[str, Any]]] = [
    (transformers.AutoModelForCausalLM, "llama", {**_GROUPED, "tie_word_embeddings": True}),
    (transformers.AutoModelForCausalLM, "gpt2", {}),
    (transformers.AutoModelForMaskedLM, "bert", {}),
]


def samples() -> Iterator[partial[Any]]:
    """Each model, called on a batch with padding."""
    ids, mask = torch.randint(3, 23, (2, 5)), torch.ones(2, 5, dtype=torch.long)
    mask[1, 3:] = 0
    for task, name, options in _MODELS:
        model = task.from_config(transformers.AutoConfig.for_model(name, **(_SIZES | options)))
        yield partial(model, input_ids=ids, attention_mask=mask, labels=ids)
