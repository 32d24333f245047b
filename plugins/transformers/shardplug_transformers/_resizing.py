"""Keeps a model's head split through `resize_token_embeddings`.

transformers resizes an embedding by assigning its `.data`, which stays sharded. But it builds a new
head, which would be whole on every rank. The method is wrapped, and acts as before on a plain head.
"""

import functools
from typing import Any

import transformers
from torch import nn

import shardplug


@functools.cache
def keep_resized_heads_split() -> None:
    """Wrap the method that builds the new head, once."""
    resize = transformers.PreTrainedModel._get_resized_lm_head

    @functools.wraps(resize)
    def resized(self: Any, old_lm_head: Any, *args: Any, **kwargs: Any) -> Any:
        head = resize(self, old_lm_head, *args, **kwargs)
        if head is not old_lm_head:
            for name, whole in list(head.named_parameters(recurse=False)):
                if shardplug.layout_of(old := getattr(old_lm_head, name)):
                    # Assigning `.data` cuts the new values as the old ones were cut.
                    split = nn.Parameter(old.data, whole.requires_grad)
                    split.data = whole.data
                    setattr(head, name, split)
        return head

    transformers.PreTrainedModel._get_resized_lm_head = resized
