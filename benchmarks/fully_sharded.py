"""One AdamW step of a fully sharded 8-layer Llama, on a batch of 4 x 64 that the ranks share.

    shardplug run -n 2 benchmarks/fully_sharded.py

Every contender passes `fused=True`. FSDP2 takes a part of the batch, and averages its losses.
"""

import copy
import os
from functools import partial

import harness
import llama
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from training import trainer

import shardplug


def main() -> None:
    args = harness.options(__doc__, rounds=25).parse_args()
    os.environ["SHARDPLUG_FALLBACK"] = "error"
    group = shardplug.group_of()
    # A group that is first used while the plugin is away stays on gloo.
    shardplug.unregister_plugin("shm")
    gloo = DeviceMesh.from_group(dist.new_group(), "cpu", mesh_dim_names=("data",))
    ids = torch.randint(1024, (2 * group.size, 64), generator=torch.Generator().manual_seed(0))
    ways = {
        harness.OURS: (partial(shardplug.parallelize, data=group.size, fully_shard=True), ids),
        llama.ON_GLOO: (partial(shardplug.parallelize, mesh=gloo, fully_shard=True), ids),
        llama.FSDP2: (llama.with_fsdp2, ids.chunk(group.size)[group.rank]),
    }
    dense = llama.build(layers=8, vocabulary=1024)
    steps = {name: trainer(way(copy.deepcopy(dense)), batch) for name, (way, batch) in ways.items()}
    losses: dict[str, list[float]] = {name: [] for name in steps}

    def turn(name: str) -> float:
        return 1000 * harness.seconds(lambda: losses[name].append(steps[name]()))

    samples = harness.take_turns({name: partial(turn, name) for name in steps}, args.rounds, True)
    first, *others = group.all_reduce(torch.tensor(list(losses.values()))) / group.size
    for other in others:
        torch.testing.assert_close(other, first, rtol=1e-3, atol=1e-3)
    harness.report([harness.Result("Fully sharded training step", "ms", samples)], args.json)


if __name__ == "__main__":
    main()
