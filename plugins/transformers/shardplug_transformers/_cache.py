"""Splits the static KV cache as its keys and values are split.

transformers allocates it with `torch.zeros`, which would be whole on every rank. The dynamic cache
needs no help, since it joins the sharded keys themselves. After a layer's first update, its
tensors keep their memory and their layout.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import transformers
from torch import Tensor
from transformers.cache_utils import StaticLayer, StaticSlidingWindowLayer

import shardplug
from shardplug import Layout, ShardedTensor, Split


def split_static_caches() -> None:
    """Wrap the methods that allocate and fill a static cache."""
    for kind in (StaticLayer, StaticSlidingWindowLayer):
        kind.update = _splitting(kind.update)
    if linear := getattr(transformers.cache_utils, "LinearAttentionLayer", None):
        linear.lazy_initialization = _splitting_windows(linear.lazy_initialization)
    shape_ahead = transformers.GenerationMixin._get_static_cache_init_shape

    @functools.wraps(shape_ahead)
    def no_shape_ahead(self: Any) -> Any:
        """For a chunked prefill, `generate` would allocate before the keys show their layout."""
        return None if shardplug.module_groups(self) else shape_ahead(self)

    transformers.GenerationMixin._get_static_cache_init_shape = no_shape_ahead


def _splitting(update: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(update)
    def split_and_update(
        self: Any, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if isinstance(key_states, ShardedTensor) and not isinstance(self.keys, ShardedTensor):
            _split(self, key_states, value_states)
        return update(self, key_states, value_states, *args, **kwargs)

    return split_and_update


def _splitting_windows(initialise: Callable[..., None]) -> Callable[..., None]:
    """Split the cache of a convolution's last inputs, as in Mamba, which is static too."""
    signature = inspect.signature(initialise)

    @functools.wraps(initialise)
    def initialise_and_split(self: Any, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        given = signature.bind(self, *args, **kwargs).arguments
        states, at = given.get("conv_states"), given.get("state_idx", 0)
        if isinstance(states, ShardedTensor) and not isinstance(self.conv_states, Tensor):
            self.conv_states[at] = _cut_like(states, self.conv_states[at])

    return initialise_and_split


def _split(layer: Any, keys: Tensor, values: Tensor) -> None:
    """Give a layer sharded tensors. Only this one layer is whole, and only for a moment."""
    if not layer.is_initialized:
        layer.lazy_initialization(keys, values)
    layer.keys, layer.values = _cut_like(keys, layer.keys), _cut_like(values, layer.values)


def _cut_like(states: Tensor, whole: Tensor) -> Tensor:
    """A cache with the cuts of the new states. A cut of their tokens divides its whole length."""
    found, layout = shardplug.layout_of(states), None
    for dim, split in found.cuts if found else ():
        if split.length != whole.shape[dim]:
            even = Split.even(whole.shape[dim], split.group)
            split = layout.even_split(dim, split.group) if layout else even
        cut = Layout(whole.shape, dim, split)
        layout = layout.joined(cut) if layout else cut
    return shardplug.reshard(whole, layout) if layout else whole
