"""ShardedTensor, and the conversions between it, local tensors and plain tensors."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from shardplug import _torch
from shardplug._collectives.axes import Axes, mesh_of
from shardplug._collectives.group import Group
from shardplug._layout.layout import Layout
from shardplug._layout.metadata import Shard, ShardedTensorMetadata, TensorProperties
from shardplug._layout.specs import ShardingSpec
from shardplug._runtime import axes_of, group_of
from shardplug._tensor import moves, resharding
from shardplug._tensor.calls import map_tensors, tensors_in
from shardplug._tensor.partial import PartialTensor, reduced
from shardplug._tensor.placing import agreed_layout
from shardplug._torch import as_local, dispatching
from shardplug.errors import MeshError

_local_shape = _torch.TensorBase.shape.__get__


def _local_property(name: str) -> Any:
    descriptor = getattr(_torch.TensorBase, name)
    read = descriptor.__get__

    def get(x: Tensor) -> Any:
        with as_local():
            return read(x)

    return property(get, descriptor.__set__)


class ShardedTensor(Tensor):
    """A tensor cut into disjoint boxes, each held by one rank.

    The object is this rank's local tensor, tagged with the layout. Torch calls on it are
    dispatched to plugins, and its shape and other attributes are those of the whole.
    """

    is_guarded_copy = False
    """Whether it stands for a view that had to be a copy, as `rules.guarded_copy` makes."""
    _layout: Layout

    def __new__(cls, *args: Any, **kwargs: Any) -> "ShardedTensor":
        raise TypeError("make a ShardedTensor with shard_tensor, from_local or a factory")

    # These are read so often that they skip dispatch.
    dtype = _local_property("dtype")
    device = _local_property("device")
    requires_grad = _local_property("requires_grad")
    is_sparse = _local_property("is_sparse")

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self._layout.shape if dispatching() else _local_shape(self)

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self._layout.shape if dispatching() else _local_shape(self))

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> int:
        return (self._layout.shape if dispatching() else _local_shape(self)).numel()

    def size(self, dim: int | None = None) -> Any:
        shape = self.shape
        if dim is None or (type(dim) is int and -len(shape) <= dim < len(shape)):
            return shape if dim is None else shape[dim]
        return super().size(dim)

    @property
    def process_group(self) -> torch.distributed.ProcessGroup:
        """The ranks that share this tensor."""
        return self._layout.group.process_group

    def sharding_spec(self) -> ShardingSpec:
        """The spec that this tensor was sharded with, or else one that describes it."""
        return self._layout.sharding_spec

    def metadata(self) -> ShardedTensorMetadata:
        """Every rank's shards."""
        kind = self.device.type
        shards = []
        for shard in self._layout.shards:
            device = shard.placement.device()
            if self._layout.spec is None or (device and device.type != kind):
                shard = replace(shard, placement=f"rank:{shard.placement.rank()}/{kind}")  # type: ignore[arg-type]
            shards.append(shard)
        return ShardedTensorMetadata(shards, self.shape, TensorProperties.create_from_tensor(self))

    def local_tensor(self) -> Tensor:
        """A differentiable alias of all that this rank holds; empty if it holds nothing.

        Several shards are joined along the split dim. Those of a grid are flattened and joined.
        """
        with as_local():
            return _up_to_date(self).view(self.shape)

    def local_shards(self) -> list[Shard]:
        """This rank's shards, as views."""
        local, group = self.local_tensor(), self._layout.group
        return [
            Shard(self._layout.shard_in(local, shard), shard)
            for shard in self.metadata().shards_metadata
            if shard.placement.rank() == group.ranks[group.rank]
        ]

    def gather(self, *args: Any, **kwargs: Any) -> Any:
        """`gather(dst=0, out=None)`: the whole tensor on rank `dst`, and None on the others.

        It has no gradient, and keeps its dtype unless `dtype=` names another. `gather(dim, index)`
        is still torch's op: every rank passes an index, but only `dst` passes `out`.
        """
        if self._is_given_an_index(*args, **kwargs):
            return torch.gather(self, *args, **kwargs)
        return self._gather_to(*args, **kwargs)

    def _is_given_an_index(self, *args: Any, **kwargs: Any) -> bool:
        """Tell `gather(dim, index)` from `gather(dst, out)`, where `out` may be integers too."""
        if kwargs.keys() & {"dim", "index", "sparse_grad"}:
            return True
        integers = (torch.int32, torch.int64)
        index = len(args) == 2 and not kwargs and getattr(args[1], "dtype", None) in integers
        if self.dtype not in integers:
            return index
        group = self._layout.group
        if group.size == 1 and index and args[0] == 0:
            if (args[1].shape, args[1].dtype) == (self.shape, self.dtype):
                raise TypeError("on one rank, gather(0, x) is ambiguous: write index= or out=")
            return True
        return all(group.exchange(index))  # only one rank would pass `out`

    def _gather_to(
        self,
        dst: int = 0,
        out: Tensor | None = None,
        enforce_dtype: bool = False,
        dtype: torch.dtype | None = None,
    ) -> Tensor | None:
        group, dtype = self._layout.group, dtype or self.dtype
        with group.agreeing("gather") as facts:
            facts["dst"] = group.check_rank("dst", dst)
            if out is not None and group.rank != dst:
                raise ValueError(f"only rank {dst}, the destination, may pass `out`")
            if out is not None and (out.shape, out.dtype) != (self.shape, dtype):
                raise ValueError(
                    f"`out` must be {dtype} of shape {list(self.shape)}, "
                    f"not {out.dtype} of shape {list(out.shape)}"
                )
        with torch.no_grad():
            whole = to_local(self, Layout.owned(self.shape, dst, group))
            if group.rank != dst:
                return None
            return whole.to(dtype, copy=True) if out is None else out.copy_(whole)

    def reshard(self, resharding_spec: ShardingSpec) -> Self:
        """Move this tensor, and its gradient, to another layout in place.

        It gets new memory, as when `.data` is assigned, so older views no longer follow it.
        """
        if _torch.has_hooks(self):
            raise RuntimeError("cannot reshard a tensor with hooks in place; use reshard(x, spec)")
        leaf, needs_grad = _up_to_date(self).is_leaf, self.requires_grad
        with torch.set_grad_enabled(not leaf):
            new = reshard(self, resharding_spec)
        grad = self.grad if leaf else None
        _torch.swap_contents(self, new)
        self._layout, new._layout = new._layout, self._layout
        if leaf and needs_grad:
            self.requires_grad_().grad = grad
            new.register_hook(refusing_old_graphs("was resharded"))
        return self

    def as_subclass(self, cls: Any) -> NoReturn:
        raise TypeError("a ShardedTensor has no other class; use local_tensor() or full_tensor()")


