"""The example plugin, installed by pip into a folder of its own."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardplug
from shardplug.testing import RankPool, assert_collectives, assert_equals_dense

PLUGINS = Path(__file__).parents[2] / "plugins"


def install(name, target):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps"]
    subprocess.run(
        [*pip, "--no-build-isolation", "--target", target, PLUGINS / name], check=True, timeout=300
    )
    return str(target)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return install("example", tmp_path_factory.mktemp("site"))


@pytest.fixture(scope="module", params=[1, 3])
def pool(request, installed):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(installed)  # the ranks start with this process's path
        pool = RankPool(request.param, env={"SHARDPLUG_FALLBACK": "error"})
        yield pool
        pool.close()


def test_list_ops_shows_it(installed):
    done = subprocess.run(
        [sys.executable, "-m", "shardplug", "list-ops", "--json", "--plugin", "example"],
        env={**os.environ, "PYTHONPATH": installed},
        capture_output=True,
        check=True,
        timeout=120,
    )
    assert done.stderr == b""
    rows = json.loads(done.stdout)
    assert {row["distribution"] for row in rows} == {"shardplug-example"}
    assert [(row["op"], row["spec"], row["overrides"]) for row in rows] == [
        ("torch.histc", None, []),
        ("torch.nn.functional.linear", "DealtRows", ["ops"]),
        ("torch.ops.shardplug_example.squared_relu", None, []),
    ]


def test_histc_works_with_no_import_of_the_plugin(pool):
    def check():
        x = torch.tensor([[1.0, 2, 2], [9, -4, 3], [0, 0, 5], [7, 7, 7]])
        for function in (torch.histc, lambda x: x.histc(4, min=0, max=8)):
            for values in (x, x[3:], x[:0]):
                assert_equals_dense(function, values, gradients=False)

    pool.run(check)


def test_the_custom_op_runs_without_communication(pool):
    def check():
        from shardplug_example import DealtRows, squared_relu

        x = torch.linspace(-2, 2, 15).view(5, 3)
        assert_equals_dense(squared_relu, x)
        sharded = shardplug.shard_tensor(x, DealtRows(shardplug.group_of().ranks))
        with assert_collectives(0):
            assert isinstance(squared_relu(sharded), shardplug.ShardedTensor)

    pool.run(check)


def test_linear_is_overridden_for_its_spec_alone(pool):
    def check():
        from shardplug_example import DealtRows

        torch.manual_seed(0)
        ranks = shardplug.group_of().ranks
        x, weight, bias = torch.randn(2, 4, 3), torch.randn(5, 3), torch.randn(5)
        chunks = shardplug.ChunkShardingSpec(0, ranks)
        dealt = [DealtRows(ranks, block) for block in (1, 2, 3, 9)]
        specs = [(a, b, c) for a in (None, chunks) for b in dealt for c in (None, dealt[0])]
        assert_equals_dense(F.linear, x, weight, bias, specs=[*specs, (dealt[0], None, None)])
        kinds = [type(F.linear(x, shardplug.shard_tensor(weight, s))) for s in (dealt[0], chunks)]
        assert kinds == [torch.Tensor, shardplug.ShardedTensor]

    pool.run(check)


def test_a_plan_names_its_sharder(pool):
    def check():
        torch.manual_seed(0)
        dense, x = nn.Sequential(nn.Linear(3, 17), nn.Tanh(), nn.Linear(17, 2)), torch.randn(4, 3)
        plan = shardplug.ShardingPlan({"0": "dealt-linear", "2": "dealt-linear"})
        sharded = shardplug.shard_module(copy.deepcopy(dense), plan)
        assert type(sharded[0].weight.sharding_spec()).__name__ == "DealtRows"
        losses = [model(x).square().sum() for model in (sharded, dense)]
        torch.testing.assert_close(*losses)
        torch.autograd.backward(losses)
        for ours, theirs in zip(sharded.parameters(), dense.parameters(), strict=True):
            torch.testing.assert_close(shardplug.full_tensor(ours.grad), theirs.grad)

    pool.run(check)
