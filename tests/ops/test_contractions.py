import pytest
import torch
import torch.nn.functional as F

import shardplug
from shardplug import ChunkShardingSpec, PartialTensor, layout_of, randn
from shardplug.testing import assert_collectives, assert_equals_dense

attend = F.scaled_dot_product_attention
CALLS = {
    "linear": (F.linear, (2, 3, 5), (4, 5), (4,)),
    "linear of a vector": (F.linear, (5,), (4, 5)),
    "matmul": (torch.matmul, (2, 1, 3, 5), (3, 5, 4)),
    "matmul of vectors": (lambda a, b: (a @ b, b.mT @ a, a @ a), (5,), (2, 5, 3)),
    "matmul with itself": (lambda a: a @ a, (4, 4)),
    "addmm": (lambda c, a, b: torch.addmm(c, a, b, beta=2, alpha=3), (4,), (3, 5), (5, 4)),
    "addmm in place": (lambda c, a, b: (c * 1).addmm_(a, b), (3, 4), (3, 5), (5, 4)),
    "addmv onto a scalar": (torch.addmv, (), (3, 5), (5,)),
    "addbmm": (torch.addbmm, (1, 4), (2, 3, 5), (2, 5, 4)),
    "einsum": (lambda a, b: torch.einsum("...ij,kj->...k", a, b), (2, 3, 5), (4, 5)),
    "einsum with a diagonal": (lambda a, b: torch.einsum("ii,ij", a, b), (4, 4), (1, 3)),
    "tensordot": (lambda a, b: torch.tensordot(a, b, ([0], [1])), (5, 3), (2, 5)),
    "bilinear": (F.bilinear, (3, 4), (3, 2), (5, 4, 2), (5,)),
    "broadcast": (lambda a, b: (a * b.double(), torch.where(a > 0, a, b)), (3, 1, 5), (4, 5)),
    "in place": (lambda a, b: (a * 1).addcmul_(b, b).sub_(b[0, 0]), (3, 5), (1, 5)),
    "attention": (attend, (2, 3, 4, 2), (2, 3, 5, 2), (2, 3, 5, 3), (3, 1, 5)),
    "grouped": (
        lambda q, k, v: attend(q, k, v, is_causal=True, enable_gqa=True),
        *[(2, 6, 4, 2), (2, 3, 4, 2), (2, 3, 4, 2)],
    ),
    "one key head": (
        lambda q, k, v, mask: attend(q, k, v, mask, enable_gqa=True),
        *[(1, 4, 3, 2), (1, 1, 5, 2), (1, 1, 5, 2), (3, 5)],
    ),
    "attention with dropout": (
        lambda q, k, v: attend(q, k, v, dropout_p=0.3, is_causal=True, enable_gqa=True),
        *[(2, 6, 4, 2), (2, 3, 4, 2), (2, 3, 4, 2)],
    ),
}


@pytest.mark.ranks(1, 2, 4)
@pytest.mark.parametrize("name", CALLS)
def test_values_and_gradients(name):
    function, *shapes = CALLS[name]
    assert_equals_dense(function, *map(torch.randn, shapes))


@pytest.mark.ranks(3)
def test_a_row_parallel_bias_is_added_once():
    weight = shardplug.ones(ChunkShardingSpec(1, range(3)), 1, 5)
    assert F.linear(torch.ones(5), weight, torch.ones(1)).item() == 6


@pytest.mark.ranks(2, 3)
def test_a_column_then_a_row_take_one_all_reduce_each_way(world_size):
    rows, columns = (ChunkShardingSpec(dim, range(world_size)) for dim in (0, 1))
    x = torch.randn(400, 4, requires_grad=True)
    gate, up, down = randn(rows, 6, 4), randn(rows, 6, 4), randn(columns, 4, 6)
    with assert_collectives(0):
        out = F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)
    assert isinstance(out, PartialTensor)
    with assert_collectives(all_reduce=1):
        loss = (out + x).sum()
    with assert_collectives(all_reduce=1):
        loss.backward()


@pytest.mark.ranks(2)
def test_the_smaller_operand_moves():
    rows, columns = (ChunkShardingSpec(dim, [0, 1]) for dim in (0, 1))
    small, large = randn(rows, 1, 8), randn(columns, 100, 8)
    for result in (small + large, large + small):
        assert layout_of(result).bare is layout_of(large).bare
    with shardplug.count_collectives() as count:
        small + large
    assert count.bytes <= small.nbytes


@pytest.mark.ranks(2)
def test_shapes_that_do_not_fit_raise_on_every_rank():
    x = randn(ChunkShardingSpec(0, [0, 1]), 2, 3)
    for call in (
        lambda: x + torch.ones(3, 3),
        lambda: x.t() @ torch.ones(1, 4),
        lambda: x[:1].add_(x),
    ):
        with pytest.raises(RuntimeError, match=r"match|fit"):
            call()
    assert x.sum().isfinite()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_ops_made_of_others_keep_their_own_autocast(dtype):
    @torch.autocast("cpu")
    def both(x):
        return x.trace(), torch.linalg.vecdot(x, x)

    assert_equals_dense(both, torch.rand(3, 4, dtype=dtype), limit=4, rtol=0.05, atol=0.05)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: torch.einsum("ij,j->i", x, y),
        lambda x, y: torch.einsum("ij,k->k", x[:1], y),
        lambda x, y: torch.einsum("ij,j->i", x[:, :1], y[:1]),
        lambda x, y: torch.tensordot(x, y, 1),
        torch.inner,
    ],
)
def test_a_shard_of_size_one_does_not_change_the_dtype(function, dtype):
    x, y = torch.randint(-3, 4, (3, 3)).to(dtype), torch.randint(-3, 4, (3,)).to(dtype)
    with torch.autocast("cpu", enabled=dtype.is_floating_point):
        assert_equals_dense(function, x, y, limit=12, rtol=0.05, atol=0.05)


@pytest.mark.ranks(2)
def test_autocast_widens_a_solve():
    with torch.autocast("cpu"):
        x = (torch.eye(3) * 4 + torch.rand(2, 3, 3)).bfloat16()
        assert_equals_dense(torch.linalg.solve, x, torch.rand(2, 3), limit=6)
