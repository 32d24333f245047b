"""Ten times the shards or tensors take about ten times the work, which is counted in calls."""

import gc
import itertools
import math
import random
import sys
import weakref

import pytest
import torch
import torch.distributed as dist
from tests.checkpoint.helpers import cut, same
from tests.sharding.helpers import chunks

import shardplug
from shardplug import EnumerableShardingSpec, Layout, ShardMetadata
from shardplug._layout import transfer
from shardplug_checkpoint import _export, _manifest, _reader
from shardplug_checkpoint._optimizers import Lookalikes

SIDE, FEW, MANY = 400, 16, 400
#: The growth that is allowed: sorting adds a little, and a square would be 25 times as much.
LIMIT = 1.6 * MANY / FEW


def calls(function, *args):
    counter = itertools.count()
    sys.setprofile(lambda frame, event, _: event == "call" and next(counter))
    try:
        function(*args)
    finally:
        sys.setprofile(None)
    return next(counter)


def spec(kind, count):
    """That many shards of the square, of which no two neighbours are on one rank."""
    side = math.isqrt(count)
    down, across = {"rows": (count, 1), "columns": (1, count), "grid": (side, side)}[kind]
    height, width = SIDE // down, SIDE // across
    return EnumerableShardingSpec(
        [
            ShardMetadata([i * height, j * width], [height, width], (i + j) % 2)
            for i, j in itertools.product(range(down), range(across))
        ]
    )


def sharded(x, spec):
    layout = Layout.of(spec, x.shape, shardplug.group_of())
    return shardplug.from_layout(shardplug.to_local(x, layout).clone(), layout)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("saved", ["rows", "whole"])
def test_work_is_in_step_with_the_shards(saved, tmp_path, monkeypatch):
    x, sizes, read = torch.randn(SIDE, SIDE), [], _reader.Reader._next
    monkeypatch.setattr(_reader.Reader, "_next", lambda *a: (sizes.append(a[2]), read(*a))[1])
    shardplug.save({"x": x}, tmp_path)
    shardplug.load({}, tmp_path)  # the imports are not to be counted

    def measure(count):
        source = x if saved == "whole" else sharded(x, spec(saved, count))
        work = {"save": calls(shardplug.save, {"x": source, "twin": source.clone()}, tmp_path)}
        for kind in ("rows", "columns", "grid"):
            target = sharded(torch.zeros_like(x), spec(kind, count))
            sizes.clear()
            work[kind] = calls(shardplug.load, {"x": target}, tmp_path)
            assert same(target, x)
            assert sum(sizes) < 2.5 * x.nbytes  # once to check and once to copy, and headers
        work["tied"] = calls(shardplug.load, {"x": target, "twin": target}, tmp_path)
        out = str(tmp_path / f"{dist.get_rank()}.safetensors")
        return work | {"export": calls(_export.export, str(tmp_path), out, "x")}

    few, many = measure(FEW), measure(MANY)
    for name in few:
        assert many[name] < LIMIT * few[name], name


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["rows", "grid"])
def test_finding_shards_is_in_step_with_their_number(kind):
    x = torch.randn(SIDE, SIDE)

    def measure(count):
        source = sharded(x, spec(kind, count))
        shards = source.local_shards()
        assert same(shardplug.init_from_local_shards(shards), x)
        own = shardplug.layout_of(source)
        moved = [
            ShardMetadata(s.shard_offsets, s.shard_sizes, 1 - s.placement.rank())
            for s in own.shards
        ]
        other = Layout.of(EnumerableShardingSpec(moved), x.shape, own.group)
        plans = [calls(plan, own, other) for plan in (transfer.pieces, transfer.moved)]
        assert transfer.moved(own, other) == x.numel()
        return [calls(source.local_shards), calls(shardplug.init_from_local_shards, shards), *plans]

    for few, many in zip(measure(FEW), measure(MANY), strict=True):
        assert many < 2 * LIMIT * few


def test_work_is_in_step_with_the_tensors(tmp_path):
    def measure(count):
        weights = [torch.zeros(1, requires_grad=True) for _ in range(count)]
        optimizer = torch.optim.SGD(weights, momentum=0.9)
        optimizer.state.update({x: {"momentum_buffer": torch.ones(1)} for x in weights})
        state = {"model": dict(enumerate(weights)), "optimizer": optimizer.state_dict()}
        work = [calls(call, state, tmp_path) for call in (shardplug.save, shardplug.load)]
        return [*work, calls(_export.export, str(tmp_path), str(tmp_path / "out"), None)]

    measure(1)
    for few, many in zip(measure(10), measure(100), strict=True):
        assert many < 10.5 * few


def test_an_optimizers_parameters_are_guessed_without_a_scan():
    stored = _manifest.Stored("x", torch.float32, torch.Size([0]), False, [])

    def guess(count):
        tensors = [torch.zeros(0) for _ in range(count)]
        lookalikes = Lookalikes([(stored, x) for x in tensors])
        assert all(lookalikes.take([stored]) is x for x in tensors * 2)

    assert calls(guess, MANY) < LIMIT * calls(guess, FEW)


def irregular(generator, shape):
    """A tiling with no straight cut through it, in which each tile is cut again at random."""
    (height, width), tiles = shape, []
    a, b = sorted(generator.sample(range(1, height), 2))
    c, d = sorted(generator.sample(range(1, width), 2))
    pinwheel = [(0, a, 0, d), (0, b, d, width), (b, height, c, width), (a, height, 0, c)]
    for top, bottom, left, right in [*pinwheel, (a, b, c, d)]:
        rows, columns = (
            sorted({low, high, *generator.choices(range(low, high), k=generator.randrange(6))})
            for low, high in ((top, bottom), (left, right))
        )
        for (i, m), (j, n) in itertools.product(*map(itertools.pairwise, (rows, columns))):
            tiles.append(ShardMetadata([i, j], [m - i, n - j], generator.randrange(2)))
    return EnumerableShardingSpec(tiles)


@pytest.mark.ranks(2)
def test_irregular_tilings_load_and_move_into_each_other(tmp_path, monkeypatch):
    monkeypatch.setattr(_manifest, "BLOCK_SIZE", 48)
    generator, x = random.Random(0), torch.randn(23, 19)
    for step in (40, 400, 4000) * 2:
        monkeypatch.setattr(_reader, "STEP", step)
        source, wanted = cut(x, irregular(generator, x.shape)), irregular(generator, x.shape)
        shardplug.save({"x": source}, tmp_path)
        for target in (wanted, chunks(1, [0, 1] * 9)):
            assert same(shardplug.load({"x": shardplug.zeros(target, x.shape)}, tmp_path)["x"], x)
        moved = shardplug.reshard(source, wanted)
        assert same(moved, x)
        for shard in moved.local_shards():
            (i, j), (m, n) = shard.metadata.shard_offsets, shard.metadata.shard_sizes
            assert torch.equal(shard.tensor, x[i : i + m, j : j + n])


def test_plans_of_moves_keep_no_group_alive():
    group = type("Group", (), {"rank": 0, "size": 2, "ranks": (0, 1)})()
    rows, grid = (Layout.of(spec(kind, 4), (SIDE, SIDE), group) for kind in ("rows", "grid"))
    assert transfer.pieces(rows, grid) is transfer.pieces(rows, grid)
    assert transfer.moved(rows, grid) == SIDE * SIDE // 2
    alive = weakref.ref(group)
    del group, rows, grid
    while gc.collect():  # each pass frees the keys that held the next objects
        pass
    assert alive() is None
