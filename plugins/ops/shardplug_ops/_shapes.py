"""Small facts about dims and layouts that several families need."""

import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from torch import Tensor
from torch._prims_common import canonicalize_dim

from shardplug import Group, Layout, Ranks, Split, from_layout, layout_of, rules, to_local

# Joining and folding multiply the runs of a split dim. Past this many, a move is cheaper.
MAX_RUNS = 4096

# How one axis cuts a tensor: the dim, and the Split of it.
Cut = tuple[int, Split]
_THIS_RANK_AND_THE_REST = Ranks([0, 1])


def wrap_dim(dim: Any, ndim: int) -> int:
    """A dim counted from 0. As in torch, a 0-dim tensor accepts 0 and -1."""
    return canonicalize_dim(ndim, operator.index(dim))


def wrap_dims(dims: Any, ndim: int) -> list[int]:
    """One dim or several, counted from 0. None and an empty list mean all of them."""
    if dims is None or (isinstance(dims, Sequence) and not dims):
        return list(range(ndim))
    wrapped = [wrap_dim(dim, ndim) for dim in (dims if isinstance(dims, Sequence) else [dims])]
    if len(set(wrapped)) < len(wrapped):
        raise RuntimeError(f"a dim appears multiple times in the list of dims {dims}")
    return wrapped if ndim else []


def sharded_layout(x: Tensor) -> Layout:
    """The layout of a tensor that is known to be sharded."""
    layout = layout_of(x)
    assert layout is not None
    return layout


def first_layout(*values: Any) -> Layout:
    """The layout of the first sharded tensor in nested arguments, which must have one."""
    return next(filter(None, map(layout_of, rules.tensors_in(values))))


def even_layout(shape: Sequence[int], dim: int, group: Group) -> Layout:
    """`dim` split evenly over the group."""
    return Layout(shape, dim, Split.even(shape[dim], group))


def recut(
    layout: Layout, shape: Sequence[int], cuts: Sequence[Cut], strides: Sequence[int] | None = None
) -> Layout:
    """The layout with these cuts, of a tensor made from one with `layout`, whose roles it keeps."""
    new = (
        Layout(shape, *cuts[0], strides)
        if len(cuts) == 1
        else Layout.from_cuts(shape, cuts, strides)
    )
    assert new is not None
    return new.with_roles(roles) if (roles := layout.roles) else new


def changed_on(
    cuts: Iterable[Cut], dims: Collection[int], change: Callable[[Split], Split]
) -> list[Cut]:
    """The cuts, with `change` applied to the Splits of some dims."""
    return [(dim, change(split) if dim in dims else split) for dim, split in cuts]


def cuts_of(x: Tensor) -> Sequence[Cut]:
    """The cuts of any tensor. A plain one has none, and nor has a grid."""
    layout = layout_of(x)
    return layout.cuts if layout else ()


def leading_cuts(tensors: Sequence[Tensor]) -> list[Cut]:
    """Each axis's cut in the first of the tensors that it cuts."""
    return list({cut[1].group: cut for x in tensors[::-1] for cut in cuts_of(x)}.values())


def splits_on(layout: Layout, dim: int) -> list[Split]:
    """The Split of each axis that cuts a dim."""
    return [split for own, split in layout.cuts if own == dim]


def axes_on(layout: Layout | None, dims: Collection[int]) -> list[Group]:
    """The axes that cut one of these dims."""
    return [split.group for dim, split in (layout.cuts if layout else ()) if dim in dims]


@rules.cached
def own_part(layout: Layout, dim: int) -> Split:
    """One Split that gives this rank what all the cuts of a dim do, to find local positions by."""
    if len(splits := splits_on(layout, dim)) == 1:
        return splits[0]
    runs, end = [], 0
    for start, stop in layout.spans(dim):
        runs += [(start - end, 1), (stop - start, 0)]
        end = stop
    return Split([*runs, (layout.shape[dim] - end, 1)], _THIS_RANK_AND_THE_REST)


def joint_runs(layout: Layout, dim: int) -> list[tuple[int, int, tuple[int, ...]]]:
    """The start and stop of each run that no axis cuts, and its owner in each of `splits_on`."""
    runs: list[tuple[int, int, tuple[int, ...]]] = [(0, layout.shape[dim], ())]
    for split in splits_on(layout, dim):
        runs = [
            (max(start, split.cuts[i]), min(stop, split.cuts[i + 1]), (*owners, split.owners[i]))
            for start, stop, owners in runs
            for i in split.touching(start, stop)
        ]
    return runs


def even_cut(shape: Sequence[int], dim: int, group: Group, others: Iterable[Cut]) -> Cut:
    """A cut by `group` that divides evenly what each rank holds of a dim under the other cuts."""
    rest = Layout.from_cuts(shape, others)
    return dim, rest.even_split(dim, group) if rest else Split.even(shape[dim], group)


def spread(layout: Layout, axes: Sequence[Group], dim: int) -> Layout:
    """`layout` with some axes made to cut `dim` evenly, each within the parts of those before."""
    cuts = [cut for cut in layout.cuts if cut[1].group not in axes]
    for group in axes:
        cuts.append(even_cut(layout.shape, dim, group, cuts))
    return recut(layout, layout.shape, cuts)


def moved_to(x: Tensor, layout: Layout) -> Tensor:
    """Return `x` if it already has this layout, or else a resharded copy."""
    own = layout_of(x)
    return x if own and own.bare is layout.bare else from_layout(to_local(x, layout), layout)


def split_once(x: Tensor) -> Tensor:
    """Return `x` split on one dim by each axis, which moves it if it is a grid. It needs a dim."""
    layout = sharded_layout(x)
    if layout.cuts:
        return x
    return moved_to(x, even_layout(x.shape, 0, layout.group))


def local_and_layout(x: Tensor) -> tuple[Tensor, Layout]:
    """The local tensor, and a layout that has cuts. A grid is first cut on one dim."""
    sharded: Any = split_once(x)
    return sharded.local_tensor(), sharded_layout(sharded)


def with_cuts(
    local: Tensor,
    layout: Layout,
    cuts: Sequence[Cut] | None = None,
    strides: tuple[int, ...] | None = None,
) -> Tensor:
    """The tensor of which `local` is this rank's part under these cuts, by default the layout's."""
    return from_layout(
        local, _layout_for_local(local.shape, layout, tuple(cuts or layout.cuts), strides)
    )


@rules.cached
def _layout_for_local(
    local_shape: Sequence[int], layout: Layout, cuts: Sequence[Cut], strides: Any
) -> Layout:
    shape = [*local_shape]
    for dim, split in cuts:
        shape[dim] = split.length
    return recut(layout, shape, cuts, strides)