class PendingTensor(ShardedTensor):
    """A tensor that some axes cut, and whose sum over others has not been taken yet.

    It stays pending if it is reshaped, or added to another in the same layout. Any other use takes
    the sum in place, and turns it into an ordinary ShardedTensor. A move to a layout that cuts
    those axes too leaves it as it is, since that is a reduce-scatter.
    """

    _sum: Any

    def _summed(self) -> ShardedTensor:
        with as_local():
            self._sum.reduce()
        del self._sum
        return tag(self, self._layout)


def tag_pending(term: Tensor, layout: Layout, state: Any) -> PendingTensor:
    """Turn a new local tensor into a PendingTensor, in place."""
    term.__class__ = PendingTensor
    vars(term).update(_layout=layout, _sum=state)
    return term  # type: ignore[return-value]


def pending_groups(x: object) -> Axes:
    """The axes over which the sum of `x` is still to be taken."""
    is_pending = isinstance(x, PartialTensor | PendingTensor) and x._sum.pending
    return x._sum.groups if is_pending else ()  # type: ignore[attr-defined]


def set_role(x: ShardedTensor, process_group: Any, role: str | None) -> None:
    """Tell the rules what a parameter's cut over one axis is for, or with None that nobody knows.

    A "compute" cut splits the work, so the other operands move to fit it. A "storage" cut only
    saves memory, so it is gathered for an op whose other operands are cut otherwise.
    """
    group, layout = group_of(process_group), layout_of(x)
    if layout is None or group not in layout.groups:
        raise ValueError(f"only a cut can have a role, and this tensor is not split over {group}")
    x._layout = layout.with_roles(layout.roles | {group: role})


