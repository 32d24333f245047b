"""`spec=` selects an implementation for results whose cut came from that spec."""

from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import shardplug
from shardplug import ChunkShardingSpec, ShardedTensorMetadata, ShardMetadata, sharded_op
from shardplug.testing import assert_equals_dense


@dataclass
class Dealt(shardplug.ShardingSpec):
    """Deals a dim's positions to the ranks in turn. Like many a user's spec, it is unhashable."""

    dim: int

    def build_metadata(self, tensor_sizes, tensor_properties):
        shards = []
        for at in range(tensor_sizes[self.dim]):
            offsets, sizes = [0] * len(tensor_sizes), list(tensor_sizes)
            offsets[self.dim], sizes[self.dim] = at, 1
            shards.append(ShardMetadata(offsets, sizes, at % dist.get_world_size()))
        return ShardedTensorMetadata(shards, tensor_sizes, tensor_properties)


class Rows(shardplug.ShardingSpec):
    """Names no dim, and knows only matrices."""

    def build_metadata(self, tensor_sizes, tensor_properties):
        _, _ = tensor_sizes
        return Dealt(0).build_metadata(tensor_sizes, tensor_properties)


class Chunks(ChunkShardingSpec):
    pass


def selected(kind):
    """Makes `x.sinc()` give the spec that it was selected for, or None."""
    report = sharded_op(torch.sinc, spec=kind)(lambda input: input.sharding_spec())
    shardplug.register_plugin(report, "report")
    shardplug.register_plugin(sharded_op(torch.sinc)(lambda input: None), "other")


@pytest.mark.ranks(1, 2, 3)
def test_a_spec_follows_its_cut_to_any_dim():
    selected(Dealt)
    x = shardplug.randn(Dealt(1), 2, 5, 6)
    for _ in range(3):  # the later rounds take the fast path
        heads = F.linear(F.layer_norm(x, [6]), torch.ones(4, 6)).view(2, 5, 2, 2).transpose(1, 2)
        assert heads.sinc() == Dealt(2)
        assert [part.sinc() for part in x.unbind(0)] == [Dealt(0)] * 2
        assert torch.stack([x, x]).sinc() == Dealt(2)
        assert x.flatten(1).unflatten(1, (5, 6)).sinc() == Dealt(1)
        assert (torch.ones(3, 1, 1, 1) + x).double().sinc() == Dealt(2)
    assert x.sharding_spec() == Dealt(1)


@pytest.mark.ranks(2)
def test_an_implementation_gets_only_what_its_spec_would_make():
    selected(Rows)
    spec = Rows()
    x = shardplug.randn(spec, 5, 3)
    for _ in range(2):
        assert (x @ torch.ones(3, 4)).sinc() is x.T.T.sinc() is x[None][0].sinc() is spec
        assert x.T.sinc() is x[1:].sinc() is x[None].sinc() is None
    assert x.T.sharding_spec() == ChunkShardingSpec(1, [0, 1, 0, 1, 0])


@pytest.mark.ranks(2)
def test_an_equal_cut_from_elsewhere_is_not_selected():
    selected(Chunks)
    ours, other = (shardplug.ones(kind(0, [0, 1]), 4, 2) for kind in (Chunks, ChunkShardingSpec))
    assert ours.T.sinc() == Chunks(1, [0, 1])
    assert other.T.sinc() is other.T.add_(ours.T).sinc() is None
    assert (other.T + ours.T).sinc() == Chunks(1, [0, 1])
    assert shardplug.reshard(ours, ChunkShardingSpec(0, [0, 1])).sinc() is None


@pytest.mark.ranks(2)
def test_a_loop_makes_no_new_layouts():
    x, seen = shardplug.ones(Dealt(0), 3, 2), []
    for _ in range(4):
        x = x.T.contiguous().T.contiguous()
        seen.append(shardplug.layout_of(x))
    assert len(set(seen)) == 1


@pytest.mark.ranks(3)
def test_results_with_an_origin_equal_dense():
    def program(x, w):
        y = F.linear(x, w).softmax(-1).T[:, 1:]
        return torch.cat([y, y]).cumsum(1), y.sum(0)

    specs = [(Dealt(0), None), (Dealt(1), Dealt(1)), (Rows(), Dealt(0))]
    assert_equals_dense(program, torch.randn(5, 4), torch.randn(2, 4), specs=specs)
