"""Saving, loading and exporting one tensor in 100, 1,000 and 10,000 shards, on 2 ranks.

    shardplug run -n 2 benchmarks/checkpoints.py

The data is always the same 16 MB, and neighbouring shards are on different ranks. Time for each
shard should stay level, or fall, as the shards grow in number.
"""

import contextlib
import io
import itertools
import tempfile
from collections.abc import Callable
from functools import partial

import harness
import torch

import shardplug
from shardplug import EnumerableShardingSpec, ShardMetadata
from shardplug.cli import main as command

SHAPE = (10_000, 400)
#: For each number of shards: how many of them a grid has down and across.
GRIDS = {10_000: (100, 100), 1_000: (40, 25), 100: (10, 10)}


def blank(down: int, across: int) -> torch.Tensor:
    height, width = SHAPE[0] // down, SHAPE[1] // across
    shards = [
        ShardMetadata([i * height, j * width], [height, width], (i + j) % 2)
        for i, j in itertools.product(range(down), range(across))
    ]
    return shardplug.zeros(EnumerableShardingSpec(shards), SHAPE)


def export(folder: str) -> None:
    if shardplug.group_of().rank == 0:
        with contextlib.redirect_stdout(io.StringIO()):
            if command(["export", folder, f"{folder}/out"]):
                raise SystemExit("the export failed")


def jobs(count: int, folder: str) -> dict[str, Callable[[], object]]:
    rows, grid = blank(count, 1), blank(*GRIDS[count])
    shardplug.save({"x": torch.ones(SHAPE)}, folder)
    shardplug.save(shardplug.load({"x": rows}, folder), folder)
    if not shardplug.full_tensor(shardplug.load({"x": grid}, folder)["x"]).all():
        raise SystemExit(f"the load of {count:,} shards is wrong")
    return {
        "`save`": partial(shardplug.save, {"x": rows}, folder),
        "`load` as it was saved": partial(shardplug.load, {"x": rows}, folder),
        "`load` of rows into a grid": partial(shardplug.load, {"x": grid}, folder),
        "`export`": partial(export, folder),
    }


def for_each_shard(job: Callable[[], object], count: int) -> float:
    return 1e6 * harness.seconds(job) / count


def main() -> None:
    args = harness.options(__doc__, rounds=3).parse_args()
    shardplug.init()
    with tempfile.TemporaryDirectory() as own:
        root = shardplug.group_of().exchange(own)[0]
        by_count = {count: jobs(count, f"{root}/{count}") for count in GRIDS}
        results = []
        for work in by_count[min(GRIDS)]:
            turns = {
                f"{count:,} shards": partial(for_each_shard, each[work], count)
                for count, each in by_count.items()
            }
            samples = harness.take_turns(turns, args.rounds)
            results.append(harness.Result(f"{work}, for each shard", "µs", samples))
        harness.report(results, args.json)


if __name__ == "__main__":
    main()
