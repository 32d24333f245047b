"""Wrote the pickles in this folder, on shardplug 0.1.0. Never write them again with a newer one.

With that release's packages on PYTHONPATH, run `python - < make.py` here.
"""

import pickle
from pathlib import Path

import torch
from torch import nn

import shardplug
from shardplug import Budget, ChunkShardingSpec, ShardingPlan, shard_module
from shardplug_recsys import EmbeddingBagCollection, EmbeddingBagSharder
from shardplug_sharders import shardplug_sharders


def save(name, value):
    Path(f"{name}.pkl").write_bytes(pickle.dumps(value))


def doubler():
    layer = nn.Linear(2, 2, bias=False)
    layer.weight.data = 2 * torch.eye(2)
    return layer


rows, budget = ChunkShardingSpec(0, [0]), Budget((0, 1), [10, 20], 1000)
plan = {"chunks": rows, "boxes": budget.spec([3, 2], 0, [1, 2]), "named": "linear"}
plan |= {kind.name: kind() for kind in shardplug_sharders()}
plan["tables"] = EmbeddingBagSharder("sgd", 0.1)
save("plan", ShardingPlan(plan, {"": rows}, ["head"], notes={"bias": "small"}))
save("budget", budget)

tables = EmbeddingBagCollection({"user": nn.EmbeddingBag(4, 2)})
save("tables", (tables, plan["tables"].plan(tables, world_size=2)))

save("empty_plan_module", shard_module(doubler(), ShardingPlan({}, return_local_tensor=[""])))
model = shard_module(doubler(), ShardingPlan({"weight": rows}))
with shardplug.trace() as trace, shardplug.count_collectives() as count:
    model(torch.ones(2))
layout = shardplug.layout_of(model.weight)
save("reports", (trace, count, shardplug.picture(layout), layout.boxes, model.weight.metadata()))
model.weight = nn.Parameter(shardplug.full_tensor(model.weight))
save("gathered_module", model)
save("compiled_module", shardplug.compile_module(doubler(), backend="eager"))
save("rank_error", shardplug.testing.RankError("rank 1 died"))

# Functions and classes pickle as the names of the modules that define them.
packages = shardplug, shardplug.rules, shardplug.testing
public = {(each.__name__, name): getattr(each, name) for each in packages for name in each.__all__}
save("names", {key: x for key, x in public.items() if hasattr(x, "__qualname__")})
