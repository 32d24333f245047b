"""Eager code sends its data through the same torch.library ops as compiled code."""

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import shardplug
from shardplug import ChunkShardingSpec, Layout, PartialTensor, Split, full_tensor
from shardplug.errors import CollectiveError


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "shardplug":
            self.names.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


def moves(x):
    """A plain function of a plain tensor that takes each kind of collective."""
    group = shardplug.group_of()
    rows, columns = (Layout(x.shape, dim, Split.even(x.shape[dim], group)) for dim in (0, 1))
    moved = shardplug.reshard(shardplug.reshard(x, rows), columns)
    scattered = shardplug.reshard(PartialTensor.from_local(x), rows)
    return full_tensor(moved) + full_tensor(scattered) + PartialTensor.from_local(x).exp()


@pytest.mark.ranks(2, 3)
def test_a_dispatch_mode_hears_each_collective():
    x, size = torch.randn(2, 5), dist.get_world_size()
    shardplug.group_of()
    with Collectives() as mode, shardplug.count_collectives() as count:
        result = moves(x)
    assert mode.names == ["all_to_all", "reduce_scatter", "all_gather", "all_gather", "all_reduce"]
    assert count.calls == 5
    torch.testing.assert_close(result, x + size * x + (size * x).exp())


@pytest.mark.ranks(2, 3)
def test_a_traced_graph_holds_them_and_serves_other_values():
    shardplug.group_of()
    graph, x, size = make_fx(moves)(torch.zeros(2, 5)), torch.randn(2, 5), dist.get_world_size()
    torch.testing.assert_close(graph(x), x + size * x + (size * x).exp())


@pytest.mark.ranks(2)
def test_fake_tensors_are_never_sent():
    group = shardplug.group_of()
    with FakeTensorMode(), shardplug.count_collectives() as count:
        x = torch.empty(3 if group.rank else 1)
        shapes = [
            group.all_reduce(x).shape,
            group.all_gather(x, [1, 3]).shape,
            group.reduce_scatter(torch.empty(4), [3, 1]).shape,
            group.all_to_all(torch.empty(2), [1, 1], [1, 1]).shape,
        ]
    assert shapes == [x.shape, (4,), (1 if group.rank else 3,), (2,)]
    assert count.calls == 0


@pytest.mark.ranks(2)
def test_a_new_group_never_carries_a_destroyed_ones_data():
    old = dist.new_group()
    x = shardplug.ones(ChunkShardingSpec(0, [0, 1]), 3, process_group=old)
    dist.barrier()
    dist.destroy_process_group(old)
    shardplug.group_of(dist.new_group())
    with pytest.raises(CollectiveError, match="destroyed"):
        full_tensor(x)
