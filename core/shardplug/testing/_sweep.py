"""The layouts on which an op is tried."""

import functools
import itertools
import random
from collections.abc import Iterator, Sequence
from typing import Any

from shardplug._collectives.group import Group
from shardplug._layout.layout import Layout
from shardplug._layout.metadata import ShardMetadata
from shardplug._layout.specs import ChunkShardingSpec, EnumerableShardingSpec, ShardingSpec
from shardplug._runtime import group_of

#: Each tensor's spec, or None for a plain one.
Case = tuple[ShardingSpec | None, ...]
#: A kind of cut, and its dim counted from the last, so that equal keys line up as in broadcasting.
_Key = tuple[str, int]


def sample_specs(shape: Sequence[int], process_group: Any = None) -> dict[str, ShardingSpec]:
    """The ways to cut `shape` that tend to break ops, by names such as "dim 0, unequal".

    Each dim is cut evenly, unequally, with an empty shard, in reverse rank order, over a subset of
    the ranks, and with several shards on a rank. One grid cuts two dims. No two are the same cut.
    """
    group = group_of(process_group)
    found: dict[Layout, tuple[str, ShardingSpec]] = {}
    for (kind, dim), spec in keyed_specs(tuple(shape), group.ranks).items():
        name = f"dim {dim + len(shape)}, {kind}" if dim else kind
        found.setdefault(Layout.of(spec, shape, group).bare, (name, spec))
    return dict(found.values())


def sample_cases(
    shapes: Sequence[Sequence[int]], group: Group, limit: int, seed: int = 0
) -> list[Case]:
    """At most `limit` ways to lay out an op's operands, the same on every rank."""
    tables = [keyed_specs(tuple(shape), group.ranks) for shape in shapes]
    keys = list(dict.fromkeys(key for table in tables for key in table))
    rng = random.Random(seed)

    def pick(table: dict[_Key, ShardingSpec], kind: str | None) -> ShardingSpec | None:
        specs = [spec for key, spec in table.items() if kind in (None, key[0])]
        return rng.choice([*specs, *specs, None])

    alike = [tuple(table.get(key) for table in tables) for key in keys]
    alone = [
        tuple(spec if other == at else None for other in range(len(tables)))
        for at, table in enumerate(tables)
        for spec in table.values()
    ]
    crossed = [tuple(pick(table, kind) for table in tables) for kind, _ in keys * 4]
    mixed = [tuple(pick(table, None) for table in tables) for _ in keys]
    # Each family gets an equal share of the limit, and an even spread within it.
    families = [rng.sample(family, len(family)) for family in (alike, alone, crossed, mixed)]
    chosen: dict[object, Case] = {}
    for case in itertools.chain(*itertools.zip_longest(*families)):
        if case and any(case) and len(chosen) < limit:
            pairs = zip(case, shapes, strict=True)
            cuts = tuple(spec and Layout.of(spec, shape, group).bare for spec, shape in pairs)
            chosen.setdefault(cuts, case)
    # The first failure is the one reported, so the simplest go first.
    return sorted(chosen.values(), key=lambda case: sum(spec is not None for spec in case))


@functools.lru_cache(1024)
def keyed_specs(shape: tuple[int, ...], ranks: tuple[int, ...]) -> dict[_Key, ShardingSpec]:
    """Every kind of cut, on every dim."""
    if not shape:
        return {("on one rank", 0): EnumerableShardingSpec([ShardMetadata((), (), ranks[-1])])}
    specs = {
        (kind, dim - len(shape)): spec
        for dim in range(len(shape))
        for kind, spec in _splits(shape, dim, ranks)
    }
    long = [dim for dim, size in enumerate(shape) if size > 1]
    if len(long) > 1 and len(ranks) > 1:
        quarters = [
            _part(_part(_whole(shape), long[0], rows), long[-1], columns)
            for rows in _runs(_dealt(shape[long[0]], 2))
            for columns in _runs(_dealt(shape[long[-1]], 2))
        ]
        owners = [ranks[index % len(ranks)] for index in (0, 1, 3, 2)]
        specs["grid", 0] = _enumerated(quarters, owners)
    return specs


def _splits(
    shape: Sequence[int], dim: int, ranks: Sequence[int]
) -> Iterator[tuple[str, ShardingSpec]]:
    def cut(sizes: Sequence[int], owners: Sequence[int]) -> ShardingSpec:
        return _enumerated([_part(_whole(shape), dim, run) for run in _runs(sizes)], owners)

    length, count = shape[dim], len(ranks)
    yield "even", ChunkShardingSpec(dim, ranks)
    if count > 1:
        ones = [int(index < length - 1) for index in range(count - 1)]
        yield "unequal", cut([*ones, length - sum(ones)], ranks)
        yield "empty", cut([0, *_dealt(length, count - 1)], ranks)
        yield "reversed", ChunkShardingSpec(dim, ranks[::-1])
        yield "subset", ChunkShardingSpec(dim, ranks[:-1])
        yield "several", cut(_dealt(length, 2 * count), [*ranks, *ranks])


def _dealt(length: int, count: int) -> list[int]:
    return [length // count + (index < length % count) for index in range(count)]


def _runs(sizes: Sequence[int]) -> list[tuple[int, int]]:
    return list(zip(itertools.accumulate([0, *sizes]), sizes, strict=False))


def _whole(shape: Sequence[int]) -> list[tuple[int, int]]:
    return [(0, size) for size in shape]


def _part(box: list[tuple[int, int]], dim: int, run: tuple[int, int]) -> list[tuple[int, int]]:
    return [*box[:dim], run, *box[dim + 1 :]]


def _enumerated(boxes: list[list[tuple[int, int]]], owners: Sequence[int]) -> ShardingSpec:
    return EnumerableShardingSpec(
        [
            ShardMetadata([at for at, _ in box], [size for _, size in box], owner)
            for box, owner in zip(boxes, owners, strict=True)
        ]
    )
