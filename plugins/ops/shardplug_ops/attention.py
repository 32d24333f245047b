"""`scaled_dot_product_attention`, split by batch, by heads and by queries, on any axes."""

import hashlib
import math
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardplug import Layout, Split, layout_of, rules
from shardplug_ops._family import Family
from shardplug_ops._shapes import cuts_of, moved_to

family = Family()
family.rule(rules.composite, "F.multi_head_attention_forward")

_HEADS, _TOKENS = -3, -2
# Keys with fewer elements cost less to move than attention costs step by step.
_LARGE = 2**16


def _describe(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    *,
    is_causal: bool,
    enable_gqa: bool = False,
    **_: Any,
) -> rules.Dims:
    tensors = [query, key, value] + ([] if mask is None else [mask])
    shapes = [x.shape[:-2] for x in tensors]
    if grouped := enable_gqa and _is_grouped(query, key, value):
        shapes[1:3] = (x.shape[:_HEADS] + query.shape[_HEADS:_TOKENS] for x in (key, value))
    batch, (q, k, v, *m) = rules.broadcast(*shapes)
    for x, labels in ((key, k), (value, v)) if grouped else ():
        shared = x.shape[_HEADS] == 1 and not _splits(x, _HEADS)
        times = query.shape[_HEADS] // x.shape[_HEADS]
        labels[-1] = None if shared else rules.Ratio(batch[-1], per=times)
    # A causal mask depends on where a query is, which its rank's kernel would not know.
    rows = None if is_causal else "queries"
    inputs = {query: [*q, rows], key: k, value: v}
    if mask is not None:
        inputs[mask] = (
            [*m[0], rows] if mask.ndim > 1 and mask.shape[-2] == query.shape[-2] else m[0]
        )
    return rules.Dims(inputs, [*batch, rows], like=query, pad=True)


_attend = rules.lift(F.scaled_dot_product_attention, _describe, mesh=True)


def _kernel_drops(query: Tensor) -> bool:
    """Whether to leave dropout to a fused kernel, whose masks will depend on the layout."""
    if query.is_cpu or query.is_meta or query.ndim < 2:
        return False
    # These flags serve every accelerator. `sdpa_kernel(SDPBackend.MATH)` turns them all off.
    flags = torch.backends.cuda
    fused = flags.flash_sdp_enabled() or flags.mem_efficient_sdp_enabled()
    # A generator cannot be seeded anew while a graph is captured.
    return (fused or flags.cudnn_sdp_enabled()) and not rules.is_capturing(query.device)


def _positions(query: Tensor, *others: Tensor | None) -> list[Tensor]:
    """The numbers of the positions along each of the result's dims but the last, on the host."""
    shapes = [x.shape[:-2] for x in (query, *others) if x is not None]
    dims = range(-max(map(len, shapes)), 0)
    along = ([shape[dim] for shape in shapes if len(shape) >= -dim] for dim in dims)
    sizes = [max(each) if all(each) else 0 for each in along]
    return [torch.arange(size, device="cpu") for size in (*sizes, query.shape[_TOKENS])]


def _with_own_seed(positions: list[Tensor], query: Tensor, *args: Any, **options: Any) -> Tensor:
    """Run the kernel on one part of the work, with a seed that belongs to that part.

    A kernel numbers heads and samples from 0, so from one seed all parts would get the same mask.
    Ranks that have the same part do get the same mask, which keeps their results equal.
    """
    device, module = query.device, torch.get_device_module(query.device)
    state = module.get_rng_state(device)  # on CUDA, a seed and an offset that the host holds
    facts = [state.tolist(), [each[:1].tolist() for each in positions]]
    seed = int.from_bytes(hashlib.blake2b(repr(facts).encode(), digest_size=8).digest())
    try:
        with torch.accelerator.device_index(device.index):
            module.manual_seed(seed)
        out = F.scaled_dot_product_attention(query, *args, **options)
    finally:
        module.set_rng_state(state, device)
    torch.rand(1, device=device)  # every rank's generator moves on by the same step
    return out


def _describe_with_positions(positions: list[Tensor], *args: Any, **options: Any) -> rules.Dims:
    dims = _describe(*args[:4], **options)
    numbered = {each: [label] for each, label in zip(positions, dims.output, strict=True)}
    return replace(dims, inputs={**dims.inputs, **numbered})


