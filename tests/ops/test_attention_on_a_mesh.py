"""Attention and `_grouped_mm`, with their dims cut by two axes."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import shardplug
from shardplug import Layout, Split, collectives, full_tensor, layout_of

pytestmark = pytest.mark.filterwarnings("error::shardplug.errors.FallbackWarning")
BATCH, HEADS, TOKENS = range(3)


def cut(x, dims, first=1):
    """A leaf that each axis cuts on one dim. The axis's rank 0 gets `first` thirds, rounded."""
    axes = collectives.grid(shardplug.group_of(), 2, 2)
    cuts = []
    for dim, axis in zip(dims, axes, strict=True):
        if dim is not None:
            size = round(x.shape[dim] * first / 3)
            cuts.append((dim, Split([(size, 0), (x.shape[dim] - size, 1)], axis)))
    layout = Layout.from_cuts(x.shape, cuts)
    return (shardplug.reshard(x, layout) if layout else x).detach().requires_grad_(x.requires_grad)


def assert_alike(function, dense, sharded):
    results = []
    for inputs in (dense, sharded):
        torch.manual_seed(1)
        out = function(*inputs)
        trained = [x for x in inputs if x.requires_grad]
        grads = torch.autograd.grad(out, trained, torch.randn(out.shape))
        results.append([full_tensor(x) for x in (out, *grads)])
    torch.testing.assert_close(*results[::-1], rtol=1e-4, atol=1e-5)


MASKS = {
    "none": (None, {}),
    "causal": (None, {"is_causal": True}),
    "padding": (lambda: torch.rand(3, 1, 1, 5) < 0.7, {}),
    "rows": (lambda: torch.rand(3, 1, 5, 5) < 0.5, {}),
    "bias": (lambda: torch.randn(6, 5, 5, requires_grad=True), {}),
    "dropout": (None, {"is_causal": True, "dropout_p": 0.3}),
}


@pytest.mark.ranks(4)
@pytest.mark.parametrize("name", MASKS)
def test_attention(name):
    mask, options = MASKS[name]

    def attend(*inputs):
        return F.scaled_dot_product_attention(*inputs, enable_gqa=True, **options)

    pairs = itertools.combinations_with_replacement((BATCH, HEADS, TOKENS), 2)
    for dims, (key_heads, first) in itertools.product(pairs, [(6, 0), (3, 1), (1, 2)]):
        dense = [torch.randn(3, n, 5, 4, requires_grad=True) for n in (6, key_heads, key_heads)]
        sharded = [cut(x, dims, first) for x in dense]
        if mask:
            dense.append(mask())
            sharded.append(cut(dense[-1], (0, None) if first else (None, None)))
        assert_alike(attend, dense, sharded)


@pytest.mark.ranks(4)
def test_attention_by_batch_and_grouped_heads_moves_nothing():
    inputs = [cut(torch.randn(3, n, 5, 4, requires_grad=True), (BATCH, HEADS)) for n in (6, 3, 3)]
    with shardplug.count_collectives() as count:
        out = F.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)
        out.backward(out.detach())
    assert count.calls == 0 and layout_of(out).cuts == layout_of(inputs[0]).cuts


@pytest.mark.ranks(4)
@pytest.mark.parametrize("dims", [(None, TOKENS), (HEADS, TOKENS)])
def test_a_long_cache_stays_where_it_is(dims):
    shapes = (1, 6, 1, 16), (1, 3, 2000, 16), (1, 3, 2000, 16)
    dense = [torch.randn(shape, requires_grad=True) for shape in shapes]
    sharded, mask = [cut(x, dims) for x in dense], torch.rand(1, 2000) < 0.5

    def attend(*inputs):
        return F.scaled_dot_product_attention(*inputs, mask, enable_gqa=True)

    assert_alike(attend, dense, sharded)
    with shardplug.count_collectives() as count:
        full_tensor(attend(*sharded))
    assert count.bytes < dense[1].nbytes / 100


@pytest.mark.ranks(4)
@pytest.mark.parametrize("ends", [[2, 2, 7], [0, 7, 7], [7, 7, 7]])
def test_grouped_mm(ends):
    offsets = torch.tensor(ends, dtype=torch.int32)
    dense = [torch.randn(shape, requires_grad=True) for shape in ((7, 12), (3, 12, 24))]
    for rows, experts in itertools.product(
        [(None, None), (0, 0), (None, 1)], [(0, None), (0, 0), (0, 1), (2, 0), (1, 2)]
    ):
        sharded = cut(dense[0], rows), cut(dense[1], experts, first=ends[0] % 3)
        assert_alike(lambda a, b: F.grouped_mm(a, b, offs=offsets), dense, sharded)


@pytest.mark.ranks(4)
def test_grouped_mm_sends_rows_and_no_experts():
    rows, experts = cut(torch.randn(5, 64), (0, None)), cut(torch.randn(3, 64, 64), (0, None))
    with shardplug.count_collectives() as count:
        F.grouped_mm(rows, experts, offs=torch.tensor([4, 4, 5], dtype=torch.int32))
    assert count.bytes <= rows.numel() * rows.itemsize
    with pytest.raises(RuntimeError, match="offsets that rise"):
        F.grouped_mm(rows, experts, offs=torch.tensor([4, 3, 5], dtype=torch.int32))
