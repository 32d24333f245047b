"""The code in docs/plugins.md, ops.md and sharders.md is one working plugin."""

import re
from pathlib import Path
from types import ModuleType

import pytest
import torch

import shardplug
from shardplug import hookspecs
from shardplug.testing import assert_equals_dense

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "plugins.md").read_text()


def test_every_hook_has_a_section():
    hooks = {name for name in vars(hookspecs) if name.startswith("shardplug_")}
    assert set(re.findall(r"^### (shardplug_\w+)", PAGE, re.MULTILINE)) == hooks


@pytest.mark.ranks(2)
def test_the_examples_run():
    shardplug.group_of()
    plugin = ModuleType("counts")
    text = PAGE + (DOCS / "ops.md").read_text() + (DOCS / "sharders.md").read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), vars(plugin))
    del plugin.shardplug_transport  # the pool restarts after a test that adds a transport
    shardplug.register_plugin(plugin)
    x = torch.linspace(0.1, 0.9, 9).view(3, 3)
    assert_equals_dense(lambda x: x.histc(10, 0, 1), x, gradients=False)
    for op in (torch.special.sinc, torch.special.ndtr, torch.ravel, torch.trace):
        assert_equals_dense(op, x, limit=6)
    assert_equals_dense(lambda x: x.cumsum(0), x.bfloat16(), limit=6)
    model = torch.nn.ModuleDict({"embed": torch.nn.Embedding(5, 2)})
    shardplug.shard_module(model, shardplug.ShardingPlan({"embed": "by-rows"}))
    assert model.embed.weight.sharding_spec() == shardplug.ChunkShardingSpec(0, [0, 1])
    with pytest.raises(NotImplementedError, match="histc would gather"):
        model.embed.weight.histc()
