"""FSDP, ZeRO, `replicate` and DTensor, on a model that is split over other ranks or the same."""

import copy

import pytest
import torch
from tests.sharding.helpers import assert_close, chunks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import shardplug

pytestmark = pytest.mark.filterwarnings(
    "ignore:FSDP", "ignore::DeprecationWarning", "ignore::FutureWarning"
)


def setting(shard=True):
    """A mesh of replicas that are each split in two, a model, and its dense copy."""
    shape = torch.distributed.get_world_size() // 2, 2
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
    dense = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 6))
    model = copy.deepcopy(dense)
    return mesh, split(model, mesh) if shard else model, dense


def split(model, mesh, key="1.weight"):
    plan = shardplug.ShardingPlan({key: chunks(0, shardplug.group_of(mesh["tp"]).ranks)})
    return shardplug.shard_module(model, plan, process_group=mesh["tp"])


def snapshot(model):
    modules = [(type(each), set(vars(each))) for each in model.modules()]
    return modules, [(id(x), type(x)) for x in model.parameters()]


def assert_trains_as_dense(model, dense, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1, foreach=False)
    x = torch.linspace(-1, 1, 12).view(3, 4)
    for each, stepper in [(model, optimizer), (dense, torch.optim.SGD(dense.parameters(), 0.1))]:
        for _ in range(2):
            stepper.zero_grad()
            each(x).square().mean().backward()
            stepper.step()
    assert_close(model(x), dense(x))
    assert any(isinstance(x, shardplug.ShardedTensor) for x in model.parameters())


def zero(model, mesh, **options):
    from torch.distributed.optim import ZeroRedundancyOptimizer  # these are slow to import

    group = mesh.get_group()
    return ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, group, lr=0.1, **options)


def first_fsdp(model, mesh, **options):
    from torch.distributed.fsdp import FullyShardedDataParallel

    cpu = torch.device("cpu")
    return FullyShardedDataParallel(model, mesh.get_group(), device_id=cpu, **options)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("dim", ["dp", "tp"])
def test_what_would_replace_a_split_parameter_is_refused_before_any_change(dim):
    from torch.distributed import tensor
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    mesh, model, dense = setting()
    before = snapshot(model)
    for call in [
        lambda: fully_shard(model, mesh=mesh[dim]),
        lambda: fully_shard(list(model), mesh=mesh[dim]),
        lambda: fully_shard(model, mesh=mesh),
        lambda: first_fsdp(model, mesh[dim]),
        lambda: zero(model, mesh[dim], parameters_as_bucket_view=True),
        lambda: parallelize_module(model, mesh[dim], {"*": ColwiseParallel()}),
        lambda: tensor.distribute_module(model, mesh[dim]),
        lambda: tensor.distribute_tensor(model[1].weight, mesh[dim], [tensor.Shard(0)]),
    ]:
        with pytest.raises(RuntimeError, match="already split over ranks"):
            call()
        assert snapshot(model) == before
    fully_shard(model, mesh=mesh[dim], ignored_params={model[1].weight})
    assert_trains_as_dense(model, dense)


@pytest.mark.ranks(4)
@pytest.mark.filterwarnings("ignore:.*broadcast has no sharded")  # ZeRO's, after each step
@pytest.mark.parametrize("way", ["replicate", "zero", "first fsdp", "another layer"])
def test_what_keeps_the_split_trains_as_dense(way):
    from torch.distributed._composable import replicate
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    mesh, model, dense = setting()
    if way == "replicate":
        replicate(model, device_mesh=mesh["dp"])
    elif way == "first fsdp":
        model = first_fsdp(model, mesh["dp"], ignored_states=[model[1].weight])
    elif way == "another layer":
        parallelize_module(model, mesh["dp"], {"0": ColwiseParallel(output_layouts=Replicate())})
    assert_trains_as_dense(model, dense, zero(model, mesh["dp"]) if way == "zero" else None)


@pytest.mark.ranks(4)
def test_zero_notices_a_parameter_that_is_split_later():
    mesh, model, dense = setting(shard=False)
    optimizer = zero(model, mesh["tp"])
    split(model, mesh)(torch.ones(4)).sum().backward()
    with pytest.raises(RuntimeError, match="ZeroRedundancyOptimizer over ranks"):
        optimizer.step()
    assert_close(model(torch.ones(4)), dense(torch.ones(4)))


@pytest.mark.ranks(4)
def test_sharding_after_fsdp_leaves_its_pieces_alone():
    from torch.distributed.fsdp import fully_shard

    mesh, model, dense = setting(shard=False)
    first = copy.deepcopy(model)
    first[0] = first_fsdp(first[0], mesh["tp"])
    with pytest.raises(RuntimeError, match="would overwrite its pieces"):
        split(first, mesh)
    fully_shard(model[0], mesh=mesh["tp"])
    with pytest.raises(ValueError, match=r"ops of its own \(DTensor\)"):
        split(model, mesh, "0.weight")
    assert_trains_as_dense(split(model, mesh), dense)
