"""One rank of a job whose other ranks do not exist."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardplug
from shardplug import Group, HollowMode, Transport

#: Hears the bytes that a collective sends, and for an all-reduce, the tensor.
_OnSend = Callable[[float, Tensor | None], None]


@contextlib.contextmanager
def lone_rank(rank: int, size: int, on_send: _OnSend) -> Iterator[None]:
    """Make this process one rank of a job of this size."""
    before = set(shardplug.op_table().plugins)
    offer = shardplug.hookimpl(lambda group: _Echo(group, on_send))
    shardplug.register_plugin(SimpleNamespace(shardplug_transport=offer), "a lone rank")
    with mock.patch.object(sys, "excepthook", sys.excepthook):  # torch would add a rank's prefix
        dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
    try:
        with (
            mock.patch.dict(os.environ, SHARDPLUG_CHECK="0"),  # there is nothing to compare
            # It would wait for the peers to have the error too, as with the one by which a
            # checkpoint ends its recomputation.
            mock.patch.object(Group, "report_error", lambda group, error: None),
        ):
            yield
    finally:
        dist.destroy_process_group()
        for name in set(shardplug.op_table().plugins) - before:  # `parallelize` adds some too
            shardplug.unregister_plugin(name)


class _Echo(Transport):
    """Answers as if every peer had this rank's values, and counts bytes as a ring sends them."""

    name = "echo"

    def __init__(self, group: Group, on_send: _OnSend) -> None:
        self.rank, self.on_send = group.rank, on_send
        self.to_peers = 1 - 1 / group.size

    def accepts(self, tensor: Tensor) -> bool:
        return True

    def all_reduce(self, tensor: Tensor) -> None:
        self.on_send(2 * tensor.nbytes * self.to_peers, tensor)

    def reduce_scatter(self, out: Tensor, tensor: Tensor, sizes: Sequence[int]) -> None:
        self.on_send(tensor.nbytes * self.to_peers, None)
        _fill(out, self._own(tensor, sizes), [out.numel()])

    def all_gather(self, out: Tensor, tensor: Tensor, sizes: Sequence[int]) -> None:
        self.on_send(out.nbytes * self.to_peers, None)
        if not tensor.numel() and out.dtype is torch.uint8:
            tensor = torch.get_rng_state()  # the one broadcast that zeros cannot stand in for
        _fill(out, tensor, sizes)

    def all_to_all(
        self, out: Tensor, tensor: Tensor, out_sizes: Sequence[int], sizes: Sequence[int]
    ) -> None:
        self.on_send(tensor.nbytes - sizes[self.rank] * tensor.itemsize, None)
        _fill(out, self._own(tensor, sizes), out_sizes)

    def _own(self, tensor: Tensor, sizes: Sequence[int]) -> Tensor:
        return tensor.view(-1).narrow(0, sum(sizes[: self.rank]), sizes[self.rank])


def _fill(out: Tensor, values: Tensor, sizes: Sequence[int]) -> None:
    """Repeat integers in each run of `out`. Floats stay zeros."""
    # Bytes are the texts that ranks exchange, which are read however many ranks there are.
    is_text = out.dtype is torch.uint8
    is_large = HollowMode.is_large(values) or (HollowMode.is_large(out) and not is_text)
    if is_large or out.is_floating_point() or not values.numel():
        return
    source, target, start = values.view(-1).numpy(), out.view(-1).numpy(), 0
    for size in sizes:
        target[start : start + size].flat[:] = source
        start += size
