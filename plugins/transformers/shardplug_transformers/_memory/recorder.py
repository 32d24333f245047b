"""Records when each storage is in use, while torch code runs on hollow tensors."""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils import _python_dispatch

from shardplug import HollowMode
from shardplug.rules import tensors_in

aten = torch.ops.aten

_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


@dataclass(eq=False, slots=True)
class Allocation:
    """One storage's size, and the ticks of the `Recorder`'s clock between which it lived."""

    nbytes: int
    start: int
    stop: int | None = None
    copies: float = 1
    """How many such storages it stands for."""
    node: int = -1
    """The number of the autograd node that made it, if a backward pass did."""
    parts: "tuple[Allocation, ...]" = ()
    """What was joined to make it, if it is a result of `cat` in a backward pass."""


class Recorder(HollowMode):
    """While it is `recording`, large results are hollow, and every storage is recorded."""

    records_graph = True  # so that shardplug does not take it for selective checkpointing

    def __init__(self) -> None:
        super().__init__()
        self.clock = 0
        self.allocations: list[Allocation] = []
        self._live: dict[int, tuple[Allocation, Any]] = {}  # by the storage's id

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Stay on even where code switches dispatch modes off, or that would really compute."""
        with self, mock.patch.object(_python_dispatch, "_disable_current_modes", nullcontext):
            yield

    def tick(self) -> int:
        """A time that is later than all before it."""
        self.clock += 1
        return self.clock

    def allocation(self, x: Tensor) -> Allocation:
        """The record of a tensor's local storage, which starts now if it is new."""
        with torch._C.DisableTorchFunctionSubclass():
            storage = x.untyped_storage()
        if (key := id(storage)) not in self._live:
            self.allocations.append(
                new := Allocation(storage.nbytes(), self.tick(), node=running_node())
            )
            self._live[key] = new, weakref.ref(storage, lambda _: self._free(key))
        return self._live[key][0]

    def _free(self, key: int) -> None:
        self._live.pop(key)[0].stop = self.tick()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "shardplug":  # a collective, which must reach the transport
            with self:
                return op.redispatch(_CPU_KERNEL, *args, **kwargs)
        with torch._C.DisableTorchFunction():
            if op is aten.embedding.default:
                _check_rows(*args)
            result = super().__torch_dispatch__(op, types, args, kwargs)
            if op is aten.topk.default:
                _choose_evenly(result[1], *args)
            if op is aten.all.default and self.is_large(args[0]):
                result.fill_(True)  # so that ids are in range, and a mask shows no padding
            for x in tensors_in(result):
                if x.is_cpu and x.layout is torch.strided:
                    self.allocation(x)
            if op is aten.cat.default and result.is_cpu and running_node() >= 0:
                self.allocation(result).parts = tuple(map(self.allocation, args[0]))
        return result


def peak_of(allocations: Iterable[Allocation]) -> int:
    """The most bytes that are in use at one time."""
    changes = defaultdict[int, float](float)
    for each in allocations:
        changes[each.start] += each.nbytes * each.copies
        if each.stop is not None:
            changes[each.stop] -= each.nbytes * each.copies
    return round(max(itertools.accumulate(changes[at] for at in sorted(changes)), default=0))


def running_node() -> int:
    """The number of the autograd node that is running, or -1 outside a backward pass."""
    node = torch._C._current_autograd_node()
    return node._sequence_nr() if node else -1


def _choose_evenly(indices: Tensor, scores: Tensor, k: int, dim: int = -1, *_: Any) -> None:
    """Have a result of `topk` take all choices in turn, as a well-trained router nearly does."""
    if scores.ndim and not HollowMode.is_large(indices):
        last = indices.movedim(dim, -1)
        last.copy_(torch.arange(last.numel()).view(last.shape) % scores.shape[dim])


def _check_rows(table: Tensor, ids: Tensor, *_: Any) -> None:
    """Raise as `embedding` would if it were computed, as for a position that a model lacks."""
    if ids.numel() and not HollowMode.is_large(ids) and (last := int(ids.max())) >= len(table):
        raise IndexError(f"it looks up row {last} of an embedding that has {len(table)} rows")