def refusing_old_graphs(change: str) -> Callable[[Tensor], NoReturn]:
    """A gradient hook for the contents that a tensor had before it was changed in place."""

    def refuse(grad: Tensor) -> NoReturn:
        raise RuntimeError(
            f"a sharded tensor {change} in place between this forward and backward pass. "
            "Run the forward pass again"
        )

    return refuse


def tag(local: Tensor, layout: Layout) -> ShardedTensor:
    """Turn a local tensor into a ShardedTensor, in place. Nobody may still use it as plain."""
    local.__class__ = ShardedTensor
    local._layout = layout  # type: ignore[attr-defined]
    return local  # type: ignore[return-value]


def layout_of(x: object) -> Layout | None:
    """The layout of a ShardedTensor, or of the meta tensor that a rule sees for one. Else None."""
    return x._layout if isinstance(x, ShardedTensor) else getattr(x, "_stands_for", None)


def full_tensor(x: Tensor) -> Tensor:
    """A plain copy of a sharded or partial tensor, or a plain tensor itself. Differentiable."""
    if isinstance(x, ShardedTensor):
        with as_local():
            return resharding.run(resharding.steps(x._layout, None), _up_to_date(x))
    if isinstance(x, PartialTensor):
        with as_local():
            x._sum.reduce()
            return x.clone()
    if not isinstance(x, Tensor):
        raise TypeError(f"full_tensor needs a tensor, not {type(x).__name__}")
    return x


def replicated(x: Tensor, group: Group | Axes) -> Tensor:
    """The whole of `x`, to use in local work. Its gradient is summed over the group, or groups."""
    return to_local(x, None, sum_gradient_over=axes_of(group))


def to_local(
    x: Tensor, layout: Layout | None, *, sum_gradient_over: Iterable[Group] = ()
) -> Tensor:
    """This rank's part of any tensor under `layout`: an alias if no move is needed, else a copy.

    With None it is the whole. For work that differs over axes which `layout` lacks, name those in
    `sum_gradient_over`.
    """
    own, working = layout_of(x), tuple(sum_gradient_over)
    if own and layout and own.bare is layout.bare and not working:
        return x.local_tensor()  # type: ignore[attr-defined]
    with as_local():
        local = _moved(x, layout, working)
        return local.view(local.shape) if own and local is x else local


def from_layout(local: Tensor, layout: Layout) -> ShardedTensor:
    """The ShardedTensor of which `local` is this rank's part. It does not communicate.

    All ranks must agree on the layout, dtype and `requires_grad`; `from_local` sees to that itself.
    """
    if isinstance(local, ShardedTensor | PartialTensor):
        raise TypeError(f"expected a plain, local tensor, not a {type(local).__name__}")
    result = retag(local, layout)
    with as_local():
        if isinstance(local._base, ShardedTensor) and not result._is_view():
            # It aliases a sharded tensor. As a view, it lets autograd follow a later write to that.
            result = tag(moves.in_memory_order(local.view(local.shape), layout), result._layout)
        if result._is_view():
            vars(result)["_wraps_local"] = True
    return result


def unwrapped(result: Any, arguments: Any) -> Any:
    """An implementation's result, without the views that `from_layout` made of new tensors.

    `from_layout` returns a view, so that autograd follows later writes to the local tensor. None
    comes once the implementation has returned, and a view loses its hooks at a write in place.
    """

    def unwrap(out: Tensor) -> Tensor:
        if type(out) is not ShardedTensor or "_wraps_local" not in vars(out):
            return out
        with as_local():
            if any(_torch.shares_storage(out, x) for x in tensors_in(arguments)):
                return out
            return tag(no_view(out), out._layout)

    return map_tensors(unwrap, result)


