"""ShardedTensor, and the conversions between it, local tensors and plain tensors."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from shardplug import _torch
from shardplug._collectives.group import Group
from shardplug._layout.layout import Layout
from shardplug._layout.metadata import Shard, ShardedTensorMetadata, TensorProperties
from shardplug._layout.specs import ShardingSpec
from shardplug._runtime import group_of
from shardplug._tensor import moves
from shardplug._tensor.calls import map_tensors, tensors_in
from shardplug._tensor.gradient_sums import shared_sum_gradient
from shardplug._tensor.partial import PartialTensor
from shardplug._tensor.placing import agreed_layout, check_rank
from shardplug._torch import as_local, dispatching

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
            facts["dst"] = check_rank("dst", dst, group)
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
        leaf, needs_grad = self.is_leaf, self.requires_grad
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
            return moves.all_gather(_up_to_date(x), x._layout)
    if isinstance(x, PartialTensor):
        with as_local():
            x._sum.reduce()
            return x.clone()
    if not isinstance(x, Tensor):
        raise TypeError(f"full_tensor needs a tensor, not {type(x).__name__}")
    return x


def replicated(x: Tensor, group: Group) -> Tensor:
    """The whole of `x`, to use in local work. Its gradient is summed over the ranks."""
    group = group_of(group)
    with as_local():
        return shared_sum_gradient(full_tensor(x), group)


def to_local(x: Tensor, layout: Layout) -> Tensor:
    """This rank's part of any tensor under `layout`: an alias if no move is needed, else a copy."""
    own = layout_of(x)
    if own is not None and own.bare is layout.bare:
        return x.local_tensor()  # type: ignore[attr-defined]
    return _copy_as(x, layout)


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
                f"rank {layout.group.rank} holds a shape of {list(layout.local_shape)} in "
                f"{layout}, not {list(local.shape)}"
            )
        tracked = local.requires_grad and torch.is_grad_enabled()
        alias = local.view(local.shape) if tracked else local.detach()
        return tag(moves.in_memory_order(alias, layout), layout.fresh)


def reshard(x: Tensor, sharding_spec: ShardingSpec | Layout) -> ShardedTensor:
    """A copy of any tensor, cut as the spec says. Differentiable.

    The ranks first check that they passed the same spec. Pass a `Layout` to skip that check.
    """
    if isinstance(sharding_spec, Layout):
        layout = sharding_spec.fresh
    else:
        layout = agreed_layout("reshard", x, sharding_spec, owning_group(x) or group_of())
    return tag(_copy_as(x, layout).to(layout.local_device(x.device)), layout)


def _copy_as(x: Tensor, layout: Layout) -> Tensor:
    if x.shape != layout.shape:
        raise ValueError(f"a tensor of shape {list(x.shape)} does not fit {layout}")
    if (group := owning_group(x)) and group is not layout.group:
        raise mixed_groups("move a tensor", group, layout.group)
    with as_local():
        if isinstance(x, ShardedTensor):
            return moves.redistribute(_up_to_date(x), x._layout, layout)
        if isinstance(x, PartialTensor) and x.is_pending:
            if x._sum.wide is None:
                return moves.reduce_scatter(x, layout)
            x._sum.reduce()
        return moves.take_local(x, layout)


def _up_to_date(x: ShardedTensor) -> ShardedTensor:
    """Return `x`, or raise if it is a guarded copy that no longer matches its base."""
    if x.is_guarded_copy:
        x._guard.check()  # type: ignore[attr-defined]
    return x


def owning_group(x: object) -> Group | None:
    """The group of a sharded or partial tensor."""
    if isinstance(x, ShardedTensor):
        return x._layout.group
    return x._sum.group if isinstance(x, PartialTensor) else None


def group_in(values: Any, group: Group | None) -> Group | None:
    """The one group of the sharded tensors in nested values, which must be `group` if given."""
    for value in values:
        if isinstance(value, ShardedTensor):
            if group is None:
                group = value._layout.group
            elif value._layout.group is not group:
                raise mixed_groups("combine tensors", group, value._layout.group)
        elif isinstance(value, (list, tuple)):
            group = group_in(value, group)
        elif type(value) is dict or type(value) is slice:
            group = group_in(tensors_in(value), group)
    return group


def mixed_groups(action: str, one: Group, other: Group) -> ValueError:
    """The error for operands that belong to different process groups."""
    return ValueError(
        f"cannot {action} across different process groups, of ranks {list(one.ranks)} and "
        f"{list(other.ranks)}; take full_tensor() of one operand first"
    )
