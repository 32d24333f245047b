"""The layouts on which an op is tried."""

import functools
import itertools
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from shardplug_testing._mesh import Mesh, MeshSpec, checked_mesh

#: How one tensor is cut. Unlike a Layout, the other two can be sent to the ranks.
Cut = ShardingSpec | MeshSpec | Layout
#: Each tensor's cut, or None for a plain one.
Case = tuple[Cut | None, ...]
#: A kind of cut, and its dim counted from the last, so that equal keys line up as in broadcasting.
_Key = tuple[str, int]
#: The same for each axis of a mesh: the kinds, and the dims. An axis that cuts nothing has None.
_MeshKey = tuple[tuple[str | None, ...], tuple[int | None, ...]]
#: An offset and a size along one dim.
_Run = tuple[int, int]

# The kinds of cut that the axes of a mesh take in turn. On one dim, "even" and "several" give every
# rank a part, while the others leave some ranks with none.
_ON_ALL_AXES = (
    ("even", "even"),
    ("even", "several"),
    ("several", "unequal"),
    ("unequal", "reversed"),
    ("empty", "unequal"),
    ("reversed", "subset"),
)
_ON_ONE_AXIS = ("even", "unequal", "empty", "several")


def sample_specs(shape: Sequence[int], process_group: Any = None) -> dict[str, ShardingSpec]:
    """The ways to cut `shape` that tend to break ops, by names such as "dim 0, unequal".

    Each dim is cut evenly, unequally, with an empty shard, in reverse rank order, over a subset of
    the ranks, and with several shards on a rank. One grid cuts two dims. No two are the same cut.
    """
    group = group_of(process_group)
    found: dict[Layout, tuple[str, ShardingSpec]] = {}
    for (kind, dim), spec in keyed_specs(tuple(shape), group.ranks).items():
        found.setdefault(Layout.of(spec, shape, group).bare, (_name(kind, dim, shape), spec))
    return dict(found.values())


def sample_layouts(
    shape: Sequence[int], mesh: Sequence[int], process_group: Any = None
) -> dict[str, Layout]:
    """The ways to cut `shape` on a mesh, by names such as "dim 0, even x dim 1, several".

    `mesh` has the size of each axis. The axes cut different dims, or the same one, or one axis cuts
    alone and the others are "whole". No two are the same cut. Call it on every rank.
    """
    group, found = group_of(process_group), dict[Layout, str]()
    for (kinds, dims), spec in mesh_specs(tuple(shape), checked_mesh(mesh, group)).items():
        names = (_name(kind, dim, shape) for kind, dim in zip(kinds, dims, strict=True))
        found.setdefault(spec.layout(shape, group), " x ".join(names))
    return {name: layout for layout, name in found.items()}


def _name(kind: str | None, dim: int | None, shape: Sequence[int]) -> str:
    return f"dim {dim + len(shape)}, {kind}" if dim else kind or "whole"


def sample_cases(
    shapes: Sequence[Sequence[int]],
    group: Ranks,
    limit: int,
    seed: int = 0,
    mesh: Mesh | None = None,
) -> list[Case]:
    """At most `limit` ways to lay out an op's operands, the same on every rank.

    There are four families: all operands cut alike, one cut alone, one kind of cut on different
    dims, and any mixture. A `mesh` adds a fifth, in which each operand is on one axis of its own.
    """
    tables: list[Mapping[Any, Cut]] = [
        mesh_specs(tuple(shape), mesh) if mesh else keyed_specs(tuple(shape), group.ranks)
        for shape in shapes
    ]
    keys = list(dict.fromkeys(key for table in tables for key in table))
    rng = random.Random(seed)

    def pick(table: Mapping[Any, Cut], kind: object) -> Cut | None:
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
    families: list[Sequence[Case]] = [alike, alone, crossed, mixed]
    if mesh:
        families.append([_apart(shapes, mesh, rng) for _ in keys])
        # A case on one axis tests no mesh, but is the only kind that a 0-dim tensor has.
        if any(map(spans_axes, itertools.chain(*families))):
            families = [list(filter(spans_axes, family)) for family in families]
    # Each family gets an equal share of the limit, and an even spread within it.
    families = [rng.sample(family, len(family)) for family in families]
    in_turn = itertools.chain(*itertools.zip_longest(*families))
    cases = distinct((case for case in in_turn if case and any(case)), shapes, group)
    # The first failure is the one reported, so the simplest go first.
    return sorted(itertools.islice(cases, max(limit, 0)), key=count_sharded)