def no_view(x: Tensor) -> Tensor:
    """An alias that is no view. It shares the version counter, so autograd still notices writes."""
    return moves.Move.apply(x, Tensor.detach, lambda grad: grad)


def retag(local: Tensor, layout: Layout) -> ShardedTensor:
    """A new ShardedTensor that aliases `local`, which keeps its own class."""
    with as_local():
        if local.shape != layout.local_shape:
            raise ValueError(
                f"rank {_place(layout)} holds a shape of {list(layout.local_shape)} in "
                f"{layout}, not {list(local.shape)}"
            )
        tracked = local.requires_grad and torch.is_grad_enabled()
        alias = local.view(local.shape) if tracked else local.detach()
        return tag(moves.in_memory_order(alias, layout), layout.fresh)


def _place(layout: Layout) -> str:
    """This rank's number, on each axis."""
    return ", ".join(str(group.rank) for group in layout.groups)


def unshard(x: Tensor, *process_groups: Any) -> Tensor:
    """`x`, gathered or summed over these axes and still cut by the others. Differentiable."""
    layout = layout_of(x)
    if not layout or (rest := layout.without(*axes_of(process_groups))) is None:
        return full_tensor(x)
    return _up_to_date(x) if rest is layout else reshard(x, rest)  # type: ignore[arg-type]


def reshard(x: Tensor, sharding_spec: ShardingSpec | Layout) -> ShardedTensor:
    """A copy of any tensor, cut as the spec says. Differentiable.

    The ranks first check that they passed the same spec. Pass a `Layout` to skip that check.
    The axes that it lacks are gathered.
    """
    if isinstance(sharding_spec, Layout):
        layout = sharding_spec.fresh
    else:
        group, *others = owning_groups(x) or [group_of()]
        if others:
            raise MeshError(
                "a spec describes one axis, and this tensor has several. Pass a Layout, or use "
                "shard_tensor(x, spec, process_group=axis) to cut one axis anew"
            )
        layout = agreed_layout("reshard", x, sharding_spec, group)
    return tag(_copy_as(x, layout).to(layout.local_device(x.device)), layout)


def _copy_as(x: Tensor, layout: Layout) -> Tensor:
    with as_local():
        local = _moved(x, layout, ())
        return moves.in_memory_order(local.clone() if local is x else local, layout)


def _moved(x: Tensor, layout: Layout | None, working: Axes) -> Tensor:
    """The local tensor of `x` under `layout`, which may be `x` itself. Dispatch must be off."""
    own, pending = layout_of(x), pending_groups(x)
    if layout and (shape := own.shape if own else x.shape) != layout.shape:
        raise ValueError(f"a tensor of shape {list(shape)} does not fit {layout}")
    if pending and layout:
        mesh_of("move a tensor", (*pending, *layout.groups))
    if not (pending and layout and {*pending} <= {*layout.groups} and x._sum.wide is None):  # type: ignore[attr-defined]
        x, pending = _up_to_date(x) if isinstance(x, ShardedTensor) else reduced(x), ()
    local = resharding.run(resharding.steps(own, layout, working, pending), x)
    is_new = layout and own and len(own.groups) > 1 and not _torch.shares_storage(local, x)
    return moves.in_memory_order(local, layout) if layout and is_new else local


def _up_to_date(x: ShardedTensor) -> ShardedTensor:
    """Return `x`, with its sum taken. Raise if it is a guarded copy that differs from its base."""
    if x.is_guarded_copy:
        x._guard.check()  # type: ignore[attr-defined]
    return x._summed() if type(x) is PendingTensor else x


def owning_groups(x: object) -> Axes:
    """The axes that cut a sharded tensor, or over which a partial one is summed."""
    if isinstance(x, ShardedTensor):
        return x._layout.groups
    return x._sum.groups if isinstance(x, PartialTensor) else ()


def groups_of(*values: Any) -> Axes:
    """The axes of the sharded tensors in nested values, in order. They must make a mesh."""
    found: Axes = ()
    for x in tensors_in(values):
        if (layout := layout_of(x)) and layout.groups != found:
            found = (*found, *layout.groups)
    return found if len(found) < 2 else mesh_of("combine tensors", found)
