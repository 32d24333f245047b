"""To and from DTensor and torch's own ShardedTensor."""

import warnings

import pytest
import torch
import torch.distributed as dist
from tests.checkpoint.helpers import cut, same
from tests.sharding.helpers import chunks

import shardplug
from shardplug.testing import assert_collectives, assert_equals_dense, sample_specs


def aliased(one, other):
    return not one.numel() or one.data_ptr() == other.data_ptr()


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("shape", [(5, 2), (), (0, 2)])
def test_every_layout_goes_through_dtensor_with_its_gradient(shape):
    def through(x):
        if not isinstance(x, shardplug.ShardedTensor):
            return x.sin()
        return shardplug.from_dtensor(shardplug.to_dtensor(x).sin())

    x = torch.randn(shape)
    assert_equals_dense(through, x)
    for spec in sample_specs(shape).values():
        assert torch.equal(shardplug.to_dtensor(cut(x, spec)).full_tensor(), x)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("view", [lambda x: x, torch.t])
@pytest.mark.parametrize("dim", [0, 1])
def test_chunks_are_shared_with_dtensor_not_copied(dim, view):
    dense = torch.randn(5, 2)
    x = view(cut(dense, chunks(dim)))
    with assert_collectives(0):
        theirs = shardplug.to_dtensor(x)
        back = shardplug.from_dtensor(theirs)
    assert aliased(x.local_tensor(), theirs.to_local())
    assert aliased(x.local_tensor(), back.local_tensor())
    assert torch.equal(theirs.full_tensor(), view(dense))
    back.mul_(2)
    assert same(x, 2 * view(dense))


@pytest.mark.ranks(4)
def test_meshes_of_two_dimensions():
    from torch.distributed.tensor import (
        DTensor,
        Partial,
        Replicate,
        Shard,
        distribute_tensor,
        init_device_mesh,
    )

    mesh, weights = init_device_mesh("cpu", (2, 2)), torch.randn(5, 1)
    for placements, size in [
        ([Replicate(), Replicate()], None),
        ([Replicate(), Shard(0)], 2),
        ([Shard(1), Replicate()], 2),
        ([Shard(0), Shard(0)], 4),
        ([Shard(1), Shard(0)], 4),
    ]:
        for x in (torch.randn(5, 3), torch.randn(5, 1)):
            theirs = distribute_tensor(x, mesh, placements).requires_grad_()
            ours = shardplug.from_dtensor(theirs)
            assert (layout := shardplug.layout_of(ours)) is size or layout.group.size == size
            assert same(ours, x)
            assert aliased(theirs.to_local(), ours.local_tensor() if size else ours)
            (shardplug.full_tensor(ours) * weights).sum().backward()
            assert torch.equal(theirs.grad.full_tensor(), weights.expand_as(x))
            if size == 2:
                assert shardplug.to_dtensor(ours, mesh).placements == tuple(placements)

    pending = DTensor.from_local(torch.ones(2), mesh, [Partial(), Shard(0)])
    assert same(shardplug.from_dtensor(pending), torch.full((4,), 2.0))
    with pytest.raises(ValueError, match="no dimension of"):
        shardplug.to_dtensor(cut(weights), mesh)
    with pytest.raises(ValueError, match="needs a process_group of those"):
        shardplug.from_dtensor(theirs, mesh.get_group(0))


@pytest.mark.ranks(1, 3)
def test_every_layout_goes_through_torchs_sharded_tensor():
    warnings.filterwarnings("ignore", "Please use DTensor")
    dense = torch.randn(5, 4)
    for name, spec in sample_specs(dense.shape).items():
        x = cut(dense, spec).requires_grad_()
        theirs = shardplug.to_torch_sharded(x)
        out = None if dist.get_rank() else torch.zeros(5, 4)
        with torch.no_grad():
            theirs.gather(0, out)
        assert out is None or torch.equal(out, dense), name
        back = shardplug.from_torch_sharded(theirs)
        assert same(back, dense), name
        assert back.is_leaf
        assert back.requires_grad
        if len(theirs.local_shards()) == 1:
            assert aliased(x.local_tensor(), back.local_tensor()), name


@pytest.mark.ranks(3)
@pytest.mark.parametrize("rows", [5, 2])
def test_a_sharded_tensor_that_torch_made(rows):
    from torch.distributed._shard import _shard_tensor, sharding_spec

    warnings.filterwarnings("ignore", "Please use DTensor")
    dense = torch.randn(rows, 2)
    spec = sharding_spec.ChunkShardingSpec(0, [f"rank:{rank}/cpu" for rank in range(3)])
    theirs = _shard_tensor(dense, spec)
    ours = shardplug.from_torch_sharded(theirs)
    assert same(ours, dense)
    assert all(aliased(shard.tensor, ours.local_tensor()) for shard in theirs.local_shards())
    assert shardplug.layout_of(ours).bare is shardplug.layout_of(cut(dense)).bare


@pytest.mark.ranks(2)
def test_the_wrong_kind_of_tensor_is_refused(tmp_path):
    warnings.filterwarnings("ignore", "Please use DTensor")
    x = cut(torch.ones(2))
    for convert in (shardplug.to_dtensor, shardplug.to_torch_sharded):
        with pytest.raises(TypeError, match="needs shardplug's ShardedTensor, not torch's Tensor"):
            convert(torch.ones(2))
        with pytest.raises(TypeError, match=r"See shardplug\.from_dtensor"):
            shardplug.save({"x": convert(x)}, tmp_path)
    for convert in (shardplug.from_dtensor, shardplug.from_torch_sharded):
        with pytest.raises(TypeError, match=r"needs torch's .*, not shardplug's ShardedTensor"):
            convert(x)


@pytest.mark.ranks(3)
def test_dtensors_own_constructors_take_a_sum_and_refuse_a_shard(world_size):
    from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard, distribute_tensor

    mesh, dense = DeviceMesh("cpu", list(range(world_size))), torch.randn(2, 4, 3)
    x = shardplug.shard_tensor(dense, shardplug.ChunkShardingSpec(0, range(world_size)))
    for make in (DTensor.from_local, distribute_tensor):
        for placement in (Shard(0), Replicate()):
            with pytest.raises((TypeError, RuntimeError), match="to_dtensor"):
                make(x, mesh, [placement])
            ours, theirs = (make(each.sum(0), mesh, [placement]) for each in (x, dense))
            torch.testing.assert_close(ours.full_tensor(), theirs.full_tensor())
