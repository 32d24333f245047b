"""Dtypes, strides and invalid calls on which `shardplug check` found the bundled ops wrong."""

import functools

import pytest
import torch
import torch.nn.functional as F

import shardplug
from shardplug.testing import assert_equals_dense, assert_raises_like_dense

pytestmark = [
    pytest.mark.ranks(2),
    pytest.mark.filterwarnings(
        "ignore::shardplug.errors.FallbackWarning", "ignore:Casting complex"
    ),
]

attend = functools.partial(F.scaled_dot_product_attention, dropout_p=0.5)
CHAIN = [((4, 2), 300.0), ((2, 4), 300.0), ((4,), 0.001)]
ENDS = torch.tensor([1, 5], dtype=torch.int32)
REJECTED = {
    "bernoulli of bools": (torch.bernoulli, torch.tensor([True, False, True])),
    "bernoulli of integers": (torch.bernoulli, torch.tensor([1, 0, 1])),
    "a diagonal of unequal dims": (lambda x: torch.einsum("iji->j", x), torch.ones(2, 3, 1)),
    "a bias of another dtype": (
        lambda x, weight, bias: F.conv1d(x, weight, bias, padding=3, dilation=2, groups=2),
        *(torch.ones(2, 4), torch.ones(2, 1, 4), torch.ones(2).double()),
    ),
    "glu of integers": (F.glu, torch.arange(4)),
    "attention with dropout, of integers": (attend, *[torch.ones(2, 3, 4).long()] * 3),
    "attention with dropout, of two dtypes": (
        attend,
        *torch.ones(2, 3, 4),
        torch.ones(3, 4).double(),
    ),
    "a scan in place to another dtype": (
        lambda x: x.cumsum_(0, dtype=torch.float32),
        torch.arange(4),
    ),
    "two targets for one sample": (F.multi_margin_loss, torch.ones(5), torch.tensor([0, 1])),
    "two sets of labels for one sample": (
        F.multilabel_margin_loss,
        torch.ones(1, 3),
        torch.zeros(2, 3).long(),
    ),
    "a product of two dtypes": (torch.cartesian_prod, torch.ones(3), torch.ones(2).double()),
    "grouped_mm of doubles": (
        lambda a, b: torch._grouped_mm(a, b, ENDS),
        torch.ones(5, 8).double(),
        torch.ones(2, 8, 6).double(),
    ),
}
ACCEPTED = {
    # From left to right, the first product would overflow.
    "a chain in its cheapest order": (
        lambda *factors: torch.linalg.multi_dot(factors).detach(),
        *(torch.full(shape, value).half() for shape, value in CHAIN),
    ),
    "a scan of real parts": (
        lambda x: x.cumprod(0, dtype=torch.float32),
        torch.tensor([1 + 2j, 3 - 1j, 2j + 2]),
    ),
    "a cast that keeps its strides": (
        lambda x: x.mT.float(memory_format=torch.contiguous_format),
        torch.randn(3, 4),
    ),
    "a cast to channels last": (
        lambda x: x.to(memory_format=torch.channels_last),
        torch.randn(2, 3, 1, 1),
    ),
    "dropout of all bools": (lambda x: F.dropout(x, 1.0), torch.tensor([True, False, True])),
}


@pytest.mark.parametrize("name", REJECTED)
def test_what_dense_rejects_raises(name):
    assert_raises_like_dense(*REJECTED[name], limit=10)


@pytest.mark.parametrize("name", ACCEPTED)
def test_what_dense_accepts_is_equal(name):
    assert_equals_dense(*ACCEPTED[name], limit=10, aliases=True)


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="this torch lacks the op")
def test_a_chunked_loss_takes_class_weights_of_another_dtype():
    def loss(x, weight):
        options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=2)
        target, classes = torch.tensor([0, 2, 1]), torch.tensor([1, 2, 3]).double()
        return F.linear_cross_entropy(x, weight, target, weight=classes, options=options)

    assert_equals_dense(loss, torch.randn(3, 4), torch.randn(3, 4), limit=6)


@pytest.mark.parametrize(
    ("op", "dtype"), [(torch.matmul, torch.bool), (torch.linalg.solve_ex, torch.bfloat16)]
)
@pytest.mark.parametrize("size", [2, 40])
def test_a_rank_with_an_empty_shard_also_finds_that_there_is_no_kernel(op, dtype, size):
    x = shardplug.ones(shardplug.ChunkShardingSpec(0, [0]), 3, size, size, dtype=dtype)
    for _ in range(2):
        with pytest.raises(NotImplementedError):
            op(x, x)
    assert x.float().sum() == 3 * size**2  # the group still works


def test_index_select_sums_a_half_gradient_as_dense_does():
    index = torch.tensor([0, 1, 2, 0, 0]).repeat(400)
    specs = [(shardplug.ChunkShardingSpec(dim, [0, 1]), None) for dim in (0, 1)]
    assert_equals_dense(
        lambda x, at: x.index_select(1, at), torch.ones(3, 3).half(), index, specs=specs
    )
