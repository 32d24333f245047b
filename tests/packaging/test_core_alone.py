"""The core guards DDP and torch's checkpoints by itself, with none of the bundled tools."""

import sys

import pytest
import torch

import shardplug
from shardplug.testing import RankPool


def use_the_core_alone(folder):
    import torch.distributed.checkpoint as dcp  # it is slow to import

    dense = torch.arange(12.0).view(4, 3)
    x = shardplug.shard_tensor(dense, shardplug.ChunkShardingSpec(0, [0, 1]))

    module = torch.nn.Linear(3, 4)
    module.weight = torch.nn.Parameter(x)
    with pytest.raises(RuntimeError, match="would overwrite the shards of 'weight'"):
        torch.nn.parallel.DistributedDataParallel(module)

    dcp.async_save({"x": x}, checkpoint_id=folder).result()
    dcp.load(state := {"x": torch.zeros(4, 3)}, checkpoint_id=folder)
    assert torch.equal(state["x"], dense)
    assert not {"shardplug_modules", "shardplug_interop"} & sys.modules.keys()


def test_the_guards_need_no_tool(tmp_path):
    with RankPool(2) as pool:  # new ranks, since the shared ones have imported the tools
        pool.run(use_the_core_alone, tmp_path)
