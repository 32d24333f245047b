"""DDP, FSDP and ZeRO, given tensors with several axes or a model from `parallelize`."""

import copy

import pytest
import torch
import torch.distributed as dist
from tests.checkpoint.helpers import blank, mesh_layouts, two_axes
from tests.sharding.helpers import assert_same_gradients
from tests.sharding.test_data_parallel import first_fsdp, pytestmark, snapshot, zero  # noqa: F401
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import shardplug
from shardplug import collectives, parallelize
from shardplug.errors import MismatchError


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))


def fully_shard(model, mesh):
    from torch.distributed import fsdp  # it is slow to import

    return fsdp.fully_shard(model, mesh=mesh)


@pytest.mark.ranks(4)
def test_a_parameter_with_two_axes_is_refused_over_either():
    mesh, model = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b")), nn.Linear(4, 4)
    model.weight = nn.Parameter(blank(mesh_layouts((4, 4))["blocks"]))
    for group in (*two_axes(), shardplug.group_of()):
        with pytest.raises(RuntimeError, match=r"overwrite the shards.*shardplug\.parallelize"):
            DistributedDataParallel(model, process_group=group.process_group)
    diagonal = collectives.subgroup(shardplug.group_of(), [[0, 3], [1, 2]])
    with pytest.raises(MismatchError, match="the part of 'weight'"):
        DistributedDataParallel(model, process_group=diagonal.process_group)
    for wrap in (fully_shard, first_fsdp, zero):
        for name in "ab":
            with pytest.raises(RuntimeError, match=r"split over ranks .* and .*\.parallelize"):
                wrap(model, mesh[name])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("copied", [lambda model: model, copy.deepcopy])
def test_a_parallelized_model_is_refused_and_still_trains(copied):
    dense, mesh = mlp(), init_device_mesh("cpu", (2,))
    model = copied(parallelize(copy.deepcopy(dense), data=2))
    before = snapshot(model)
    for outer in (model, nn.Sequential(model)):
        with pytest.raises(RuntimeError, match="pass data= to parallelize"):
            DistributedDataParallel(outer)
        for wrap in (fully_shard, first_fsdp):
            with pytest.raises(RuntimeError, match="cannot take a model that is parallelized"):
                wrap(outer, mesh)
    assert snapshot(model) == before
    x = torch.randn(5, 4)
    for each in (dense, model):
        each(x).square().mean().backward()
    assert_same_gradients(model, dense)
    with pytest.raises(RuntimeError, match="cannot take a model that is parallelized"):
        fully_shard(model[0], mesh)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("axis", ["data", "tensor"])
def test_ddp_averages_the_replicas_of_a_parallelized_model(axis):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replica", axis))
    dense, batches = mlp(), torch.randn(2, 2, 5, 4)
    inner = parallelize(copy.deepcopy(dense), mesh=mesh[axis])
    model = DistributedDataParallel(inner, process_group=mesh.get_group("replica"))
    for batch in batches:
        dense(batch).square().mean().backward()
        with inner.no_sync():
            model(batch[dist.get_rank() // 2]).square().mean().backward()
    assert_same_gradients(model, dense)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wrap", ["ddp", "fsdp", "fsdp by layer"])
def test_parallelizing_a_model_that_is_already_wrapped(wrap):
    dense, mesh = mlp(), init_device_mesh("cpu", (2,))
    inner = model = copy.deepcopy(dense)
    if wrap == "ddp":
        model = DistributedDataParallel(inner)
    else:
        for each in [*inner[::2], inner] if wrap == "fsdp by layer" else [inner]:
            fully_shard(each, mesh)
    parallelize(inner, data=2)
    for x in torch.randn(2, 5, 4):
        for each in (dense, model):
            each(x.clone().requires_grad_()).square().mean().backward()
    for ours, theirs in zip(inner.parameters(), dense.parameters(), strict=True):
        grad = ours.grad if wrap == "ddp" else ours.grad.full_tensor()
        torch.testing.assert_close(grad, theirs.grad)
