"""`scaled_dot_product_attention`, split by batch, by heads or by queries."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardplug import Layout, layout_of, rules
from shardplug_ops._family import Family
from shardplug_ops._shapes import moved_to, sharded_layout, split_of

family = Family()
family.rule(rules.composite, "F.multi_head_attention_forward")


def _describe(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *, is_causal: bool, **_: Any
) -> rules.Dims:
    tensors = [query, key, value] + ([] if mask is None else [mask])
    batch, (q, k, v, *m) = rules.broadcast(*(x.shape[:-2] for x in tensors))
    # A causal mask depends on where a query is, which its rank's kernel would not know.
    rows = None if is_causal else "queries"
    inputs = {query: [*q, rows], key: k, value: v}
    if mask is not None:
        inputs[mask] = (
            [*m[0], rows] if mask.ndim > 1 and mask.shape[-2] == query.shape[-2] else m[0]
        )
    return rules.Dims(inputs, [*batch, rows], like=query, pad=True)


_attend = rules.lift(F.scaled_dot_product_attention, _describe)


def _rearranged(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Serve the calls that `_by_kernel` declines: dropout, and grouped heads on different ranks."""
    if enable_gqa and not query.shape[-3] == key.shape[-3] == value.shape[-3]:
        if any(query.shape[-3] % x.shape[-3] for x in (key, value)):
            raise RuntimeError("the number of key and value heads must divide that of query heads")
        heads = _heads_of_queries(query, key, value)
        if heads and not dropout_p and not _cut_alike(query, key, value, heads):
            # Moving the queries is cheaper than moving the cached keys and values.
            query, value = moved_to(query, heads), moved_to(value, sharded_layout(key))
            return F.scaled_dot_product_attention(
                query, key, value, attn_mask, is_causal=is_causal, scale=scale, enable_gqa=True
            )
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    if dropout_p:
        return _with_dropout(query, key, value, attn_mask, dropout_p, is_causal, scale)
    return _attend(query, key, value, attn_mask, is_causal=is_causal, scale=scale)


@family.describes("F.scaled_dot_product_attention", otherwise=_rearranged)
def _by_kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> rules.Dims | None:
    """Serve the calls that the dense kernel can run on local tensors."""
    if dropout_p:
        return None
    if not enable_gqa or query.shape[-3] == key.shape[-3] == value.shape[-3]:
        return _describe(query, key, value, attn_mask, is_causal=is_causal)
    heads = _heads_of_queries(query, key, value)
    if not heads or not _cut_alike(query, key, value, heads) or 0 in split_of(key)[1].sizes:
        return None
    labels = [*[None] * (query.ndim - 3), "heads"]
    inputs = {query: labels}
    if attn_mask is not None and attn_mask.shape[-3:-2].numel() > 1:
        inputs[attn_mask] = labels[query.ndim - attn_mask.ndim :]
    return rules.Dims(inputs, labels, aligned=[key, value], like=query)


def _heads_of_queries(query: Tensor, key: Tensor, value: Tensor) -> Layout | None:
    """If the keys are split by heads, the layout that puts each query head with its keys."""
    keys = layout_of(key)
    if not (keys and keys.split and keys.dim == key.ndim - 3 and value.shape == key.shape):
        return None
    times, rest = divmod(query.shape[-3], key.shape[-3])
    split = keys.split.scaled(times)
    return Layout(query.shape, -3, split) if split and not rest and query.ndim == key.ndim else None


def _cut_alike(query: Tensor, key: Tensor, value: Tensor, heads: Layout) -> bool:
    queries, values = layout_of(query), layout_of(value)
    return bool(
        queries and values and (queries.bare, values.bare) == (heads, sharded_layout(key).bare)
    )


def _with_dropout(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    p: float,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    """Compute attention step by step, as a fused kernel's dropout would depend on the layout."""
    if is_causal:
        if mask is not None:
            raise RuntimeError("attn_mask should not be set when is_causal=True")
        shape = query.shape[-2], key.shape[-2]
        mask = torch.ones(shape, dtype=torch.bool, device=query.device).tril()
    # On stand-ins, torch checks the dtypes and shows the result's, under autocast too.
    small = rules.map_tensors(lambda x: x.new_ones(1, 1), (query, key, value, mask))
    dtype = F.scaled_dot_product_attention(*small).dtype
    wide = torch.promote_types(dtype, torch.float32)
    with torch.autocast(query.device.type, enabled=False):
        query, key, value = (x.to(dtype).to(wide) for x in (query, key, value))
        scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
        if mask is not None:
            scores = scores.where(mask, -math.inf) if mask.dtype is torch.bool else scores + mask
        # A query that may see no key gets zeros, not NaN.
        blind = (scores == -math.inf).all(-1, keepdim=True)
        weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
        return (F.dropout(weights, p) @ value).to(dtype)
