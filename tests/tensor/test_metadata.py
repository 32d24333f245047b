import dataclasses
import itertools
import random
import re

import pytest
import torch

from shardplug import (
    ChunkShardingSpec,
    EnumerableShardingSpec,
    Group,
    Layout,
    Ranks,
    Shard,
    ShardedTensorMetadata,
    ShardingSpec,
    ShardMetadata,
    Split,
    TensorProperties,
)

TWO = Ranks([0, 1])


def boxes(*shards):
    return EnumerableShardingSpec([ShardMetadata(*shard) for shard in shards])


@pytest.mark.parametrize("placement", ["rank:1/cpu", "rank:1/cuda:1", "rank:1", 1])
def test_placements(placement):
    shard = ShardMetadata([0], [2], placement)
    assert shard.placement.rank() == 1
    assert shard.placement.device() == (
        torch.device(placement[7:]) if "/" in str(placement) else None
    )


@pytest.mark.parametrize(
    "placement", ["cpu", "rank:-1", -1, True, "rank:0/gpu", "worker/cpu", None]
)
def test_bad_placements(placement):
    with pytest.raises(ValueError, match="bad placement"):
        ChunkShardingSpec(0, [placement])


def test_metadata_is_frozen_and_still_equals_lists():
    shard = ShardMetadata([0, 1], [2, 3], 0)
    assert (shard.shard_offsets, shard.shard_sizes) == ([0, 1], (2, 3))
    assert len({shard, ShardMetadata((0, 1), torch.Size([2, 3]), "rank:0")}) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        shard.shard_sizes = [1, 1]
    with pytest.raises(ValueError, match="does not match"):
        Shard(torch.ones(3, 2), shard)


def test_chunks_may_be_empty():
    shards = ChunkShardingSpec(-2, range(4)).build_metadata((5, 2), TensorProperties())
    assert [shard.shard_sizes[0] for shard in shards.shards_metadata] == [2, 2, 1, 0]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: boxes(([0], [3], 0), ([2], [2], 1)),
            r"shard 0, .* and shard 1, .* overlap at \[2",
        ),
        (lambda: boxes(([0], [1], 0), ([2], [2], 1)), r"gap at \[1\] .* next to shard 0"),
        (lambda: boxes(([0], [2], 0), ([2], [3], 1)), r"shard 1, .* reaches outside"),
        (lambda: boxes(([0], [2], 0), ([2, 0], [2, 1], 1)), r"shard 1, .* must have 1 dims"),
        (lambda: boxes(([0], [2], 0), ([2], [2], 5)), r"shard 1, .* rank 5, which is not in"),
        (lambda: boxes(([0], [-4], 0)), "negative"),
        (lambda: ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cuda"]), "shard 1, .* another type"),
        (lambda: ChunkShardingSpec(1, [0, 1]), r"dim: 1, for a tensor of shape \[4\]"),
        (lambda: ChunkShardingSpec("rows", [0]), "must be an integer"),
        (lambda: ChunkShardingSpec(0, []), "at least one"),
    ],
)
def test_bad_shardings_name_the_fault(make, message):
    with pytest.raises(ValueError, match=message):
        Layout.of(make(), (4,), TWO)


def test_a_users_spec_is_checked_too():
    class Twice(ShardingSpec):
        def build_metadata(self, tensor_sizes, tensor_properties):
            shards = [ShardMetadata([0], tensor_sizes, rank) for rank in (0, 1)]
            return ShardedTensorMetadata(shards, tensor_sizes, tensor_properties)

    with pytest.raises(ValueError, match="overlap"):
        Layout.of(Twice(), (4,), TWO)


def test_tilings_are_accepted_exactly_when_each_element_has_one_shard():
    draw, accepted = random.Random(0), 0
    spans = list(itertools.combinations(range(3), 2))
    for _ in range(2000):
        cover, shards = torch.zeros(2, 2), []
        for _ in range(draw.randint(1, 4)):
            (top, bottom), (left, right) = draw.choice(spans), draw.choice(spans)
            cover[top:bottom, left:right] += 1
            shards.append(([top, left], [bottom - top, right - left], 0))
        if cover.eq(1).all():
            accepted += Layout.of(boxes(*shards), (2, 2), TWO).local_shape.numel() == 4
        else:
            with pytest.raises(ValueError, match=r"overlap|gap"):
                Layout.of(boxes(*shards), (2, 2), TWO)
    assert accepted > 50


@pytest.mark.parametrize("ndim", [0, 1, 2, 3])
def test_a_spec_is_refused_exactly_when_two_shards_overlap(ndim):
    """Gaps may come before or after the overlap, and there are enough shards to need a tree."""
    draw, side, refused = random.Random(ndim), (1, 60, 14, 6)[ndim], 0
    for _ in range(300):
        shards, cells = [], []
        for _ in range(draw.randint(1, 14 if ndim else 2)):
            offsets = [draw.randrange(side) for _ in range(ndim)]
            sizes = draw.choices([0, 1, 2, 5], [1, 6, 4, 1], k=ndim)
            shards.append((offsets, sizes, 0))
            edges = (range(at, at + size) for at, size in zip(offsets, sizes, strict=True))
            cells.append(set(itertools.product(*edges)))
        if not any(one & other for one, other in itertools.combinations(cells, 2)):
            assert len(boxes(*shards).shards) == len(shards)
            continue
        with pytest.raises(ValueError, match="overlap") as error:
            boxes(*shards)
        one, other = map(int, re.findall(r"shard (\d+),", str(error.value)))
        assert one < other
        assert str(error.value).endswith(f"overlap at {list(min(cells[one] & cells[other]))}")
        refused += 1
    assert 50 < refused < 250


def test_equal_layouts_are_one_object():
    chunks = Layout.of(ChunkShardingSpec(0, [0, 0, 1]), (6, 2), TWO)
    assert chunks is Layout.of(ChunkShardingSpec(0, [0, 0, 1]), (6, 2), TWO)
    assert chunks.bare is Layout((6, 2), 0, Split([(4, 0), (0, 0), (2, 1)], TWO))
    assert chunks.bare.sharding_spec == boxes(([0, 0], [4, 2], 0), ([4, 0], [2, 2], 1))
    with pytest.raises(AttributeError):
        chunks.dim = 1


def test_a_layout_needs_no_running_ranks():
    layout = Layout.of(ChunkShardingSpec(0, [4, 6, 2]), (7, 2), Ranks([2, 4, 6], rank=0))
    assert (layout.local_shape, layout.split.sizes) == ((1, 2), (1, 3, 3))
    assert repr(layout.group) == "Ranks([2, 4, 6], rank=0)"
    assert issubclass(Group, Ranks)


@pytest.mark.parametrize(("ranks", "rank"), [([], 0), ([0, 0], 0), ([-1], 0), ([3, 4], 3)])
def test_impossible_ranks_are_refused(ranks, rank):
    with pytest.raises(ValueError, match="ranks"):
        Ranks(ranks, rank)


def test_a_split_gives_the_positions_of_any_rank():
    split = Split([(1, 1), (2, 0), (2, 1)], Ranks(range(3), rank=1))
    assert [split.positions("cpu", rank).tolist() for rank in range(3)] == [[1, 2], [0, 3, 4], []]
    assert split.positions(torch.device("cpu")).tolist() == [0, 3, 4]
    with pytest.raises(ValueError, match="rank is 3, but the group has 3 ranks"):
        split.positions("cpu", 3)
