"""The list ops behind foreach and fused optimizers, gradient clipping and loss scaling.

Torch gives these private names only, so they are looked up by name and nowhere else.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad

from shardplug import (
    Layout,
    ShardedTensor,
    from_layout,
    full_tensor,
    groups_of,
    layout_of,
    replicated,
    rules,
    to_local,
)
from shardplug_ops._family import Family, Op

family = Family()

_FOREACH = """
    abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min cos cosh div erf erfc exp expm1
    floor frac lerp lgamma log log10 log1p log2 maximum minimum mul neg pow reciprocal round rsqrt
    sigmoid sign sin sinh sqrt sub tan tanh trunc
"""


@family.serves(" ".join(f"_foreach_{name}[_]" for name in _FOREACH.split()))
@family.serves(
    "_foreach_zero_ _foreach_copy_ _fused_sgd_ _fused_adam_ _fused_adamw_ _fused_adagrad_"
)
def _by_element(op: Op, *args: Any, **kwargs: Any) -> Any:
    """Make one call on local tensors. Entry i of each list takes the layout of the first list's."""
    lists = [
        arg for arg in args if isinstance(arg, list | tuple) and arg and isinstance(arg[0], Tensor)
    ]
    loose = list(rules.tensors_in(([arg for arg in args if isinstance(arg, Tensor)], kwargs)))
    named = [value for value in kwargs.values() if isinstance(value, list | tuple)]
    if not lists or any(len(other) != len(lists[0]) for other in lists):
        return NotImplemented
    if next(rules.tensors_in(named), None) is not None:
        return NotImplemented
    if any(layout_of(x) or (x.requires_grad and torch.is_grad_enabled()) for x in loose):
        return NotImplemented
    if op.__name__ == "_foreach_addcdiv" and any(x.requires_grad for x in rules.tensors_in(lists)):
        # Torch's backward pass for it takes row i of the i-th tensor, which a shard may lack.
        value = (*args[3:], *kwargs.values(), 1)[0]
        if not isinstance(value, int | float):
            return NotImplemented
        return tuple(torch.addcdiv(*each, value=value) for each in zip(*lists, strict=True))
    if op.__name__.endswith("_") and not torch.is_grad_enabled() and _are_in_place(lists):
        with torch._C.DisableTorchFunctionSubclass():  # each is its shard, so no views are made
            return op(*args, **kwargs) and lists[0]
    # A sharded scalar is gathered, since it could not be told from a step count below.
    layouts = [layout_of(x) if x.ndim else None for x in lists[0]]
    for tensors in lists:
        for x, layout in zip(tensors, layouts, strict=True):
            if layout and x.shape not in (layout.shape, ()):
                return NotImplemented
    part_of = functools.cache(_part)  # a tensor that is listed twice must be written twice
    local = {id(tensors): list(map(part_of, tensors, layouts)) for tensors in lists}
    results = op(*(local.get(id(arg), arg) for arg in args), **kwargs)
    if not op.__name__.endswith("_"):
        return tuple(
            from_layout(out, layout) if layout else out
            for out, layout in zip(results, layouts, strict=True)
        )
    # Whatever had to be moved is written back. A fused step writes its state too.
    for tensors in lists if op.__name__.startswith("_fused") else lists[:1]:
        for x, part, layout in zip(tensors, local[id(tensors)], layouts, strict=True):
            own = layout_of(x)
            if (own and own.bare) is not (layout and layout.bare) and (x.ndim or not layout):
                x.copy_(from_layout(part, layout) if layout else part)
    return results and lists[0]


def _are_in_place(lists: list[Any]) -> bool:
    """Whether entry i of each list is laid out alike, or is a plain scalar such as a step count."""
    for first, *others in zip(*lists, strict=True):
        layout = layout_of(first)
        bare = layout and layout.bare
        for x in (first, *others):
            if type(x) is ShardedTensor:
                if layout_of(x).bare is not bare or not x.ndim:  # type: ignore[union-attr]
                    return False
            elif type(x) not in (Tensor, nn.Parameter) or (layout and x.ndim):
                return False
    return True


def _part(x: Tensor, layout: Layout | None) -> Tensor:
    if layout is None:
        return full_tensor(x)
    if x.ndim:
        return to_local(x, layout)
    return replicated(x, layout.groups) if x.requires_grad else full_tensor(x)


@family.serves("_foreach_norm")
def _norms(op: Op, input: Any, ord: float = 2, dtype: Any = None) -> tuple[Tensor, ...]:
    """One kernel call, and one collective for each axis, however long the list is."""
    if not (ord > 0 and _are_simple(input, dtype)):
        return tuple(torch.linalg.vector_norm(x, ord, dtype=dtype) for x in input)
    layouts = list(map(layout_of, input))
    wide = torch.promote_types(dtype or input[0].dtype, torch.float32)
    parts = [to_local(x, layout) for x, layout in zip(input, layouts, strict=True)]
    norms = list(op([x if x.numel() else x.new_zeros(1) for x in parts], ord, dtype=wide))
    for group in groups_of(input):
        cut = [at for at, layout in enumerate(layouts) if layout and group in layout.groups]
        by_rank = group.all_gather(torch.stack([norms[at] for at in cut])).view(group.size, -1)
        for at, norm in zip(cut, torch.linalg.vector_norm(by_rank, ord, 0), strict=True):
            norms[at] = norm
    stacked = torch.stack(norms).to(dtype or input[0].dtype)
    return tuple(torch.ops.aten.unbind_copy(stacked))


def _are_simple(tensors: Any, dtype: Any) -> bool:
    """Whether these are real tensors of one dtype and device, whose norms need no gradient."""
    first, tracked = tensors[0], torch.is_grad_enabled()
    if not first.is_floating_point() or dtype not in (None, first.dtype, torch.float64):
        return False
    return all(
        (x.dtype, x.device) == (first.dtype, first.device)
        and x.numel()
        and not (tracked and x.requires_grad)
        for x in tensors
    )


@functools.wraps(_torchs_total_norm := vars(clip_grad)["_get_total_norm"])
def _total_norm(
    tensors: Any, norm_type: float = 2.0, error_if_nonfinite: bool = False, foreach: Any = None
) -> Tensor:
    """With `foreach=False`, torch would take each shard's norm alone, and so a collective each."""
    if foreach is False:
        tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        foreach = None if any(isinstance(x, ShardedTensor) for x in tensors) else False
    return _torchs_total_norm(tensors, norm_type, error_if_nonfinite, foreach)


vars(clip_grad)["_get_total_norm"] = vars(torch.nn.utils)["get_total_norm"] = _total_norm


@family.serves("_foreach_max")
def _maxima(op: Op, input: Any) -> tuple[Tensor, ...]:
    return tuple(x.max() for x in input)


@family.serves("_amp_foreach_non_finite_check_and_unscale_")
def _unscale(op: Op, input: Any, found_inf: Tensor, inv_scale: Tensor) -> Any:
    if layout_of(found_inf) or layout_of(inv_scale):
        return NotImplemented
    layouts = list(map(layout_of, input))
    op(list(map(_part, input, layouts)), found_inf, inv_scale)
    # Every rank must skip the step if any of them overflowed.
    for group in groups_of(input):
        group.all_reduce(found_inf).clamp_(max=1)
    return None
