"""Context parallelism: each rank works on a part of every sequence."""

import threading
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import _cur_sdpa_kernel_backends, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import shardplug
from shardplug import Layout, Sharder, ShardingPlan, Split, layout_of
from shardplug_parallel.data import sum_in_buckets
from shardplug_parallel.inputs import cut_inputs

_attending = threading.local()


class Context(Sharder):
    """Cuts a root's inputs on dim 1. For backward, a rank keeps the values of its own tokens."""

    name = "context"

    def shard(self, module: nn.Module) -> nn.Module:
        group = shardplug.group_of(self.process_group)
        shardplug.shard_module(module, ShardingPlan({}), self.src_rank, group)
        cut_inputs(module, 1, group)
        sum_in_buckets(module)
        # It trades time for memory, so a process that has no use for it does not get it.
        shardplug.register_plugin(_attend, "context")
        return module


# Ahead of the bundled op, and behind any other plugin's, such as ring attention.
@shardplug.sharded_op(F.scaled_dot_product_attention, priority=-50, mesh=True)
def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Attention whose result is split by token as its queries are, and which keeps only its inputs.

    A kernel would keep the other ranks' keys and values, and a mask of floats. So the backward
    pass fetches them again, and repeats the forward pass.
    """
    layout = layout_of(query)
    splits = [split for dim, split in layout.cuts if dim == query.ndim - 2] if layout else []
    if not splits or getattr(_attending, "now", False):
        return NotImplemented
    kernels = _cur_sdpa_kernel_backends()  # the backward pass may run outside `sdpa_kernel`

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        if mask is not None and mask.ndim > 1 and mask.shape[-2] == query.shape[-2] > 1:
            mask = _by_token(mask, splits)
        _attending.now = True
        try:
            with sdpa_kernel(kernels):
                settings: Any = {"scale": scale, "enable_gqa": enable_gqa}
                return F.scaled_dot_product_attention(
                    query, key, value, mask, dropout_p, is_causal, **settings
                )
        finally:
            _attending.now = False

    inputs = query, key, value, attn_mask
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs):
        # An early stop is an exception in an op, which the ranks would compare through the store.
        options: Any = {"preserve_rng_state": dropout_p > 0, "early_stop": False}
        return _by_token(checkpoint(attend, *inputs, use_reentrant=False, **options), splits)
    return _by_token(attend(*inputs), splits)


def _by_token(x: Tensor, splits: list[Split]) -> Tensor:
    """`x` with its last dim but one cut by these Splits, in place of its cuts on their axes."""
    cut = Layout.from_cuts(x.shape, [(x.ndim - 2, split) for split in splits], x.stride())
    assert cut is not None
    if (layout := layout_of(x)) is None:
        return shardplug.reshard(x, cut)
    target = layout.joined(cut) if layout.cuts else cut
    return x if target.bare is layout.bare else shardplug.reshard(x, target)
