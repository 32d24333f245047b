"""Small facts about dims and layouts that several families need."""

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch._prims_common import canonicalize_dim

from shardplug import Group, Layout, Split, from_layout, layout_of, rules, to_local

# Joining and folding multiply the runs of a split dim. Past this many, a move is cheaper.
MAX_RUNS = 4096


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


def split_of(x: Tensor) -> tuple[int, Split]:
    """The split dim and its Split, of a tensor that `split_once` has returned."""
    layout = sharded_layout(x)
    assert layout.dim is not None and layout.split is not None
    return layout.dim, layout.split


def moved_to(x: Tensor, layout: Layout) -> Tensor:
    """Return `x` if it already has this layout, or else a resharded copy."""
    own = layout_of(x)
    return x if own and own.bare is layout.bare else from_layout(to_local(x, layout), layout)


def split_once(x: Tensor) -> Tensor:
    """Return `x` split on exactly one dim, which moves it if it is a grid. It must have a dim."""
    layout = sharded_layout(x)
    if layout.split:
        return x
    return moved_to(x, even_layout(x.shape, 0, layout.group))
