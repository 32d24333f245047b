"""docs/migrating.md names all of `torch.distributed._shard`, and its code and claims hold."""

import ast
import importlib.util
import inspect
import io
import re
import warnings
from pathlib import Path

import pytest
import torch

import shardplug

PAGE = (Path(__file__).parents[2] / "docs" / "migrating.md").read_text()
ROWS = [row.split(" | ") for row in re.findall(r"^\| (`.*) \|$", PAGE, re.MULTILINE)]
FILES = """api metadata sharder sharded_optim/__init__ sharded_optim/api sharding_plan/api
    sharded_tensor/__init__ sharded_tensor/api sharded_tensor/metadata sharded_tensor/shard
    sharding_spec/api sharding_spec/chunk_sharding_spec""".split()  # noqa: SIM905


def definitions():
    """The public functions and classes there, and the methods of its tensors."""
    folder = Path(importlib.util.find_spec("torch.distributed").origin).parent / "_shard"
    for name in FILES:
        for node in ast.parse((folder / f"{name}.py").read_text()).body:
            is_tensor = getattr(node, "name", "") in ("ShardedTensor", "ShardedTensorBase")
            for each in (node, *(node.body if is_tensor else ())):
                if isinstance(each, ast.FunctionDef | ast.ClassDef) and each.name[0] != "_":
                    yield each


def test_every_public_name_has_a_row():
    listed = {name for row in ROWS for name in re.findall(r"`(\w+)`", row[0])}
    theirs = {node.name for node in definitions()}
    assert len(theirs) > 35
    assert theirs <= listed


def test_what_is_called_the_same_takes_the_same_parameters():
    theirs = {node.name: node for node in definitions()}
    same = [(row[0], row[1]) for row in ROWS if row[1].startswith("The same")]
    assert len(same) > 15
    for names, kind in same:
        for name in re.findall(r"`(\w+)`", names):
            ours = getattr(shardplug.ShardedTensor if "method" in kind else shardplug, name)
            if isinstance(theirs[name], ast.FunctionDef) and inspect.isfunction(ours):
                expected = [argument.arg for argument in theirs[name].args.args]
                # `gather` takes anything at first, to tell itself from torch's method.
                found = inspect.signature(
                    shardplug.ShardedTensor._gather_to if name == "gather" else ours
                )
                assert list(found.parameters)[: len(expected)] == expected


@pytest.mark.ranks(2)
def test_comparisons_follow_dense_torch():
    x = shardplug.ones(shardplug.ChunkShardingSpec(0, [0, 1]), 3, 2)
    y = shardplug.ones(shardplug.ChunkShardingSpec(1, [1, 0]), 3, 2, requires_grad=True)
    assert torch.equal(x, y)
    assert torch.equal(x, y.double())
    assert not torch.equal(x, y[:1])
    assert torch.allclose(x, y[:1])
    with pytest.raises(RuntimeError, match="did not match"):
        torch.allclose(x, y.double())


@pytest.mark.ranks(2)
def test_placements_need_a_rank_of_the_group():
    for placement in ("cuda:0", torch.device("cpu")):
        with pytest.raises(ValueError, match="write a rank"):
            shardplug.ChunkShardingSpec(0, [placement])
    outside = shardplug.ChunkShardingSpec(0, [0, 2])
    with pytest.raises(ValueError, match="not in the process group"):
        shardplug.ones(outside, 4)


@pytest.mark.ranks(2)
def test_the_code_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "page"}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)), names)

    with warnings.catch_warnings(action="ignore"):
        from torch.distributed._shard.sharding_spec import ChunkShardingSpec

        dense, theirs = (
            torch.arange(10.0).view(5, 2),
            ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"]),
        )
        converted = shardplug.from_torch_sharded(
            theirs.shard(dense, 0, torch.distributed.group.WORLD)
        )
    assert torch.equal(shardplug.full_tensor(converted), dense)
    with pytest.raises(TypeError, match=r"shardplug\.ShardingSpec"):
        shardplug.shard_tensor(dense, theirs)
    with pytest.raises(TypeError, match="cannot be pickled"):
        torch.save(converted, io.BytesIO())
