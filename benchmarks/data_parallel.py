"""One AdamW step of an 8-layer Llama, on a batch of 4 x 64 tokens that the ranks share.

    shardplug run -n 2 benchmarks/data_parallel.py

Every contender passes `fused=True`. Those that take a part of the batch average their losses.
"""

import copy
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import harness
import llama
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel
from training import trainer

import shardplug

ALONE = "a rank's part, with no communication"


def compare(doc: str, work: str, peers: dict[str, Callable[[Any], Any]], **options: Any) -> None:
    """Time `parallelize` with these options beside peers that each take a rank's part."""
    args = harness.options(doc, rounds=25).parse_args()
    os.environ["SHARDPLUG_FALLBACK"] = "error"
    group = shardplug.group_of()
    # A group that is first used while the plugin is away stays on gloo.
    shardplug.unregister_plugin("shm")
    gloo = DeviceMesh.from_group(dist.new_group(), "cpu", mesh_dim_names=("data",))
    ids = torch.randint(1024, (2 * group.size, 64), generator=torch.Generator().manual_seed(0))
    ways = {
        harness.OURS: (partial(shardplug.parallelize, data=group.size, **options), ids),
        llama.ON_GLOO: (partial(shardplug.parallelize, mesh=gloo, **options), ids),
        **{name: (peer, ids.chunk(group.size)[group.rank]) for name, peer in peers.items()},
    }
    dense = llama.build(layers=8, vocabulary=1024)
    steps = {name: trainer(way(copy.deepcopy(dense)), batch) for name, (way, batch) in ways.items()}
    losses: dict[str, list[float]] = {name: [] for name in steps}

    def turn(name: str) -> float:
        return 1000 * harness.seconds(lambda: losses[name].append(steps[name]()))

    samples = harness.take_turns({name: partial(turn, name) for name in steps}, args.rounds, True)
    losses.pop(ALONE, None)
    first, *others = group.all_reduce(torch.tensor(list(losses.values()))) / group.size
    for other in others:
        torch.testing.assert_close(other, first, rtol=1e-3, atol=1e-3)
    harness.report([harness.Result(work, "ms", samples)], args.json)


if __name__ == "__main__":
    with_views = partial(DistributedDataParallel, gradient_as_bucket_view=True)
    compare(
        __doc__,
        "Data-parallel training step",
        {
            "DDP on gloo": DistributedDataParallel,
            "DDP on gloo, gradients as bucket views": with_views,
            ALONE: lambda model: model,
        },
    )
