"""A Hugging Face Llama in llama.cpp, with the same weights."""

import ctypes
from pathlib import Path
from typing import Any

import gguf
import llama_cpp as cpp
import numpy as np
import torch
from torch import Tensor

FORMATS = {"float32": "F32", "bfloat16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}
_silent = cpp.llama_log_callback(lambda *_: None)
cpp.llama_log_set(_silent, None)


def convert(model: Any, weights: str, folder: Path) -> Path:
    """Write a float32 model as GGUF, and have llama.cpp convert that to one of FORMATS."""
    config, exact = model.config, folder / "F32.gguf"
    writer = gguf.GGUFWriter(exact, "llama")
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, x in model.named_parameters():
        # transformers rotates a head's two halves against each other, and llama.cpp neighbours.
        if "q_proj" in name or "k_proj" in name:
            x = x.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, [".weight"]), x.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    if weights == "float32":
        return exact
    path, options = folder / f"{FORMATS[weights]}.gguf", cpp.llama_model_quantize_default_params()
    options.ftype = getattr(cpp, f"LLAMA_FTYPE_MOSTLY_{FORMATS[weights]}")
    if cpp.llama_model_quantize(bytes(exact), bytes(path), ctypes.byref(options)):
        raise SystemExit(f"llama.cpp could not write {path}")
    return path


class Generator:
    """Greedy decoding for prompts of one shape. All settings but the sizes are llama.cpp's own."""

    def __init__(self, path: Path, prompts: Tensor, count: int, threads: int) -> None:
        self.prompts, self.count = prompts.tolist(), count
        model = cpp.llama_model_load_from_file(bytes(path), cpp.llama_model_default_params())
        options = cpp.llama_context_default_params()
        options.n_threads = options.n_threads_batch = threads
        options.n_seq_max, options.n_ctx = len(prompts), prompts.numel() + len(prompts) * count
        self._context = cpp.llama_init_from_model(model, options)
        self._batch = cpp.llama_batch_init(prompts.numel(), 0, 1)
        self._vocabulary = cpp.llama_vocab_n_tokens(cpp.llama_model_get_vocab(model))

    def __call__(self) -> Tensor:
        """Generate from an empty cache. Returns the logits of the first new tokens."""
        cpp.llama_memory_clear(cpp.llama_get_memory(self._context), False)
        logits = self._step(self.prompts, 0)
        first, length = torch.tensor(logits), len(self.prompts[0])
        for position in range(length, length + self.count - 1):
            logits = self._step(logits.argmax(1, keepdims=True).tolist(), position)
        return first

    def _step(self, rows: list[list[int]], start: int) -> np.ndarray:
        batch, at = self._batch, 0
        for sequence, tokens in enumerate(rows):
            for offset, token in enumerate(tokens):
                batch.token[at], batch.pos[at] = token, start + offset
                batch.n_seq_id[at], batch.seq_id[at][0] = 1, sequence
                batch.logits[at] = offset == len(tokens) - 1
                at += 1
        batch.n_tokens = at
        if cpp.llama_decode(self._context, batch):
            raise SystemExit("llama.cpp could not decode")
        logits = cpp.llama_get_logits(self._context)
        return np.ctypeslib.as_array(logits, (len(rows), self._vocabulary))
