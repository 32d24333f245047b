"""Lets Adam and AdamW step all of a rank's shards in one fused kernel.

Unless told otherwise, torch steps CPU parameters one op at a time, which takes a quarter of a
training step. The step is elementwise, so where a parameter, its gradient and its state are cut
alike, it is the same step on their local tensors.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardplug import _torch
from shardplug._tensor import guards
from shardplug._tensor.sharded import ShardedTensor, layout_of

_ORDINARY = {Tensor, torch.nn.Parameter, ShardedTensor}
# In half precision the fused kernel rounds less often, so its values would not be the dense ones.
_DTYPES = {torch.float32, torch.float64}


def _wrap(adam: Any) -> Any:
    @functools.wraps(adam)
    def step(*lists: Any, **options: Any) -> None:
        """`lists` are parameters, gradients, three kinds of state, and counts of steps."""
        sharded = len(lists) == 6 and ShardedTensor in map(type, lists[0])
        if not (sharded and _torch.dispatching() and _is_left_open(options) and _fit(lists[5])):
            return adam(*lists, **options)
        # Without amsgrad, its list is empty.
        fusible = list(map(_is_fusible, zip(*filter(None, lists[:5]), strict=True)))
        fused = [list(itertools.compress(each, fusible)) for each in lists]
        rest = [[x for x, fits in zip(each, fusible, strict=False) if not fits] for each in lists]
        adam(*rest, **options)
        with _torch.as_local():
            adam(*fused, **options | {"fused": True})
            changed = list(itertools.chain(fused[0], *fused[2:5]))
            torch.autograd.graph.increment_version(changed)  # the kernel does not
        guards.note_writes(Tensor.add_, (changed,), {})
        return None

    return step


def _is_left_open(options: dict[str, Any]) -> bool:
    """Whether the user chose no implementation, and nothing that only the slow one can do."""
    return (
        all(options.get(name) is None for name in ("foreach", "fused", "grad_scale", "found_inf"))
        and not any(options.get(name) for name in ("capturable", "differentiable"))
        and not any(isinstance(value, Tensor) for value in options.values())
    )


def _fit(counts: Sequence[Tensor]) -> bool:
    """The kernel takes float counts, and adds to all at once, so no parameter may come twice."""
    return len({id(count) for count in counts if count.dtype in _DTYPES}) == len(counts)


def _is_fusible(tensors: Sequence[Tensor]) -> bool:
    """A plain parameter is judged by itself, so that it gets the same bits on every rank."""
    if not _ORDINARY.issuperset(map(type, tensors)):
        return False
    with _torch.as_local():
        kinds = set(map(_kind, tensors))
    return len(kinds) == 1 and None not in kinds


def _kind(x: Tensor) -> object:
    """What the kernel needs to be the same for a parameter's tensors. None if it cannot take it."""
    layout, dtype = layout_of(x), x.dtype
    contiguous = x.is_contiguous() and (not layout or layout.is_contiguous)
    in_memory = not (x.is_neg() or _torch.is_lazy_zeros(x))
    fits = contiguous and in_memory and x.is_cpu and dtype in _DTYPES
    return (layout.bare if layout else x.shape, dtype) if fits else None


def install() -> None:
    """Wrap the function that both optimizers call."""
    _torch.wrap_adam(_wrap)
