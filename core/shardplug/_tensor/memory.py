"""Giving a tensor other memory or another shape in place: `.data =`, `set_` and the in-place views.

Autograd knows only the local tensor. So while a graph refers to a tensor, its elements must stay on
the ranks that hold them, or their gradients would go to other elements.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardplug import _torch
from shardplug._collectives.axes import on_any_rank
from shardplug._layout.layout import Layout
from shardplug._layout.specs import ChunkShardingSpec
from shardplug._layout.split import Split
from shardplug._tensor import guards
from shardplug._tensor.guards import GuardedTensor
from shardplug._tensor.partial import PartialTensor, reduced
from shardplug._tensor.sharded import (
    ShardedTensor,
    full_tensor,
    layout_of,
    refusing_old_graphs,
    tag,
    to_local,
)
from shardplug._torch import as_local
from shardplug.errors import UnsupportedOpError

_set = _torch.TensorBase.set_
_set_data = _torch.TensorBase.data.__set__


def set_data(x: Tensor, value: Any) -> None:
    """`x.data = value`, for a sharded or partial `x`."""
    if isinstance(x, ShardedTensor) and isinstance(value, Tensor):
        with torch.no_grad():
            _replace("assign .data", x, value, _set_data)
        return
    reduced(x)
    value = full_tensor(value) if isinstance(value, ShardedTensor) else reduced(value)
    with as_local():
        _set_data(x, value)


def set_(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`x.set_(...)`, where `x` or the source is sharded or partial.

    The two then share memory, or `x` is a guarded copy. Only a parameter takes a simple copy, so
    that it stays split, or stays whole, and an optimizer's steps need not be passed on.
    """
    args, kwargs = reduced((args, kwargs))
    source, *window = [*args, *kwargs.values()] or [x.new_empty(0)]
    is_parameter = x.requires_grad or isinstance(x, torch.nn.Parameter)
    if window or not isinstance(source, Tensor):
        if any(isinstance(value, ShardedTensor) for value in (x, source, *window)):
            raise UnsupportedOpError(
                "set_ cannot take a storage, an offset or strides where a tensor is sharded, since "
                "no rank has all of its memory. Pass one tensor that has the values and shape"
            )
    elif isinstance(x, ShardedTensor):
        if not _replace("call set_", x, source, _set) and not is_parameter and (args or kwargs):
            _guard(x, source)
        return x
    elif isinstance(source, ShardedTensor):
        if not is_parameter:
            raise UnsupportedOpError(
                "set_ cannot make a plain tensor share a sharded one's memory. Use x.detach() for "
                "an alias, or set_(full_tensor(x)) for a copy"
            )
        args, kwargs = (full_tensor(source),), {}
    if isinstance(x, PartialTensor):
        reduced(x)
    with as_local():
        return _set(x, *args, **kwargs)


def resize_as(input: Tensor, the_template: Tensor, *, memory_format: Any = None) -> Tensor:
    """`input.resize_as_(...)`, as `resize_`. Dispatch would resize only a view of a partial."""
    if memory_format is torch.preserve_format:
        raise UnsupportedOpError(
            "resize_as_ cannot preserve a memory format where a tensor is sharded or partial. "
            "Name the format"
        )
    return input.resize_(the_template.shape, memory_format=memory_format)


def is_set_to(x: Tensor, tensor: Tensor) -> bool:
    """The ranks compare their answers, since empty parts of different views can look alike."""
    with as_local():
        same = x.is_set_to(tensor)
    one, other = layout_of(x), layout_of(tensor)
    if one is None or other is None:
        return same and one is other
    alike = one.bare is other.bare and one.strides == other.strides
    return alike and not on_any_rank(one.groups, not same)


def _replace(action: str, x: ShardedTensor, value: Tensor, assign: Callable[..., Any]) -> bool:
    """Give `x` its part of `value`. Return whether the two now share memory."""
    if value.layout is not torch.strided or value.is_nested or value.is_quantized:
        raise UnsupportedOpError(
            f"cannot {action} with a sparse, nested or quantized tensor, since shards are dense. "
            "Convert it first, or put a new tensor in the sharded one's place"
        )
    old, given = x._layout, layout_of(value)
    if value.shape != old.shape:
        _refuse_history(f"{action} with another shape", x)
    elif given and given.bare is not old.bare and _is_referred_to(x):
        given = None
    layout = given or _stretched(old, value.shape).with_strides(value.stride()).fresh
    layout = layout.with_roles(layout.roles | old.roles) if old.roles else layout
    local = to_local(value, layout)
    moves_grad = layout.bare is not old.bare and x.is_leaf and x.grad is not None
    grad = None
    if moves_grad and x.grad.shape == layout.shape:  # type: ignore[union-attr]
        grad = to_local(x.grad, layout)  # type: ignore[arg-type]
    with as_local():
        assign(x, local)
        tag(x, layout)
        vars(x).pop("_guard", None)
        if grad is not None:
            # Torch lets `.data` change the dtype under a gradient, but checks one that is assigned.
            x.grad = tag(grad.to(x.device, x.grad_dtype), layout.fresh)
        elif moves_grad:
            x.grad = None
    if layout.shape != old.shape:
        _leave_graphs(x)
    if given and isinstance(value, GuardedTensor):
        guards.guard_views(x, value)
    return given is not None


