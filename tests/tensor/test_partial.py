import itertools

import pytest
import torch
import torch.nn.functional as F
from tests.sharding.helpers import split

import shardplug
from shardplug import ChunkShardingSpec, PartialTensor, full_tensor, rules
from shardplug.testing import assert_collectives, assert_equals_dense

ROWS = ChunkShardingSpec(0, [0, 1])


def threes():
    return shardplug.ones(ROWS, 3, 2, 2).sum(0)


@pytest.mark.ranks(2)
def test_a_sum_stays_pending_through_views_sums_and_factors():
    with assert_collectives(0):
        p = (2 * threes().t() - threes() / 2).reshape(4)[1:]
        p += threes().flatten()[:3]
        assert "pending" in repr(p)
        assert (p.shape, p.dtype, p.is_cuda, len(p)) == ((3,), torch.float32, False, 3)
    assert isinstance(p, PartialTensor)
    with assert_collectives(all_reduce=1):
        assert (p + 1).tolist() == [8.5] * 3
        assert (p * p).tolist() == [56.25] * 3


@pytest.mark.ranks(2)
def test_views_share_one_sum_and_its_writes():
    p = threes()
    row, doubled = p[0], p * 2
    with assert_collectives(1):
        row.add_(1)
        assert p.tolist() == [[4, 4], [3, 3]]
    assert doubled.tolist() == [[6, 6], [6, 6]]


@pytest.mark.ranks(2)
def test_a_first_use_without_grad_loses_no_gradient():
    def peek(x):
        total = x.sum(0)
        with torch.no_grad():
            total.max()
        return total.exp()

    assert_equals_dense(peek, torch.randn(3, 4))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "use",
    [
        lambda p, x: p * float("inf"),
        lambda p, x: p.mul_(2).relu_(),
        lambda p, x: p.as_subclass(torch.Tensor) if type(p) is PartialTensor else p,
        lambda p, x: (p + x.mean(0), p + x, p.add_(x[0])),
        lambda p, x: (p.long() * 0.5, p.clone().view(torch.int32).sign()),
        lambda p, x: torch.add(p.detach(), 1, out=torch.empty(0)),
        lambda p, x: torch.autograd.grad(p.pow(3).sum(), x, create_graph=True),
    ],
)
def test_other_uses_equal_dense(use):
    assert_equals_dense(lambda x: use(x.sum(0), x), torch.rand(3, 4) + 0.1)


@pytest.mark.ranks(2)
def test_a_sum_made_in_inference_mode_is_taken_outside_it():
    with torch.inference_mode():
        p = threes()
    assert p.tolist() == [[3, 3], [3, 3]]


@pytest.mark.ranks(2)
def test_from_local_copies_its_term_and_reshard_scatters_the_sum():
    term = torch.full((3,), 1.0 + torch.distributed.get_rank(), requires_grad=True)
    p = PartialTensor.from_local(term)
    with assert_collectives(reduce_scatter=1):
        x = shardplug.reshard(p, ROWS)
    assert x.tolist() == full_tensor(p).tolist() == [3, 3, 3]
    assert term[0] < 3
    (x * x).sum().backward()
    assert term.grad.tolist() == [6, 6, 6]


@pytest.mark.ranks(2)
def test_an_element_is_whole_where_torch_reads_it_as_a_number():
    assert torch.full((2,), threes()[0, 0]).tolist() == [3, 3]
    assert torch.zeros(1).add(1, alpha=threes().flatten().unbind()[1]) == 3
    assert torch.arange(threes()[:1, :1].squeeze()).tolist() == [0, 1, 2]
    assert f"{threes()[1][1]}" == "3.0"


@pytest.mark.ranks(2)
def test_a_memory_format_is_kept():
    p = shardplug.ones(ROWS, 3, 2, 2, 2, 2).sum(0).contiguous(memory_format=torch.channels_last)
    assert (p.stride(), p.mean()) == ((8, 1, 4, 2), 3)


@pytest.mark.ranks(2)
def test_shards_that_torch_does_not_announce_are_whole_beside_a_sum():
    torch.manual_seed(0)
    attention, plain = torch.nn.MultiheadAttention(4, 2), torch.randn(2, 4)

    def calls(x, mask):
        def distance(one, other):
            return ((one - other) * x).sum()

        loss = F.triplet_margin_with_distance_loss
        return (
            loss(x.sum(0), plain, -plain, distance_function=distance, margin=100),
            attention(x.sum(0), plain, plain, attn_mask=mask)[0],
            x.sum(0)[: (mask.detach() > 99).long()[1, 1] + 1],
        )

    assert_equals_dense(calls, torch.randn(3, 2, 4), torch.randn(2, 2), specs=[[ROWS, ROWS]])


