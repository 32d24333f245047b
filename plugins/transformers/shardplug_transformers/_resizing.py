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
        if head is old_lm_head or not any(map(shardplug.layout_of, old_lm_head.parameters())):
            return head
        for name, whole in head.named_parameters(recurse=False):
            # Assigning `.data` cuts the new values as the old ones were cut.
            split = nn.Parameter(getattr(old_lm_head, name).data, whole.requires_grad)
            split.data = whole.data
            setattr(old_lm_head, name, split)
        old_lm_head.in_features, old_lm_head.out_features = head.in_features, head.out_features
        return old_lm_head  # which has the hooks that sharding gave it

    transformers.PreTrainedModel._get_resized_lm_head = resized
