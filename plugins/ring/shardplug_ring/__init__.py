"""Causal attention over a split sequence: queries stay put, and keys and values go round a ring."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import shardplug
from shardplug import collectives

shardplug.require_api("1.1")

TILE = 128  # queries whose scores are in memory at once


@shardplug.sharded_op(F.scaled_dot_product_attention)
def ring_attention(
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
    layout = shardplug.layout_of(query)
    if not (layout and layout.split and layout.dim == query.ndim - 2 and query.numel()):
        return NotImplemented
    alike = all((x.shape, x.dtype) == (query.shape, query.dtype) for x in (key, value))
    plain = attn_mask is None and not dropout_p and not enable_gqa and query.is_floating_point()
    if not (is_causal and alike and plain) or torch.is_autocast_enabled(query.device.type):
        return NotImplemented
    group, split = layout.group, layout.split
    q, k, v = (shardplug.to_local(x, layout) for x in (query, key, value))
    q = q.to(torch.promote_types(q.dtype, torch.float32))
    q = q * (q.shape[-1] ** -0.5 if scale is None else scale)
    tiles = list(zip(q.split(TILE, -2), split.positions("cpu").split(TILE), strict=True))
    # For each tile: the result so far, and the log of the sum of its weights.
    states = [(torch.zeros_like(x), torch.full_like(x[..., :1], -torch.inf)) for x, _ in tiles]
    block = torch.stack([k, v])
    for step in range(group.size):
        owner, more = (group.rank - step) % group.size, step + 1 < group.size
        if more:  # the next block travels while this one is used
            size = split.sizes[owner - 1]
            arriving = collectives.start_shift(block, group, dim=-2, out_size=size, check=False)
        keys_at, wide = split.positions("cpu", owner), block.to(q.dtype)
        for index, (tile, at) in enumerate(tiles):
            if seen := int((keys_at <= at[-1:]).sum()) if len(at) else 0:
                work = partial(_attend, at=at, keys_at=keys_at[:seen])
                inputs = tile, wide[..., :seen, :], *states[index]
                states[index] = checkpoint(work, *inputs, use_reentrant=False)
        block = arriving.wait() if more else block
    out = torch.cat([out for out, _ in states], -2).to(query.dtype)
    # A rank may have no queries, or see none of the last block. It must still pass gradients on.
    out = collectives.depend_on(out, q, block)
    return shardplug.from_layout(out, layout)


def _attend(
    q: Tensor, block: Tensor, out: Tensor, log_sum: Tensor, at: Tensor, keys_at: Tensor
) -> tuple[Tensor, Tensor]:
    """Add a block to the result so far. The rank's own comes first, so each query has a key."""
    k, v = block
    scores = (q @ k.mT).masked_fill_((keys_at > at[:, None]).to(q.device), -torch.inf)
    top = torch.maximum(log_sum, scores.amax(-1, keepdim=True)).detach()
    old, new = (log_sum - top).exp(), scores.sub_(top).exp_()
    total = old + new.sum(-1, keepdim=True)
    return (old * out + new @ v) / total, top + total.log()


@shardplug.hookimpl
def shardplug_samples() -> list[partial[Tensor]]:
    """For `shardplug check`."""
    attend = partial(partial, F.scaled_dot_product_attention, is_causal=True)
    shapes = [((2, 2, 7, 4), None), ((3, 1, 2), None), ((TILE * 2 + 9, 4), 0.3)]
    return [attend(*torch.randn(3, *shape), scale=scale) for shape, scale in shapes]
