"""Chooses the ways to shard one sample's tensors, from the kit's specs and the plugin's own."""

import contextlib
import inspect
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence

from shardplug import ChunkShardingSpec, Layout, Ranks, ShardingSpec
from shardplug_testing._sweep import (
    Case,
    count_sharded,
    distinct,
    keyed_specs,
    mesh_specs,
    one_sharded,
    parts_of,
    sample_cases,
    spans_axes,
)

SpecHook = Callable[..., Iterable[ShardingSpec] | None]

MESH = (2, 2)

_AWKWARD, _USUAL = ("unequal", "empty", "several"), ("even", "reversed", "subset")


def general(shapes: Sequence[tuple[int, ...]], size: int, depth: int, turn: int = 0) -> list[Case]:
    """Cases that cut each dim of each operand in `depth` ways, and some that cut several operands.

    The simplest come first. The kinds of cut rotate with the number of ranks. So even at depth 1,
    2, 3 and 4 ranks between them cut every dim in each of the three awkward ways.
    """
    group = Ranks(range(size))
    cases = []
    for at, shape in enumerate(shapes):
        table = keyed_specs(shape, group.ranks)
        keys = [("on one rank", 0)]
        for dim in range(-len(shape), 0):
            shift = (size + at + dim + turn) % 3
            kinds = [k for three in (_AWKWARD, _USUAL) for k in three[shift:] + three[:shift]]
            keys += [(kind, dim) for kind in (kinds[:depth] if size > 1 else ["even"])]
        cases += [one_sharded(table[key], at, len(shapes)) for key in keys if key in table]
    cases += sample_cases(shapes, group, 2 * depth, seed=size + 10 * turn)
    return list(distinct(sorted(cases, key=_complexity), shapes, group))


def on_mesh(shapes: Sequence[tuple[int, ...]], depth: int, turn: int = 0) -> list[Case]:
    """Cases in which both axes of `MESH` cut each dim of each operand, and some that cut several.

    A dim is cut twice, and together with the next one, each in `depth` ways that take turns.
    """
    group = Ranks(range(math.prod(MESH)))
    cases = []
    for at, shape in enumerate(shapes):
        dims = range(-len(shape), 0)
        pairs = [pair for dim in dims for pair in ((dim, dim), (dim, dims[dim + 1]))]
        for number, pair in enumerate(pairs, start=at + turn):
            specs = [spec for key, spec in mesh_specs(shape, MESH).items() if key[1] == pair]
            chosen = (specs[(number + step) % len(specs)] for step in range(depth))
            cases += [one_sharded(spec, at, len(shapes)) for spec in chosen]
    cases += filter(spans_axes, sample_cases(shapes, group, 5 * depth, turn, MESH))
    return list(distinct(sorted(cases, key=count_sharded), shapes, group))


def busy(found: list[Case], shapes: Sequence[tuple[int, ...]], size: int) -> list[Case]:
    """The cases in which every rank holds some of each sharded tensor, or all if there are none."""
    group = Ranks(range(size))

    def is_busy(case: Case) -> bool:
        for cut, shape in zip(case, shapes, strict=True):
            parts = list(filter(None, parts_of(cut, shape, group))) if cut else []
            if len({part.dim for part in parts}) < len(parts):
                return False  # two axes on one dim often leave a rank with nothing
            if any(0 in part.shape_on(rank) for part in parts for rank in range(part.group.size)):
                return False
        return True

    return list(filter(is_busy, found)) or found


def names_device(case: Case, shapes: Sequence[tuple[int, ...]], size: int) -> bool:
    """Whether a placement in one of the case's specs names a device."""
    specs = (
        (x, shape) for x, shape in zip(case, shapes, strict=True) if isinstance(x, ShardingSpec)
    )
    layouts = (Layout.of(spec, shape, Ranks(range(size))) for spec, shape in specs)
    return any(shard.placement.device() for layout in layouts for shard in layout.shards)


def narrowed(
    shapes: Sequence[tuple[int, ...]],
    size: int,
    depth: int,
    kind: type[ShardingSpec],
    hook: SpecHook | None,
) -> list[Case]:
    """Cases in which some operand has a spec of this class. The simplest are first."""
    group = Ranks(range(size))
    rng = random.Random(0)
    own = [list(_instances(kind, shape, group, hook)) for shape in shapes]
    usual = [list(keyed_specs(shape, group.ranks).values()) for shape in shapes]
    cases = []
    for at, specs in enumerate(own):
        for spec in rng.sample(specs, min(len(specs), 3 * depth)):
            cases.append(one_sharded(spec, at, len(shapes)))
            others = [
                rng.choice([*rng.choice(pair), None]) for pair in zip(own, usual, strict=True)
            ]
            cases.append((*others[:at], spec, *others[at + 1 :]))
    return list(distinct(sorted(cases, key=_complexity), shapes, group, by_class=True))


def _instances(
    kind: type[ShardingSpec], shape: tuple[int, ...], group: Ranks, hook: SpecHook | None
) -> Iterator[ShardingSpec]:
    """Specs of this class for the shape: the plugin's, the kit's, and any that can be guessed."""
    given = list(hook(shape, group.ranks) or ()) if hook else []
    if wrong := [spec for spec in given if not isinstance(spec, ShardingSpec)]:
        raise TypeError(f"shardplug_sample_specs gives ShardingSpecs, not {wrong[0]!r}")
    for spec in given:
        Layout.of(spec, shape, group)  # raises if it does not fit
    found = [spec for spec in given if isinstance(spec, kind)]
    yield from found
    yield from (spec for spec in keyed_specs(shape, group.ranks).values() if isinstance(spec, kind))
    if not found:
        yield from _guesses(kind, shape, group)


def _guesses(
    kind: type[ShardingSpec], shape: tuple[int, ...], group: Ranks
) -> Iterator[ShardingSpec]:
    """Specs of a class whose constructor takes `dim`, `placements` or `ranks`."""
    ranks = list(group.ranks)
    for dim in range(len(shape)):
        for owners in (ranks, ranks[::-1], ranks[1:], ranks * 2):
            known = {"dim": dim, "placements": owners, "ranks": owners}
            with contextlib.suppress(Exception):  # a wrong guess, or a shape that it cannot cut
                names = known.keys() & inspect.signature(kind).parameters
                spec = kind(**{name: known[name] for name in names})
                Layout.of(spec, shape, group)
                yield spec


def _complexity(case: Case) -> tuple[int, int]:
    unusual = sum(spec is not None and type(spec) is not ChunkShardingSpec for spec in case)
    return count_sharded(case), unusual
