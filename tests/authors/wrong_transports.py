"""Transports with one fault each. A plugin is made of each class, by its `plugin` method."""

import time
import warnings
from types import SimpleNamespace

import torch
import torch.distributed as dist

import shardplug
from shardplug.errors import TransportWarning


class Right(shardplug.Transport):
    """Leaves the work to the process group."""

    dtypes = (torch.float32,)

    def __init__(self, group):
        self.name, self.group = f"via-{type(self).__name__}", group
        self.inner = shardplug.Group(group.process_group)

    @classmethod
    def plugin(cls):
        return SimpleNamespace(
            shardplug_transport=shardplug.hookimpl(lambda group: cls.offer(group))
        )

    @classmethod
    def offer(cls, group):
        return cls(group)

    def accepts(self, tensor):
        return tensor.dtype in self.dtypes

    def all_reduce(self, tensor):
        self.inner.all_reduce(tensor)

    def reduce_scatter(self, out, tensor, sizes):
        out.copy_(self.inner.reduce_scatter(tensor, sizes))

    def all_gather(self, out, tensor, sizes):
        out.copy_(self.inner.all_gather(tensor, sizes))

    def all_to_all(self, out, tensor, out_sizes, sizes):
        out.copy_(self.inner.all_to_all(tensor, sizes, out_sizes))

    def terms(self, tensor):
        return self.inner.all_gather(tensor).view(self.group.size, *tensor.shape)


class SumsNothing(Right):
    def all_reduce(self, tensor):
        pass


class NeedsEqualSizes(Right):
    def all_gather(self, out, tensor, sizes):
        runs = self.inner.all_gather(tensor, sizes).split(list(sizes))
        for run, place in zip(runs, out.tensor_split(len(sizes)), strict=True):
            place[: len(run)] = run[: len(place)]


class OverwritesItsInput(Right):
    def reduce_scatter(self, out, tensor, sizes):
        out.copy_(self.inner.all_reduce(tensor).view(-1).split(list(sizes))[self.group.rank])


class AddsToOut(Right):
    def reduce_scatter(self, out, tensor, sizes):
        out += self.inner.reduce_scatter(tensor, sizes)


class DiffersByRank(Right):
    def all_reduce(self, tensor):
        tensor.copy_(sum(self.terms(tensor).roll(self.group.rank, 0)))


class SumsInHalfPrecision(Right):
    dtypes = (torch.bfloat16,)

    def all_reduce(self, tensor):
        tensor.copy_(sum(self.terms(tensor)))


class SumsIntegersAsFloats(Right):
    dtypes = (torch.int64,)

    def all_reduce(self, tensor):
        tensor.copy_(self.inner.all_reduce(tensor.double()))


class HasASmallBuffer(Right):
    def all_reduce(self, tensor):
        self.inner.all_reduce(tensor.view(-1)[: 2**18])


class CannotSendNothing(Right):
    def all_gather(self, out, tensor, sizes):
        tensor.view(-1)[0]
        super().all_gather(out, tensor, sizes)


class ReusesItsLastResult(Right):
    last = None

    def all_to_all(self, out, tensor, out_sizes, sizes):
        fresh = self.inner.all_to_all(tensor, sizes, out_sizes)
        turn, self.last, last = self.inner.position[0], (self.inner.position[0], fresh), self.last
        repeats = last and last[0] == turn - 1 and last[1].shape == fresh.shape
        out.copy_(last[1] if repeats else fresh)


class UsesGlobalRanks(Right):
    def reduce_scatter(self, out, tensor, sizes):
        start = sum(sizes[: dist.get_rank() % len(sizes)])
        out.copy_(self.inner.all_reduce(tensor.clone()).view(-1).roll(-start)[: len(out)])


class StartsLate(Right):
    """Right: it does all the work in the wait."""

    def start_collective(self, kind, *args):
        return lambda: getattr(self, kind)(*args)


class WaitsForNothing(Right):
    def start_collective(self, kind, *args):
        return lambda: None


class HoldsOneStartedCall(Right):
    def start_collective(self, kind, *args):
        self.call = kind, args
        return lambda: getattr(self, self.call[0])(*self.call[1])


class Hangs(Right):
    def all_to_all(self, out, tensor, out_sizes, sizes):
        time.sleep(600)


class AcceptsByRank(Right):
    def accepts(self, tensor):
        return self.group.rank == 0


class NeverOffered(Right):
    @classmethod
    def offer(cls, group):
        warnings.warn("there is no cable", TransportWarning, stacklevel=1)


class OnlyForAccelerators(Right):
    dtypes = ()
