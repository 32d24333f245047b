"""Small facts about dims and layouts that several families need."""

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from shardplug import Layout, Split, from_layout, layout_of, to_local


def wrap_dim(dim: Any, ndim: int) -> int:
    """A dim counted from 0. As in torch, a 0-dim tensor accepts 0 and -1."""
    dim, ndim = operator.index(dim), max(ndim, 1)
    if not -ndim <= dim < ndim:
        raise IndexError(
            f"Dimension out of range (expected to be in range of [{-ndim}, {ndim - 1}], "
            f"but got {dim})"
        )
    return dim % ndim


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


def split_of(x: Tensor) -> tuple[int, Split]:
    """The split dim and its Split, of a tensor that `split_once` has returned."""
    layout = sharded_layout(x)
    assert layout.dim is not None and layout.split is not None
    return layout.dim, layout.split


def moved_to(x: Tensor, layout: Layout) -> Tensor:
    """`x` if it is cut as `layout` says, or else a copy that is."""
    own = layout_of(x)
    return x if own and own.bare is layout.bare else from_layout(to_local(x, layout), layout)


def split_once(x: Tensor) -> Tensor:
    """A sharded tensor with at least one dim, moved if it is a grid so that one dim is split."""
    layout = sharded_layout(x)
    if layout.split:
        return x
    return moved_to(x, Layout(x.shape, 0, Split.even(len(x), layout.group)))
