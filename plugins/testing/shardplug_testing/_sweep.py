"""The layouts on which an op is tried."""

import functools
import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from shardplug import (
    ChunkShardingSpec,
    EnumerableShardingSpec,
    Layout,
    Ranks,
    ShardingSpec,
    ShardMetadata,
    Split,
    group_of,
)

#: Each tensor's spec, or None for a plain one.
Case = tuple[ShardingSpec | None, ...]
#: A kind of cut, and its dim counted from the last, so that equal keys line up as in broadcasting.
_Key = tuple[str, int]
#: An offset and a size along one dim.
_Run = tuple[int, int]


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
    shapes: Sequence[Sequence[int]], group: Ranks, limit: int, seed: int = 0
) -> list[Case]:
    """At most `limit` ways to lay out an op's operands, the same on every rank.

    There are four families: all operands cut alike, one cut alone, one kind of cut on different
    dims, and any mixture.
    """
    tables = [keyed_specs(tuple(shape), group.ranks) for shape in shapes]
    keys = list(dict.fromkeys(key for table in tables for key in table))
    rng = random.Random(seed)

    def pick(table: dict[_Key, ShardingSpec], kind: str | None) -> ShardingSpec | None:
        specs = [spec for key, spec in table.items() if kind in (None, key[0])]
        return rng.choice([*specs, *specs, None])

    alike = [tuple(table.get(key) for table in tables) for key in keys]
    alone = [
        one_sharded(spec, at, len(tables))
        for at, table in enumerate(tables)
        for spec in table.values()
    ]
    crossed = [tuple(pick(table, kind) for table in tables) for kind, _ in keys * 4]
    mixed = [tuple(pick(table, None) for table in tables) for _ in keys]
    # Each family gets an equal share of the limit, and an even spread within it.
    families = [rng.sample(family, len(family)) for family in (alike, alone, crossed, mixed)]
    in_turn = itertools.chain(*itertools.zip_longest(*families))
    cases = distinct((case for case in in_turn if case and any(case)), shapes, group)
    # The first failure is the one reported, so the simplest go first.
    return sorted(itertools.islice(cases, max(limit, 0)), key=count_sharded)


def one_sharded(spec: ShardingSpec, at: int, count: int) -> Case:
    """The case in which only operand `at` of `count` is sharded."""
    return tuple(spec if index == at else None for index in range(count))


def count_sharded(case: Case) -> int:
    return sum(spec is not None for spec in case)


def has_grid(case: Case, shapes: Sequence[Sequence[int]], group: Ranks) -> bool:
    """Whether some tensor is cut on several dims."""
    pairs = zip(case, shapes, strict=True)
    return any(spec and shape and not Layout.of(spec, shape, group).split for spec, shape in pairs)


def distinct(
    cases: Iterable[Case], shapes: Sequence[Sequence[int]], group: Ranks, by_class: bool = False
) -> Iterator[Case]:
    """Drop cases that repeat earlier layouts. With `by_class`, the specs' classes must match."""
    seen = set()
    for case in cases:
        cuts = tuple(
            spec and (Layout.of(spec, shape, group).bare, by_class and type(spec))
            for spec, shape in zip(case, shapes, strict=True)
        )
        if cuts not in seen:
            seen.add(cuts)
            yield case


@functools.lru_cache(1024)
def keyed_specs(shape: tuple[int, ...], ranks: tuple[int, ...]) -> dict[_Key, ShardingSpec]:
    """A spec for every kind of cut on every dim of this shape."""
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
            {long[0]: rows, long[-1]: columns}
            for rows in _runs(_even_sizes(shape[long[0]], 2))
            for columns in _runs(_even_sizes(shape[long[-1]], 2))
        ]
        owners = [ranks[index % len(ranks)] for index in (0, 1, 3, 2)]
        specs["grid", 0] = _enumerated(shape, quarters, owners)
    return specs


def _splits(
    shape: Sequence[int], dim: int, ranks: Sequence[int]
) -> Iterator[tuple[str, ShardingSpec]]:
    def cut(sizes: Sequence[int], owners: Sequence[int]) -> ShardingSpec:
        return _enumerated(shape, [{dim: run} for run in _runs(sizes)], owners)

    length, count = shape[dim], len(ranks)
    yield "even", ChunkShardingSpec(dim, ranks)
    if count > 1:
        ones = [int(index < length - 1) for index in range(count - 1)]
        yield "unequal", cut([*ones, length - sum(ones)], ranks)
        yield "empty", cut([0, *_even_sizes(length, count - 1)], ranks)
        yield "reversed", ChunkShardingSpec(dim, ranks[::-1])
        yield "subset", ChunkShardingSpec(dim, ranks[:-1])
        yield "several", cut(_even_sizes(length, 2 * count), [*ranks, *ranks])


def _even_sizes(length: int, count: int) -> tuple[int, ...]:
    return Split.even(length, Ranks(range(count))).sizes


def _runs(sizes: Sequence[int]) -> list[_Run]:
    return list(zip(itertools.accumulate([0, *sizes]), sizes, strict=False))


def _enumerated(
    shape: Sequence[int], boxes: list[dict[int, _Run]], owners: Sequence[int]
) -> ShardingSpec:
    """A spec with a shard for each box. A box names the dims that it cuts, and spans the others."""
    shards = []
    for box, owner in zip(boxes, owners, strict=True):
        runs = [box.get(dim, (0, length)) for dim, length in enumerate(shape)]
        shards.append(ShardMetadata([at for at, _ in runs], [size for _, size in runs], owner))
    return EnumerableShardingSpec(shards)