def product(dtype, left, *rows):
    """A pending sum with one term for each row, and the dense product."""
    x, w = torch.tensor([left], dtype=dtype), torch.tensor(rows, dtype=dtype)
    return x @ split(w), x @ w


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize(
    ("dtype", "rows", "use"),
    [
        (torch.float16, (10000, -10000), lambda p, q: p * 4),
        (torch.float16, (10000, -10000), lambda p, q: p.div_(0.25)),
        (torch.float16, (10000, -10000), lambda p, q: p.add(p, alpha=3)),
        (torch.float16, (20000, -20000), lambda p, q: p + p),
        (torch.float16, (2**-25 * 2, 2**-25 * 2), lambda p, q: p / 4),
        (torch.float16, (1024, -1024), lambda p, q: p + q),
        (torch.bfloat16, (128, -128), lambda p, q: q - p),
        (torch.bfloat16, (128, -127), lambda p, q: p * 1.01),
        (torch.float32, (2, -2), lambda p, q: p * 3e38),
        (torch.float32, (2, -2), lambda p, q: q.add(p, alpha=3e38)),
    ],
)
def test_terms_that_cancel_keep_what_their_sum_keeps(dtype, rows, use):
    p, dense_p = product(dtype, [2, 2], rows[:1], rows[1:])
    q, dense_q = product(dtype, [1, 1], [1], [0])
    assert use(p, q).tolist() == use(dense_p, dense_q).tolist()


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize(
    "use",
    [
        lambda x, w: x @ w,
        lambda x, w: (-(x @ w), (x @ w).T.clone(), (x @ w)[0]),
        lambda x, w: x[0] @ w[:, 0],
        lambda x, w: F.linear(x, w.T, x[0, :2]),
        lambda x, w: F.conv1d(x[..., None], w.T[..., None]),
        lambda x, w: shardplug.reshard(x @ w, ROWS),
        lambda x, w: F.embedding_bag(torch.tensor([[0, 0, 1, 1]]), w, mode="sum"),
        lambda x, w: F.embedding_bag(torch.tensor([[0, 0, 0, 0]]), w, mode="mean"),
        lambda x, w: torch.autocast("cpu", torch.float16)(torch.mm)(x.float(), w.float()),
    ],
)
def test_a_float16_term_may_overflow_where_the_sum_does_not(use):
    def thrice(x, w):
        return [rules.map_tensors(full_tensor, use(x, w)) for _ in range(3)]

    x, w = torch.full((1, 3), 2.0), torch.tensor([[40000.0, 1], [-40000, 2], [8, 3]])
    ranks = shardplug.group_of().ranks
    specs = [(None, ChunkShardingSpec(0, ranks)), (None, ChunkShardingSpec(0, ranks[:2]))]
    assert_equals_dense(thrice, x.half(), w.half(), specs=specs, gradients=False)


@pytest.mark.ranks(3)
def test_a_float16_sum_may_overflow_on_its_way():
    for terms in itertools.permutations([40000.0, 40000, -40000]):
        term = torch.full((2,), terms[torch.distributed.get_rank()], dtype=torch.float16)
        assert PartialTensor.from_local(term).tolist() == [40000] * 2


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_sum_in_half_precision_stays_pending_through_views(dtype):
    p, dense = product(dtype, [2, 2], [1, 2], [3, 4])
    with assert_collectives(0):
        flat = p.t().flatten()
    with assert_collectives(all_reduce=1):
        assert (flat * 2).tolist() == (p * 2).tolist()[0] == (dense * 2).tolist()[0]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("use", "collectives"),
    [
        (lambda p, q: p + q, 1),
        (lambda p, q: (q - p).view(-1) + p.view(-1), 1),
        (lambda p, q: (p.view(-1).add_(q.view(-1)), p)[1], 1),
        (lambda p, q: torch.add(p, q, alpha=2).sum(dim=0), 1),
        (lambda p, q: (p + q).expand(2, 2).contiguous(), 1),
        (lambda p, q: (p + q)[:, :1] + q[:, :1], 2),
    ],
)
def test_sums_in_half_precision_share_one_all_reduce(dtype, use, collectives):
    p, dense_p = product(dtype, [2, 2], [2048, 1], [-2048, 2])
    q, dense_q = product(dtype, [1, 1], [1, 2], [0, 3])
    with assert_collectives(all_reduce=collectives):
        found = full_tensor(use(p, q))
    torch.testing.assert_close(found, use(dense_p, dense_q), rtol=0, atol=0)


@pytest.mark.ranks(2)
def test_an_empty_pending_sum_as_out_is_resized():
    x = shardplug.ones(shardplug.ChunkShardingSpec(0, [0, 1]), 4, 3)
    out = x.sum(0)[:0]
    assert torch.add(x, 1, out=out) is out
    assert torch.equal(shardplug.full_tensor(out), torch.full((4, 3), 2.0))
