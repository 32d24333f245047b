"""Making tensors on a mesh, moving them between layouts, and pending sums."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from tests.mesh.meshes import assert_like_dense, axes, cut, layout, randn

import shardplug
from shardplug import ChunkShardingSpec, Layout, PartialTensor, collectives, full_tensor
from shardplug.errors import MeshError, MismatchError

pytestmark = pytest.mark.ranks(4)
DIMS = list(itertools.product([None, 0, 1], repeat=2))


@pytest.mark.parametrize("kind", ["empty", "strided"])
def test_any_layout_moves_to_any_other(kind):
    x = randn(5, 7)
    for source, dims in itertools.product(DIMS, DIMS[1:]):
        target = layout(x.shape, dims, "uneven" if source[0] else kind)

        def move(x, target=target):
            return shardplug.reshard(x, target) ** 3

        torch.testing.assert_close(full_tensor(move(cut(x, source, kind))), x**3)
        assert_like_dense(move, [x], [cut(x, source, kind)], order=1 + (dims == (1, 0)))
        (grad,) = torch.autograd.grad(full_tensor(move(y := cut(x, source, kind))).sum(), y)
        torch.testing.assert_close(full_tensor(grad), 3 * x**2)


def test_a_grid_moves_to_and_from_a_mesh():
    x, (_, inner) = randn(4, 4), axes()
    corners = [([r, c], [2, 2], inner.ranks[(r + c) // 2 % 2]) for r in (0, 2) for c in (0, 2)]
    spec = shardplug.EnumerableShardingSpec([shardplug.ShardMetadata(*each) for each in corners])
    grid = Layout.of(spec, x.shape, inner)
    for dims in DIMS[1:]:
        there = shardplug.reshard(cut(x, dims), grid)
        torch.testing.assert_close(full_tensor(there), x)
        torch.testing.assert_close(full_tensor(shardplug.reshard(there, layout(x.shape, dims))), x)


def test_shard_tensor_adds_a_cut_and_takes_the_source_ranks_values():
    (outer, inner), x = axes(), torch.arange(24.0).view(8, 3)
    rows = ChunkShardingSpec(0, inner.ranks)
    once = shardplug.shard_tensor(x + 100 * dist.get_rank(), rows, 0, inner)
    twice = shardplug.shard_tensor(once, ChunkShardingSpec(0, outer.ranks), 0, outer)
    start = 4 * inner.rank + 2 * outer.rank
    assert torch.equal(twice.local_tensor(), x[start : start + 2])
    again = shardplug.shard_tensor(twice, ChunkShardingSpec(1, inner.ranks), 0, inner)
    assert sorted(dim for dim, _ in shardplug.layout_of(again).cuts) == [0, 1]
    assert torch.equal(full_tensor(again), x)
    assert (
        shardplug.layout_of(shardplug.unshard(twice, outer)).bare is shardplug.layout_of(once).bare
    )


def test_what_describes_one_axis_raises():
    x = cut(randn(4, 4), (0, 1))
    spec = ChunkShardingSpec(0, axes()[0].ranks)
    for call in (x.metadata, x.sharding_spec, x.local_shards, lambda: shardplug.reshard(x, spec)):
        with pytest.raises(MeshError):
            call()


def test_groups_that_make_no_mesh_are_refused():
    world = shardplug.shard_tensor(torch.ones(4), ChunkShardingSpec(0, range(4)))
    with pytest.raises(ValueError, match="axes of a mesh"):
        world + cut(torch.ones(4), (0, None))
    crossed = collectives.subgroup(shardplug.group_of(), [[0, 3], [1, 2]])
    diagonal = shardplug.shard_tensor(
        torch.ones(4), ChunkShardingSpec(0, crossed.ranks), 0, crossed
    )
    with pytest.raises(ValueError, match="do not make a grid"):
        diagonal + cut(torch.ones(4), (None, 0))


def test_an_error_on_one_rank_reaches_the_whole_mesh():
    with pytest.raises(KeyError, match="lost"), collectives.agreeing(axes(), "a step"):
        if dist.get_rank() == 2:
            raise KeyError("lost")
    with pytest.raises(MismatchError), collectives.agreeing(axes(), "a step") as facts:
        facts["size"] = dist.get_rank() == 3


def pending():
    """A product that is cut by rows over the outer axis and pending over the inner, and dense."""
    x, w = randn(5, 6), randn(4, 6)
    return F.linear(cut(x, (0, 1)), cut(w, (None, 1))), F.linear(x, w)


def test_a_sum_stays_pending_until_its_values_are_used():
    (y, dense), (_, inner) = pending(), axes()
    with shardplug.count_collectives() as count:
        assert (y.shape, y.stride(), y.requires_grad) == (dense.shape, dense.stride(), True)
        assert "pending" in repr(y)
    assert not count.calls and shardplug.pending_groups(y) == (inner,)
    torch.testing.assert_close(full_tensor(y.exp()), dense.exp())
    assert type(y) is shardplug.ShardedTensor and not shardplug.pending_groups(y)


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.local_tensor() * 2


@pytest.mark.parametrize(
    "read",
    [
        lambda y: y.local_tensor(),
        lambda y: y.detach().local_tensor(),
        lambda y: y.data.local_tensor(),
        lambda y: y.view(5, 4).local_tensor(),
        lambda y: shardplug.to_local(y, shardplug.layout_of(y)),
        lambda y: Twice.apply(y) / 2,
    ],
)
def test_no_way_in_sees_a_term(read):
    y, dense = pending()
    torch.testing.assert_close(read(y), shardplug.to_local(dense, shardplug.layout_of(y)))


def test_a_sum_followed_by_a_cut_is_one_reduce_scatter():
    dense = randn(5, 6), randn(4, 6), randn(5, 4)
    for rows in (0, None):
        x, w, residual = map(cut, dense, [(rows, 1), (None, 1), (rows, 0)])
        y = F.linear(x, w)
        with shardplug.count_collectives() as count:
            residual + y
        assert count.kinds == {"reduce_scatter": 1}
        assert_like_dense(lambda x, w, r: r + F.linear(x, w), dense, [x, w, residual], order=2)


def test_terms_are_summed_over_the_axes_that_are_named():
    outer, inner = axes()
    term = torch.full((2, 3), float(dist.get_rank()))
    assert full_tensor(PartialTensor.from_local(term, (inner, outer))).eq(6).all()
    rows = Layout([4, 3], 0, shardplug.Split.even(4, outer))
    total = full_tensor(PartialTensor.from_local(term, inner, rows))
    assert total[:, 0].tolist() == [1, 1, 5, 5]


def test_parts_that_differ_along_an_axis_which_does_not_cut_them_are_noticed():
    outer, inner = axes()
    for axis in axes():
        axis.spot_checks.reset()
    x = shardplug.from_local(torch.full((2, 4), float(dist.get_rank())), 0, outer)
    with pytest.raises(MismatchError) as caught:
        F.linear(x, cut(torch.ones(4, 4), (None, 0)))
    assert caught.value.ranks == inner.ranks
