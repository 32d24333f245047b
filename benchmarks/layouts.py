"""The work on layouts in a job of thousands of ranks, with none started.

    python benchmarks/layouts.py

A plan is what one rank works out: the pieces that it sends and receives, and the bytes that all
move. Time for each shard should stay level as the ranks grow.

On a mesh, one rank of a fake process group cuts the weights of a transformer's block and runs it
with empty caches, so that it works out every layout and decision. The tensors are on the meta
device, so that is all it does. Its time should follow the sizes of the axes, and not their product.
"""

import itertools
import math
from functools import partial

import fake_mesh
import harness

from shardplug import ChunkShardingSpec, EnumerableShardingSpec, Layout, Ranks, ShardMetadata
from shardplug._layout import transfer

# The number of ranks in the job, and the sizes of the data, context and tensor axes.
MESHES = {
    "8 x 8 x 16": (1024, (8, 8, 16)),
    "8 x 8 x 16, in a job of 16,384": (16384, (8, 8, 16)),
    "4 x 4 x 4": (64, (4, 4, 4)),
    "2 x 2 x 2": (8, (2, 2, 2)),
    "one axis of 1,024": (1024, (1, 1, 1024)),
}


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


def on_a_mesh(world_size: int, sizes: tuple[int, ...]) -> float:
    with fake_mesh.job(world_size, sizes) as axes:
        return 1e3 * harness.seconds(partial(fake_mesh.first_step, *axes), calls=5)


def main() -> None:
    args = harness.options(__doc__, rounds=5).parse_args()
    turns = {f"{size:,} ranks": partial(for_each_shard, size) for size in (4096, 1024, 256, 64)}
    samples = harness.take_turns(turns, args.rounds)
    work = "Four layouts and three reshards, for each shard"
    results = [harness.Result(work, "µs", samples)]
    turns = {name: partial(on_a_mesh, *mesh) for name, mesh in MESHES.items()}
    work = "A block's layouts and decisions, on one rank"
    results.append(harness.Result(work, "ms", harness.take_turns(turns, args.rounds)))
    harness.report(results, args.json)


if __name__ == "__main__":
    main()
