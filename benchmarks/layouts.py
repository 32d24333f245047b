"""Building, validating and planning a reshard for thousands of ranks, with none started.

    python benchmarks/layouts.py

A plan is what one rank works out: the pieces that it sends and receives, and the bytes that all
move. Time for each shard should stay level as the ranks grow.
"""

import itertools
import math
from functools import partial

import harness

from shardplug import ChunkShardingSpec, EnumerableShardingSpec, Layout, Ranks, ShardMetadata
from shardplug._layout import transfer


def plan(size: int) -> None:
    group = Ranks(range(size), size // 2)  # a new one for each turn defeats the caches
    side = math.isqrt(size)
    corners = itertools.product(range(0, 3 * size, 3 * side), repeat=2)
    specs = [
        ChunkShardingSpec(0, group.ranks),
        ChunkShardingSpec(0, group.ranks[: 2 * size // 3]),
        ChunkShardingSpec(1, group.ranks),
        EnumerableShardingSpec(
            [ShardMetadata(at, [3 * side] * 2, rank) for rank, at in enumerate(corners)]
        ),
    ]
    layouts = [Layout.of(spec, (3 * size, 3 * size), group) for spec in specs]
    for source, target in itertools.pairwise(layouts):
        for own, other in ((source, target), (target, source)):
            held = sum(math.prod(piece.part.sizes) for piece in transfer.pieces(own, other))
            if held != own.local_shape.numel() or not transfer.moved(source, target):
                raise SystemExit(f"the plan from {source} to {target} is wrong")


def for_each_shard(size: int) -> float:
    return 1e6 * harness.seconds(partial(plan, size)) / (4 * size)


def main() -> None:
    args = harness.options(__doc__, rounds=5).parse_args()
    turns = {f"{size:,} ranks": partial(for_each_shard, size) for size in (4096, 1024, 256, 64)}
    samples = harness.take_turns(turns, args.rounds)
    work = "Four layouts and three reshards, for each shard"
    harness.report([harness.Result(work, "µs", samples)], args.json)


if __name__ == "__main__":
    main()
