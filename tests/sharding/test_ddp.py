import copy
import pickle
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from tests.sharding.helpers import (
    assert_close,
    assert_same_gradients,
    assert_same_state,
    built_on,
    chunks,
)
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shardplug
from shardplug import ShardingPlan, full_tensor, shard_module
from shardplug.errors import MismatchError


def mlp():
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))


@pytest.mark.ranks(2)
def test_a_group_that_splits_a_parameter_is_refused():
    dense = mlp()
    model = shard_module(copy.deepcopy(dense), ShardingPlan({"0.weight": chunks(0)}))
    with pytest.raises(RuntimeError, match=r"overwrite the shards of '0\.0\.weight'"):
        DistributedDataParallel(nn.Sequential(model))
    assert_same_state(model, dense)
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["0.weight"])
    assert_same_state(DistributedDataParallel(model).module, dense)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("how", ["made", "copied", "unpickled"])
def test_sharding_after_wrapping_is_refused(how):
    wrapper = DistributedDataParallel(mlp())
    if how != "made":
        wrapper = copy.deepcopy(wrapper) if how == "copied" else pickle.loads(pickle.dumps(wrapper))
    with pytest.raises(RuntimeError, match="Shard first, then wrap"):
        shard_module(wrapper.module, ShardingPlan({"0.weight": chunks(0)}))


class LocalScale(nn.Module):
    """Each rank scales its own batch by its own element."""

    rank_local = True

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor([2.0, 3.0]))
        self.shift = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return x * self.scale.local_tensor() + self.shift * x


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wrap", [lambda module: module, nn.Sequential])
def test_the_shards_of_a_rank_local_module_are_skipped(wrap):
    module = shard_module(LocalScale(), ShardingPlan({"scale": chunks(0)}))
    wrapper = DistributedDataParallel(wrap(module))
    wrapper(torch.tensor([1.0 + dist.get_rank()])).sum().backward()
    assert full_tensor(module.scale).tolist() == [2, 3]
    assert full_tensor(module.scale.grad).tolist() == [1, 2]
    assert module.shift.grad == 1.5


@pytest.mark.ranks(2)
@pytest.mark.parametrize("answer", [True, False])
def test_a_rank_local_module_may_average_its_plain_parameters_too(answer):
    module = shard_module(LocalScale(), ShardingPlan({"scale": chunks(0)}))
    module.averages_gradients = lambda ranks: ranks == {0, 1} and answer
    wrapper = DistributedDataParallel(nn.Sequential(module, nn.PReLU()))
    wrapper(torch.tensor([1.0 + dist.get_rank()])).sum().backward()
    assert module.shift.grad == (1.5 if not answer else 1 + dist.get_rank())


def test_a_wrapper_made_before_shardplug_was_first_used_is_seen():
    program = """if True:
        import torch, shardplug
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        class Child(torch.nn.parallel.DistributedDataParallel): ...
        class Grandchild(Child): ...
        wrapper = Grandchild(torch.nn.Linear(2, 2))
        shardplug.shard_parameter(wrapper.module, "bias", shardplug.ChunkShardingSpec(0, [0]))
    """
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert b"DistributedDataParallel holds it" in run.stderr


@pytest.mark.ranks(4)
def test_replicas_of_a_sharded_model_train_as_the_dense_one_does():
    within, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    across, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    ranks, replica = dist.get_process_group_ranks(within), dist.get_rank() // 2

    def sharded(ranks):
        plan = {"0.*": chunks(0, ranks), "2.weight": chunks(1, ranks)}
        return shard_module(built_on(dist.get_rank(), mlp), ShardingPlan(plan), 0, within)

    with pytest.raises(MismatchError, match=r"the part of '0\.weight'"):
        DistributedDataParallel(sharded(ranks[:: 1 - 2 * replica]), process_group=across)

    dense, model = built_on(0, mlp), DistributedDataParallel(sharded(ranks), process_group=across)
    torch.manual_seed(0)
    for batches in torch.randn(3, 2, 4, 3):
        for each, x in ((dense, batches), (model, batches[replica])):
            each.zero_grad()
            each(x).square().mean().backward()
            torch.optim.SGD(each.parameters(), 0.1).step()
        assert_same_gradients(model, dense)
    assert isinstance(model.module[0].weight, shardplug.ShardedTensor)
    assert_close(model.module[0].weight, dense[0].weight)


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:FSDP2-wrapped", "ignore::DeprecationWarning")
@pytest.mark.parametrize("dim", [0, 1])
def test_fsdp_and_zero_refuse_the_ranks_that_split_a_parameter(dim):
    from torch.distributed.fsdp import fully_shard  # these are slow to import
    from torch.distributed.optim import ZeroRedundancyOptimizer

    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))
    dense = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    plan = shardplug.ShardingPlan({"1.weight": shardplug.ChunkShardingSpec(dim, [0, 1])})
    refused, ignoring = (shardplug.shard_module(copy.deepcopy(dense), plan) for _ in range(2))
    before = list(map(id, refused.parameters()))
    with pytest.raises(RuntimeError, match=r"already split over ranks \[0, 1\]"):
        fully_shard(refused, mesh=mesh)
    with pytest.raises(RuntimeError, match="ZeroRedundancyOptimizer over ranks"):
        ZeroRedundancyOptimizer(refused.parameters(), torch.optim.SGD, lr=0.1)
    ZeroRedundancyOptimizer(refused[0].parameters(), torch.optim.SGD, lr=0.1).step()
    assert list(map(id, refused.parameters())) == before
    fully_shard(ignoring, mesh=mesh, ignored_params={ignoring[1].weight})
    x = torch.randn(3, 4)
    for model in (refused, ignoring):
        torch.testing.assert_close(shardplug.full_tensor(model(x)), dense(x))
