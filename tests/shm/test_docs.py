"""The transport that docs/transports.md shows is a working plugin."""

import re
import types
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import shardplug


@pytest.mark.ranks(2, env={"SHARDPLUG_DISABLE": "shm"})
def test_the_example_transport():
    assert shardplug.group_of().transport.name == "gloo"
    page = (Path(__file__).parents[2] / "docs/transports.md").read_text()
    plugin = types.ModuleType("store_transport")
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[-1], vars(plugin))
    shardplug.register_plugin(plugin)
    try:
        group = shardplug.group_of(dist.new_group())
    finally:
        shardplug.unregister_plugin(plugin)
    rank, x = group.rank, torch.tensor([1.0, 2.0]) * 10**group.rank
    assert group.reduce_scatter(x, [0, 2]).tolist() == [[], [11, 22]][rank]
    assert group.all_gather(x).tolist() == [1, 2, 10, 20]
    assert group.all_to_all(x, [1, 1], [1, 1]).tolist() == [[1, 10], [2, 20]][rank]
    assert group.all_reduce(x).tolist() == [11, 22]
    assert group.all_reduce(torch.tensor(1)).item() == 2  # int64 goes to the process group
    assert (group.transport.name, group.transport.turn) == ("store", 4)