def _is_referred_to(x: ShardedTensor) -> bool:
    """Whether a graph or a view refers to `x`, or it is a gradient."""
    # The ranks compare answers, since uncollected garbage may refer to it on only some of them.
    return not x.is_leaf or on_any_rank(x._layout.groups, _torch.TensorBase._use_count(x) > 1)


def _stretched(layout: Layout, shape: torch.Size) -> Layout:
    """The layout most like this one, for a tensor of any shape."""
    if shape == layout.shape:
        return layout
    if len(layout.groups) > 1:
        each = [_stretched(layout.along(axis) or layout, shape) for axis in layout.groups]
        return functools.reduce(Layout.joined, each) if shape else each[0]
    group, dim, split = layout.group, layout.dim, layout.split
    if not shape:
        return Layout.owned(shape, 0, group)
    if dim is None or split is None or dim >= len(shape):
        return Layout.of(ChunkShardingSpec(0, group.ranks), shape, group)
    if isinstance(layout.spec, ChunkShardingSpec):
        return Layout.of(ChunkShardingSpec(dim, layout.spec.placements), shape, group)
    if not split.length:
        return Layout.of(ChunkShardingSpec(dim, group.ranks), shape, group)
    cuts = (cut * shape[dim] // split.length for cut in split.cuts)
    sizes = (stop - start for start, stop in itertools.pairwise(cuts))
    return Layout(shape, dim, Split(zip(sizes, split.owners, strict=True), group))


def _guard(x: ShardedTensor, source: Tensor) -> None:
    """Let `x`, which holds a copy of `source`, stand for an alias of it."""
    base: Any = source.detach()
    copy = guards.guarded_copy(x.detach(), base, "the result of set_", base.copy_)  # type: ignore[arg-type]
    guards.guard_views(x, copy)  # type: ignore[arg-type]


def _refuse_history(action: str, x: Tensor) -> None:
    if not x.is_leaf:
        raise UnsupportedOpError(
            f"cannot {action} on a sharded tensor that has a grad_fn, since its gradient would no "
            "longer fit. Use an op that returns a new tensor, or detach() it first"
        )


def _leave_graphs(x: ShardedTensor) -> None:
    """Make older graphs refuse a leaf whose shards have changed shape, and newer ones accept it."""
    if not x.requires_grad or x.is_inference():
        return
    with as_local(), torch.inference_mode(False):
        # Older graphs refer to the contents of `x`, which the swap moves into `other`.
        other = x.detach().requires_grad_()
        if x.grad_dtype != x.dtype:
            other.grad_dtype = x.grad_dtype
        _torch.swap_contents(x, other)
        other.register_hook(refusing_old_graphs("changed shape"))


def _in_place_view(method: Any) -> Any:
    """Wrap an in-place view, such as `t_`, for a trained tensor while autograd is not recording.

    The change of layout would then go unnoticed by older graphs, and by the tensor's gradient.
    """

    @functools.wraps(method)
    def call(x: ShardedTensor, *args: Any, **kwargs: Any) -> Any:
        if not _torch.dispatching() or (x.requires_grad and torch.is_grad_enabled()):
            return method(x, *args, **kwargs)
        old = x._layout.bare
        is_trained = x.requires_grad or x.grad is not None
        if not is_trained or method(x.data, *args, **kwargs)._layout.bare is old:
            return method(x, *args, **kwargs)
        _refuse_history(f"call {method.__name__} under no_grad", x)
        if x.grad is not None:
            raise UnsupportedOpError(
                f"cannot call {method.__name__} on a sharded tensor that has a gradient, which "
                "would no longer fit. Set its .grad to None first"
            )
        method(x, *args, **kwargs)
        _leave_graphs(x)
        return x

    return call


def install() -> None:
    """Put the checks of the in-place views on ShardedTensor."""
    for name in ("t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_"):
        setattr(ShardedTensor, name, _in_place_view(getattr(Tensor, name)))
