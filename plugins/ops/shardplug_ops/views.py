"""Views that reorder, broadcast or reinterpret dims, and the copying forms of all views."""

from typing import Any

import torch
from torch import Tensor

from shardplug import Layout, Split, rules
from shardplug.rules import View
from shardplug_ops._family import Family, Op, is_in_place
from shardplug_ops._shapes import axes_on, joint_runs, sharded_layout, wrap_dim
from shardplug_ops._viewing import ViewPlan, after_move, declined, planned, probe, view_layout

family = Family()


def _call(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The op may be a property, such as `Tensor.T`."""
    return op(x, *args, **kwargs) if callable(op) else op.__get__(x)


@planned(
    family, "permute transpose[_] swapaxes[_] swapdims[_] t[_] movedim moveaxis Tensor.T Tensor.mT"
)
def _permute(op: Op, layout: Layout, *args: Any, **kwargs: Any) -> ViewPlan:
    order = [size - 2 for size in _call(op, probe(len(layout.shape)), *args, **kwargs).shape]
    in_place = is_in_place(op)
    if not order:
        return View(layout, lambda x: x if in_place else x.view(x.shape))
    if not layout.cuts:
        return declined if in_place else after_move(op, layout, 0, lambda x: x.permute(order))
    cuts = [(order.index(dim), split) for dim, split in layout.cuts]
    target = view_layout(layout, layout.meta().permute(order), cuts)
    if in_place:
        return View(target, lambda x: op(x, *args, **kwargs))
    swapped = [dim for at, dim in enumerate(order) if at != dim]
    if len(swapped) == 2:
        return View(target, Tensor.transpose, *swapped)  # quicker than `permute`
    return View(target, Tensor.permute, order)


@family.serves("adjoint Tensor.mH Tensor.H", dims="moves")
def _adjoint(op: Op, input: Tensor) -> Tensor:
    _call(op, probe(input.ndim))  # checks the number of dims
    return (input.transpose(-2, -1) if input.ndim else input).conj()


@family.serves("conj real imag Tensor.real Tensor.imag", dims="alike")
def _component(op: Op, input: Tensor) -> Any:
    layout = sharded_layout(input)
    meta = layout.meta(input.dtype)
    out = _call(op, meta)
    if out is meta:
        return input
    return View(layout.with_strides(out.stride()), lambda x: _call(op, x))(input)


def _complex_dims(op: Op, input: Tensor) -> rules.Dims:
    labels = range(input.ndim - (op is torch.view_as_complex))
    return rules.Dims({input: labels}, labels)


@family.serves("view_as_real view_as_complex", dims=_complex_dims)
def _complex_view(op: Op, input: Tensor) -> Any:
    layout = sharded_layout(input)
    out = op(layout.meta(input.dtype))
    if layout.cuts and not axes_on(layout, [out.ndim]):
        return View(view_layout(layout, out), op)(input)
    if not (out.ndim and input.ndim):
        return NotImplemented
    return after_move(op, layout, 0, op, off=[out.ndim])(input)


@planned(family, "expand broadcast_to")
def _expand(op: Op, layout: Layout, *args: Any, **kwargs: Any) -> ViewPlan:
    out = op(layout.meta(), *args, **kwargs)
    if not layout.shape:
        ones = (1,) * out.ndim
        return lambda x: x.view(ones).expand(out.shape) if ones else x.view(())
    if not layout.cuts:
        return after_move(op, layout, 0, lambda x: x.expand(out.shape))
    cuts = []
    for dim, split in layout.cuts:
        dim += out.ndim - len(layout.shape)
        if out.shape[dim] != split.length:
            split = Split([(out.shape[dim], split.owners[0])], split.group)
        cuts.append((dim, split))
    target = view_layout(layout, out, cuts)
    return View(target, Tensor.expand, target.local_shape)


@family.serves("expand_as", dims="moves")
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
def _diagonal(op: Op, layout: Layout, offset: int = 0, dim1: int = 0, dim2: int = 1) -> ViewPlan:
    out = layout.meta().diagonal(offset, dim1, dim2)
    dim1, dim2 = (wrap_dim(dim, len(layout.shape)) for dim in (dim1, dim2))

    def again(x: Tensor) -> Tensor:
        return x.diagonal(offset, dim1, dim2)

    if not layout.cuts:
        return after_move(op, layout, 0, again)
    for dim in (dim1, dim2):
        owners = [owners for _, _, owners in joint_runs(layout, dim)]
        if len(set(owners)) < len(owners):
            return after_move(op, layout, dim, again, off=[dim])
    cuts = []
    for dim, split in layout.cuts:
        if dim in (dim1, dim2):
            first = max(-offset if dim == dim1 else offset, 0)
            cuts.append((-1, Split(split.runs(first, first + out.shape[-1]), split.group)))
        else:
            cuts.append((dim - (dim1 < dim) - (dim2 < dim), split))
    # With one run a rank on each dim, its part of the diagonal is another diagonal of its block.
    row, column = (spans[0][0] if spans else 0 for spans in map(layout.spans, (dim1, dim2)))
    return View(view_layout(layout, out, cuts), op, offset + row - column, dim1, dim2)


@family.serves("linalg.diagonal")
def _last_diagonal(op: Op, A: Tensor, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    return A.diagonal(offset, dim1, dim2)


@planned(family, "unfold")
def _unfold(op: Op, layout: Layout, dimension: int, size: int, step: int) -> ViewPlan:
    out = layout.meta().unfold(dimension, size, step)
    dim = wrap_dim(dimension, len(layout.shape))
    if layout.cuts and not axes_on(layout, [dim]):
        return View(view_layout(layout, out), op, dim, size, step)
    if len(layout.shape) <= 1:
        return declined
    return after_move(op, layout, int(dim == 0), lambda x: x.unfold(dim, size, step), off=[dim])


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
