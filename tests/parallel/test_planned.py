"""The options that `parallelize` passes to the planner."""

import copy

import pytest
import torch
import torch.distributed as dist
from tests.sharding.helpers import assert_close, assert_same_gradients, assert_same_state
from tests.sharding.test_tracing import Bare, X, by_matmul
from torch.distributed.device_mesh import DeviceMesh

import shardplug
from shardplug import parallelize
from shardplug.errors import MismatchError, PlanError

WHOLE = 2 * 8 * 60 * 4  # the bytes of `bare()`


def bare():
    torch.manual_seed(0)
    return Bare(by_matmul, (8, 60), (8, 60))


def held(model):
    return sum(x.local_tensor().nbytes for x in model.parameters())


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({}, [1 / 2] * 4),
        ({"speed_per_rank": [4, 1, 3, 2]}, [3 / 4, 1 / 4] * 2),
        ({"memory_per_rank": [WHOLE, WHOLE, WHOLE // 5, WHOLE]}, [1 / 5, 4 / 5] * 2),
        ({"memory_per_rank": [WHOLE, WHOLE // 10] * 2, "fully_shard": True}, [2 / 5, 1 / 10] * 2),
    ],
)
def test_ranks_that_hold_the_same_part_count_as_the_least_of_them(options, shares):
    dense = bare()
    model = parallelize(copy.deepcopy(dense), data=2, example_inputs=X, **options)
    assert held(model) == shares[dist.get_rank()] * WHOLE
    found, expected = model(X), dense(X)
    assert_close(found, expected)
    for y in (found, expected):
        y.sin().sum().backward()
    assert_same_gradients(model, dense)


@pytest.mark.ranks(4)
def test_a_list_follows_the_global_ranks_whatever_the_meshs_order():
    mesh = DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("tensor", "data"))
    model = parallelize(bare(), mesh=mesh, example_inputs=X, speed_per_rank=[1, 1, 2, 2])
    assert held(model) == WHOLE * (1 + dist.get_rank() // 2) // 3


@pytest.mark.ranks(4)
def test_what_cannot_work_raises_on_every_rank_and_changes_nothing():
    rank, model = dist.get_rank(), bare()
    for options, kind, text in [
        ({"speed_per_rank": [1, 2]}, ValueError, "2 numbers, but the plan is for 4 ranks"),
        ({"speed_per_rank": [1, 1, 1, 1 + rank // 2]}, MismatchError, "speed_per_rank"),
        ({"speed_per_rank": [1, 1, 1, 2], "data": 4}, ValueError, "always divided evenly"),
        ({"memory_per_rank": -1}, ValueError, "positive whole number"),
        ({"memory_per_rank": WHOLE // 3}, PlanError, "does not fit on 2 ranks"),
        ({"memory_per_rank": WHOLE // 5, "fully_shard": True}, PlanError, "divides them by 2"),
        ({"memory_per_rank": [WHOLE] * 3 + [WHOLE - 4], "data": 4}, PlanError, "on rank 3"),
        ({"memory_per_rank": WHOLE // 5, "data": 4, "fully_shard": True}, PlanError, "192 bytes"),
        ({"example_inputs": "text"}, TypeError, "a tensor, a tuple"),
        ({"example_inputs": X[..., : 8 - rank // 3]}, PlanError, "tracing Bare"),
        ({"example_inputs": None if rank < 2 else X}, MismatchError, "the plan gives"),
    ]:
        with pytest.raises(kind, match=text):
            parallelize(model, **{"data": 2, "example_inputs": X} | options)
        assert not shardplug.module_groups(model)
        assert_same_state(model, bare())
