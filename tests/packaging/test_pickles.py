"""What users pickled with the release still opens. `pickles/make.py` wrote the files."""

import pickle
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
from torch import nn

import shardplug
from shardplug import Budget, ChunkShardingSpec, ShardingPlan

FOLDER = Path(__file__).with_name("pickles")


def load(name):
    return pickle.loads((FOLDER / f"{name}.pkl").read_bytes())


def test_public_classes_and_functions_load_as_todays():
    names = load("names")
    assert len(names) > 60
    for (package, name), value in names.items():
        assert value is getattr(import_module(package), name), name


def test_a_program_need_not_import_shardplug_first():
    program = "import pickle, sys; print(repr(pickle.load(sys.stdin.buffer)))"
    data = (FOLDER / "rank_error.pkl").read_bytes()
    run = subprocess.run(
        [sys.executable, "-c", program], input=data, capture_output=True, timeout=60
    )
    assert run.stdout.strip() == b"RankError('rank 1 died')", run.stderr


def test_a_module_that_never_existed_is_still_missing():
    with pytest.raises(ModuleNotFoundError):
        import_module("shardplug._sharding.nothing")


@pytest.mark.ranks(1)
def test_a_plan_and_its_sharders_still_work():
    plan, budget = load("plan"), load("budget")
    assert budget == Budget((0, 1), [10, 20], 1000)
    assert plan.plan["chunks"] == plan.output_plan[""] == ChunkShardingSpec(0, [0])
    assert plan.plan["boxes"] == budget.spec([3, 2], 0, [1, 2])
    assert "EmbeddingBagSharder(optimizer='sgd', lr=0.1)" in str(plan)

    tables, table_plan = load("tables")
    assert plan.plan["tables"].plan(tables, world_size=2) == table_plan
    model = nn.ModuleDict({"embedding": nn.Embedding(4, 2), "tables": tables})
    shardplug.shard_module(model, ShardingPlan({name: plan.plan[name] for name in model}))
    assert isinstance(model["embedding"].weight, shardplug.ShardedTensor)
    assert tables.rank_local


def test_reports_still_print():
    trace, count, picture, boxes, metadata = load("reports")
    assert [(step.op, step.plugin) for step in trace.steps] == [
        ("torch.nn.functional.linear", "ops")
    ]
    assert "F.linear" in trace.table()
    assert (type(count), count.calls) == (shardplug.CollectiveCount, 0)
    assert "rank 0 has 4" in repr(picture)
    assert [(box.offsets, box.sizes, box.rank) for box in boxes] == [((0, 0), (2, 2), 0)]
    assert metadata.size == (2, 2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["empty_plan_module", "gathered_module"])
def test_a_module_that_was_sharded_runs_and_can_be_sharded_again(name):
    model, x = load(name), torch.ones(2)
    assert torch.equal(model(x), 2 * x)
    shardplug.shard_parameter(model, "weight", ChunkShardingSpec(1, [0, 1]))
    output = model(x)
    assert type(output) is torch.Tensor  # its old hook has taken the pending sum
    assert torch.equal(output, 2 * x)


def test_a_compiled_module_runs():
    model, x = load("compiled_module"), torch.ones(2)
    assert [model(x).tolist() for _ in range(2)] == [[2, 2]] * 2