_attend_with_dropout = rules.lift(_with_own_seed, _describe_with_positions, mesh=True)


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
    """Serve the calls that `_by_kernel` declines."""
    by_steps = _keys_stay(query, key, value) or (dropout_p and not _kernel_drops(query))
    grouped = enable_gqa and _is_grouped(query, key, value)
    if grouped and (by_steps or repeats_keys(query, key)):
        heads, grouped = query.shape[_HEADS], False
        key, value = (x.repeat_interleave(heads // x.shape[_HEADS], _HEADS) for x in (key, value))
    if by_steps:
        return _step_by_step(query, key, value, attn_mask, dropout_p, is_causal, scale)
    if is_causal and _has_cut_heads_and_tokens(query):
        query, key, value = map(_tokens_for_heads, (query, key, value))
    options = {"is_causal": is_causal, "scale": scale, "enable_gqa": grouped}
    if not dropout_p:
        return _attend(query, key, value, attn_mask, **options)
    positions = _positions(query, key, value, attn_mask)
    return _attend_with_dropout(positions, query, key, value, attn_mask, dropout_p, **options)


@family.describes("F.scaled_dot_product_attention", otherwise=_rearranged, mesh=True)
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
    if dropout_p or _keys_stay(query, key, value):
        return None
    if is_causal and _has_cut_heads_and_tokens(query):
        return None
    if enable_gqa and _is_grouped(query, key, value) and repeats_keys(query, key):
        return None
    return _describe(query, key, value, attn_mask, is_causal=is_causal, enable_gqa=enable_gqa)


def _splits(x: Tensor, dim: int) -> list[Split]:
    """How each axis that cuts this dim does so. The dim counts from the end."""
    return [split for own, split in cuts_of(x) if own - x.ndim == dim]


def _is_grouped(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """With `enable_gqa`: whether several query heads share a head of the keys or values."""
    heads, *shared = (x.shape[_HEADS] for x in (query, key, value))
    if shared == [heads, heads]:
        return False
    if not all(shared) or any(heads % count for count in shared):
        raise RuntimeError("the number of key and value heads must divide that of query heads")
    return True


def repeats_keys(query: Tensor, key: Tensor) -> bool:
    """Whether to give each query head its own keys, so that a group may lie on several ranks."""
    heads, groups = query.shape[_HEADS], key.shape[_HEADS]
    by_heads, by_token = _splits(query, _HEADS), _splits(query, _TOKENS)
    if groups == 1 or not heads:
        return not heads
    if by_token:
        return groups % math.prod(split.group.size for split in by_heads + by_token) > 0
    # Moving the queries is cheaper than moving the cached keys and values.
    return not _splits(key, _HEADS) and not all(split.scaled(groups, heads) for split in by_heads)


def _has_cut_heads_and_tokens(query: Tensor) -> bool:
    """Whether both are cut. A rule would not cut the heads again, so it would gather the tokens."""
    return bool(_splits(query, _HEADS) and _splits(query, _TOKENS))


def _tokens_for_heads(x: Tensor) -> Tensor:
    """Have each axis that cuts the tokens divide every rank's heads instead."""
    if (layout := layout_of(x)) is None or x.ndim < 3 or x.shape[_HEADS] == 1:
        return x
    for split in _splits(x, _TOKENS):
        layout = layout.joined(Layout(x.shape, _HEADS, layout.even_split(_HEADS, split.group)))
    return moved_to(x, layout)


def _keys_stay(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether a few queries meet many keys that are split by token, as they do in decoding."""
    if not (_splits(key, _TOKENS) and _splits(value, _TOKENS)) or query.ndim < 2:
        return False
    return key.numel() >= max(_LARGE, 16 * query.numel())


def _step_by_step(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    p: float,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    """Attention from simpler ops, whose dropout does not depend on the layout."""
    if is_causal:
        if mask is not None:
            raise RuntimeError("attn_mask should not be set when is_causal=True")
        shape = query.shape[-2], key.shape[-2]
        mask = torch.ones(shape, dtype=torch.bool, device=query.device).tril()
    # On stand-ins, torch checks the dtypes and shows the result's, under autocast too.
    small = rules.map_tensors(
        lambda x: torch.ones(1, 1, dtype=x.dtype, device=x.device), (query, key, value, mask)
    )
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
        return ((F.dropout(weights, p) if p else weights) @ value).to(dtype)
