"""`scaled_dot_product_attention`, split by batch, by heads or by queries."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardplug import Layout, from_layout, layout_of, replicated, rules, to_local
from shardplug_ops._family import Family, Op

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


@family.serves("F.scaled_dot_product_attention")
def _attention(
    op: Op,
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
    if enable_gqa and not query.shape[-3] == key.shape[-3] == value.shape[-3]:
        if any(query.shape[-3] % x.shape[-3] for x in (key, value)):
            raise RuntimeError("the number of key and value heads must divide that of query heads")
        heads = _matching_heads(query, key, value, attn_mask)
        if heads and not dropout_p:
            q, k, v = to_local(query, heads[0]), to_local(key, heads[1]), to_local(value, heads[1])
            mask = None if attn_mask is None else replicated(attn_mask, heads[0].group)
            out = op(q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=q.shape[-3] > 0)
            return from_layout(out, heads[0])
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    if dropout_p:
        return _with_dropout(query, key, value, attn_mask, dropout_p, is_causal, scale)
    return _attend(query, key, value, attn_mask, is_causal=is_causal, scale=scale)


def _matching_heads(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> tuple[Layout, Layout] | None:
    """Layouts that give each rank whole groups of heads, if the keys are split by heads."""
    keys = layout_of(key)
    if not (keys and keys.split and keys.dim == len(keys.shape) - 3 and value.shape == keys.shape):
        return None
    shape = query.shape
    if shape[:-3] != keys.shape[:-3] or (mask is not None and mask.shape[-3:-2].numel() > 1):
        return None
    if 0 in keys.split.sizes and mask is not None and mask.requires_grad:
        return None  # with no heads, the kernel would not connect the mask
    split = keys.split.scaled(shape[-3] // keys.shape[-3])
    assert split is not None
    queries = layout_of(query)
    if queries and queries.split is split and queries.dim == keys.dim:
        return queries, keys
    return Layout(shape, -3, split), keys


def _with_dropout(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    p: float,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    """Spelt out, since a fused kernel's random numbers would depend on each rank's heads."""
    if is_causal:
        if mask is not None:
            raise RuntimeError("attn_mask should not be set when is_causal=True")
        shape = query.shape[-2], key.shape[-2]
        mask = torch.ones(shape, dtype=torch.bool, device=query.device).tril()
    dtype = query.dtype
    if torch.is_autocast_enabled(query.device.type) and dtype is not torch.float64:
        dtype = torch.get_autocast_dtype(query.device.type)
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
