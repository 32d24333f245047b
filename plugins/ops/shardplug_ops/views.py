"""Views that reorder, broadcast or reinterpret dims, and the copying forms of all views."""

from typing import Any

import torch
from torch import Tensor

from shardplug import Layout, Split
from shardplug.rules import View
from shardplug_ops._family import Family, Op, is_in_place
from shardplug_ops._shapes import sharded_layout, wrap_dim
from shardplug_ops._viewing import Plan, after_move, declined, planned, probe, view_layout

family = Family()


def _call(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The op may be a property, such as `Tensor.T`."""
    return op(x, *args, **kwargs) if callable(op) else op.__get__(x)


@planned(
    family, "permute transpose[_] swapaxes[_] swapdims[_] t[_] movedim moveaxis Tensor.T Tensor.mT"
)
def _permute(op: Op, layout: Layout, *args: Any, **kwargs: Any) -> Plan:
    order = [size - 2 for size in _call(op, probe(len(layout.shape)), *args, **kwargs).shape]
    in_place = is_in_place(op)
    if not order:
        return View(layout, lambda x: x if in_place else x.view(x.shape))
    if layout.split is None or layout.dim is None:
        return declined if in_place else after_move(op, layout, 0, lambda x: x.permute(order))
    target = view_layout(layout.meta().permute(order), order.index(layout.dim), layout.split)
    if in_place:
        return View(target, lambda x: op(x, *args, **kwargs))
    swapped = [dim for at, dim in enumerate(order) if at != dim]
    if len(swapped) == 2:
        return View(target, Tensor.transpose, *swapped)  # quicker than `permute`
    return View(target, Tensor.permute, order)


@family.serves("adjoint Tensor.mH Tensor.H")
def _adjoint(op: Op, input: Tensor) -> Tensor:
    _call(op, probe(input.ndim))  # checks the number of dims
    return (input.transpose(-2, -1) if input.ndim else input).conj()


@family.serves("conj real imag Tensor.real Tensor.imag")
def _component(op: Op, input: Tensor) -> Any:
    layout = sharded_layout(input)
    meta = layout.meta(input.dtype)
    out = _call(op, meta)
    if out is meta:
        return input
    return View(layout.with_strides(out.stride()), lambda x: _call(op, x))(input)


@family.serves("view_as_real view_as_complex")
def _complex_view(op: Op, input: Tensor) -> Any:
    layout = sharded_layout(input)
    out = op(layout.meta(input.dtype))
    if layout.split and layout.dim is not None and layout.dim < out.ndim:
        return View(view_layout(out, layout.dim, layout.split), op)(input)
    return after_move(op, layout, 0, op)(input) if out.ndim and input.ndim else NotImplemented


@planned(family, "expand broadcast_to")
def _expand(op: Op, layout: Layout, *args: Any, **kwargs: Any) -> Plan:
    out = op(layout.meta(), *args, **kwargs)
    if not layout.shape:
        ones = (1,) * out.ndim
        return lambda x: x.view(ones).expand(out.shape) if ones else x.view(())
    if layout.split is None or layout.dim is None:
        return after_move(op, layout, 0, lambda x: x.expand(out.shape))
    dim, split = layout.dim + out.ndim - len(layout.shape), layout.split
    if out.shape[dim] != split.length:
        split = Split([(out.shape[dim], split.owners[0])], layout.group)
    target = view_layout(out, dim, split)
    return View(target, Tensor.expand, target.local_shape)


@family.serves("expand_as")
def _expand_as(op: Op, input: Tensor, other: Tensor) -> Tensor:
    return input.expand(other.shape)


@family.serves("broadcast_tensors")
def _broadcast(op: Op, *tensors: Tensor) -> tuple[Tensor, ...]:
    shape = torch.broadcast_shapes(*(x.shape for x in tensors))
    return tuple(x if x.shape == shape else x.expand(shape) for x in tensors)


@family.serves("meshgrid VF.meshgrid")
def _meshgrid(op: Op, *tensors: Any, indexing: str | None = None) -> tuple[Tensor, ...]:
    axes = tensors[0] if isinstance(tensors[0], list | tuple) else tensors
    metas = [torch.empty(x.shape, dtype=x.dtype, device="meta") for x in axes]
    shape = torch.meshgrid(metas, indexing=indexing)[0].shape
    dims = [1, 0, *range(2, len(axes))] if indexing == "xy" and len(axes) > 1 else range(len(axes))
    return tuple(
        x.view([size if d == dim else 1 for d, size in enumerate(shape)]).expand(shape)
        for x, dim in zip(axes, dims, strict=True)
    )


@planned(family, "diagonal")
def _diagonal(op: Op, layout: Layout, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Plan:
    out = layout.meta().diagonal(offset, dim1, dim2)
    dim1, dim2 = (wrap_dim(dim, len(layout.shape)) for dim in (dim1, dim2))
    dim, split = layout.dim, layout.split
    if split and dim is not None and dim not in (dim1, dim2):
        return View(
            view_layout(out, dim - (dim1 < dim) - (dim2 < dim), split), op, offset, dim1, dim2
        )
    if not split or len(set(split.owners)) < len(split.owners):
        return after_move(op, layout, dim or 0, lambda x: x.diagonal(offset, dim1, dim2))
    # With one run a rank, its part of the diagonal is another diagonal of its block.
    sign = 1 if dim == dim1 else -1
    first = max(-sign * offset, 0)
    along = Split(split.runs(first, first + out.shape[-1]), layout.group)
    start = split.spans[0][0] if split.spans else 0
    return View(view_layout(out, out.ndim - 1, along), op, offset + sign * start, dim1, dim2)


@family.serves("linalg.diagonal")
def _last_diagonal(op: Op, A: Tensor, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    return A.diagonal(offset, dim1, dim2)


@planned(family, "unfold")
def _unfold(op: Op, layout: Layout, dimension: int, size: int, step: int) -> Plan:
    out = layout.meta().unfold(dimension, size, step)
    others = [d for d in range(len(layout.shape)) if d != wrap_dim(dimension, len(layout.shape))]
    if layout.split and layout.dim is not None and layout.dim in others:
        return View(view_layout(out, layout.dim, layout.split), op, dimension, size, step)
    if not others:
        return declined
    return after_move(op, layout, others[0], lambda x: x.unfold(dimension, size, step))


@family.serves("""
    alias_copy detach_copy diagonal_copy expand_copy narrow_copy permute_copy select_copy split_copy
    split_with_sizes_copy squeeze_copy t_copy transpose_copy unbind_copy unfold_copy unsqueeze_copy
    view_copy
""")
def _copied(op: Op, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    name = op.__name__.removesuffix("_copy")
    if name == "view":
        input = input.contiguous()
    views = input if name == "alias" else getattr(input, name)(*args, **kwargs)
    if isinstance(views, Tensor):
        return views.clone(memory_format=torch.contiguous_format)
    return tuple(view.clone(memory_format=torch.contiguous_format) for view in views)