def _apart(shapes: Sequence[Sequence[int]], mesh: Mesh, rng: random.Random) -> Case:
    """A case in which each operand is cut by one axis, and its neighbour by the next."""
    case = []
    for at, shape in enumerate(shapes, start=rng.randrange(len(mesh))):
        specs = mesh_specs(tuple(shape), mesh).values()
        case.append(rng.choice([x for x in specs if _axes([x]) == {at % len(mesh)}]))
    return tuple(case)


def _axes(case: Iterable[Cut | None]) -> set[int]:
    on_mesh = (cut.specs for cut in case if isinstance(cut, MeshSpec))
    return {axis for specs in on_mesh for axis, spec in enumerate(specs) if spec}


def spans_axes(case: Case) -> bool:
    """Whether the tensors of a case from the sweep are, between them, cut by several axes."""
    return len(_axes(case)) > 1


def parts_of(cut: Cut, shape: Sequence[int], group: Ranks) -> Sequence[Layout | None]:
    """A one-axis layout for each axis of a cut, or None for one over which it is replicated."""
    if isinstance(cut, Layout):
        return [cut.along(axis) for axis in cut.groups]
    return cut.parts(shape) if isinstance(cut, MeshSpec) else [Layout.of(cut, shape, group)]


def one_sharded(spec: Cut, at: int, count: int) -> Case:
    """The case in which only operand `at` of `count` is sharded."""
    return tuple(spec if index == at else None for index in range(count))


def count_sharded(case: Case) -> int:
    return sum(spec is not None for spec in case)


def has_grid(case: Case, shapes: Sequence[Sequence[int]], group: Ranks) -> bool:
    """Whether one axis cuts some tensor on several dims."""
    pairs = zip(case, shapes, strict=True)
    parts = (part for cut, shape in pairs if cut and shape for part in parts_of(cut, shape, group))
    return any(part and not part.split for part in parts)


def distinct(
    cases: Iterable[Case], shapes: Sequence[Sequence[int]], group: Ranks, by_class: bool = False
) -> Iterator[Case]:
    """Drop cases that repeat earlier layouts. With `by_class`, the specs' classes must match."""
    seen = set()
    for case in cases:
        cuts = tuple(
            spec
            and (*(x and x.bare for x in parts_of(spec, shape, group)), by_class and type(spec))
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


@functools.lru_cache(1024)
def mesh_specs(shape: tuple[int, ...], mesh: Mesh) -> dict[_MeshKey, MeshSpec]:
    """Specs in which all axes cut, on every choice of dims, and then those in which one does."""
    tables = [keyed_specs(shape, tuple(range(size))) for size in mesh]
    dims, count = range(-len(shape), 0), len(mesh)
    keys: list[_MeshKey] = [
        ((kinds * count)[:count], chosen)
        for chosen in itertools.product(dims, repeat=count)
        for kinds in _ON_ALL_AXES
    ]
    alone = itertools.product(_ON_ONE_AXIS, dims) if shape else tables[0]
    for (kind, dim), axis in itertools.product(alone, range(count)):
        before, after = (None,) * axis, (None,) * (count - axis - 1)
        keys.append(((*before, kind, *after), (*before, dim, *after)))

    def spec(key: _MeshKey) -> MeshSpec:
        cuts: Iterable[Any] = zip(*key, strict=True)
        return MeshSpec(mesh, tuple(t.get(cut) for t, cut in zip(tables, cuts, strict=True)))

    return {key: spec(key) for key in keys}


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
