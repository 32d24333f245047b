"""Keeps a parameter split where transformers would put a whole one in its place.

The wrapped functions act as before on plain parameters.
"""

import functools
from typing import Any

import transformers
from torch import Tensor, nn
from transformers import core_model_loading

import shardplug


def keep_resized_heads_split() -> None:
    """`resize_token_embeddings` assigns an embedding's `.data`, but it builds a new head."""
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


def keep_loaded_tensors_split() -> None:
    """`load_adapter` replaces what it loads, such as the copies in `modules_to_save`."""
    assign = core_model_loading.set_param_for_module

    @functools.wraps(assign)
    def assign_split(model: Any, target_name: str, param_value: Any, *args: Any, **kw: Any) -> Any:
        parent, _, name = target_name.rpartition(".")
        old = getattr(model.get_submodule(parent), name, None)
        layout = shardplug.layout_of(old) if isinstance(old, Tensor) else None
        if layout and param_value.shape == layout.shape:
            param_value = shardplug.reshard(param_value.detach(), layout)
        return assign(model, target_name, param_value, *args, **kw)

    core_model_loading.set_param_for_module = assign_split
