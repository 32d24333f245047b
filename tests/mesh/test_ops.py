"""Reductions, layers, losses and optimizers on tensors that two axes cut."""

import math

import pytest
import torch
import torch.nn.functional as F
from tests.mesh.meshes import assert_like_dense, axes, cut, randn
from torch import nn

import shardplug
from shardplug import count_collectives, full_tensor, layout_of

pytestmark = [
    pytest.mark.ranks(4),
    pytest.mark.filterwarnings("error::shardplug.errors.FallbackWarning"),
]

# The dim that each axis cuts, and how the inner one does.
CUTS = [((0, 1), "uneven"), ((1, 0), "empty"), ((0, 0), "strided"), ((1, 1), "uneven")]
REDUCTIONS = {
    "sum": lambda x: x.sum(0) + x.mean(0) + x.sum(),
    "prod": lambda x: x.prod(1, keepdim=True) + x.prod(),
    "spread": lambda x: x.var(0) + x.std(),
    "norm": lambda x: x.norm(1, 0) + x.norm() + x.norm(math.inf) + x.detach().norm(0),
    "softmax": lambda x: x.softmax(0) + x.log_softmax(1) + x.logsumexp(0),
    "extremes": lambda x: x.amax(0) + x.min() + x.max(0).values,
    "topk": lambda x: x.topk(3, 0).values,
    "scans": lambda x: x.cumsum(0) + x.cumprod(1) + x.logcumsumexp(0),
    "layer norm": lambda x: F.layer_norm(x, [5]) + F.rms_norm(x, [7, 5]),
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions_have_dense_values_and_gradients(name):
    x = randn(7, 5)
    for dims, kind in CUTS:
        assert_like_dense(REDUCTIONS[name], [x], [cut(x, dims, kind)], order=2)


def test_indices_and_truths_are_those_of_dense_even_with_ties():
    def results(x):
        found = x.argmax(), x.argmin(0), x.max(1).indices, x.any(0), (x > -2).all(), x.cumsum(0)
        return [*map(full_tensor, found), (x * 35 + order).topk(4, 1).indices.tolist()]

    order = torch.arange(35).view(7, 5)
    x = order * 13 % 7 % 4 - 2
    for dims, kind in CUTS:
        torch.testing.assert_close(results(cut(x, dims, kind)), results(x))


@pytest.mark.parametrize("name", ["sum", "norm", "amax", "argmax", "softmax", "cumsum", "any"])
def test_a_reduction_uses_only_the_axis_that_cuts_its_dim(name):
    x = cut(torch.ones(600, 3), (1, 0))
    with count_collectives() as count:
        out = getattr(x, name)(dim=0) + 1
    assert 0 < count.bytes < 100
    assert layout_of(out).along(axes()[0])


@pytest.mark.parametrize(
    ("ids_dims", "table_dims"),
    [
        ((0, 1), (None, None)),
        ((0, None), (None, 0)),
        ((1, None), (None, 1)),
        ((0, 1), (None, 0)),
        ((0, 0), (0, 0)),
        ((None, 0), (0, 1)),
    ],
)
def test_embeddings_follow_dense(ids_dims, table_dims):
    ids, table = torch.arange(12).view(3, 4) * 5 % 7, randn(7, 5)
    look_ups = [
        lambda ids, table: F.embedding(ids, table, padding_idx=3),
        lambda ids, table: F.embedding(ids, table, scale_grad_by_freq=True),
        lambda ids, table: F.embedding_bag(ids, table, mode="mean", padding_idx=3),
        lambda ids, table: F.embedding_bag(ids, table, mode="max"),
    ]
    for look_up, kind in zip(look_ups, ["strided", "empty"] * 2, strict=True):
        results = []
        for args in (ids, table), (cut(ids, ids_dims, kind), cut(table, table_dims, kind)):
            out = look_up(*args)
            results.append([out, *torch.autograd.grad(out.sin().sum(), args[1])])
        torch.testing.assert_close(list(map(full_tensor, results[1])), results[0])


def test_a_table_that_is_cut_for_storage_is_gathered_and_the_ids_stay():
    outer, inner = axes()
    ids, table = torch.arange(12).view(3, 4) % 7, randn(7, 5)
    own_ids, own_table = cut(ids, (0, None)), cut(table, (0, 0), "strided")
    shardplug.set_role(own_table, outer, "storage")
    with count_collectives() as count:
        out = F.embedding(own_ids, own_table)
    assert count.kinds == {"all_gather": 1}
    assert (layout_of(out).groups, shardplug.pending_groups(out)) == ((outer,), (inner,))
    out.sin().sum().backward()
    F.embedding(ids, table).sin().sum().backward()
    torch.testing.assert_close(full_tensor(own_table.grad), table.grad)


def test_cross_entropy_counts_the_tokens_of_all_ranks():
    scores, weight = randn(7, 5), randn(5).detach().abs()
    target = torch.tensor([-100, -100, 4, 0, -100, 2, 1])
    for dims, kind in CUTS:
        rows = cut(target, [dim if dim == 0 else None for dim in dims], kind)
        results = []
        for x, y in (scores, target), (cut(scores, dims, kind), rows):
            loss = F.cross_entropy(x, y) + F.cross_entropy(x, y, weight, label_smoothing=0.1)
            results.append([loss, full_tensor(*torch.autograd.grad(loss, x))])
        torch.testing.assert_close(*results)


def test_a_bad_value_on_one_rank_raises_on_all():
    ids = torch.zeros(3, 4, dtype=torch.int64)
    ids[2, 3] = 7
    with pytest.raises(IndexError, match="index 7"):
        F.embedding(cut(ids, (0, 1)), randn(7, 5))
    with pytest.raises(IndexError, match="Target 7"):
        F.cross_entropy(cut(randn(3, 5, 4), (0, 2)), cut(ids, (0, 1)))
    matrices = torch.eye(2) * (ids - 7)[..., None, None]
    with pytest.raises(torch.linalg.LinAlgError):
        torch.linalg.cond(cut(matrices / matrices.sum((2, 3), keepdim=True), (0, 1)))
    assert cut(ids, (0, 1)).sum() == 7


@pytest.mark.parametrize("dims", [(0, 1), (0, 0), (2, 0)])
def test_a_convolutional_block_trains_as_dense(dims):
    results = []
    for x in (dense := randn(3, 4, 5, 5)), cut(dense, dims):
        torch.manual_seed(0)
        layers = nn.Conv2d(4, 4, 3, padding=1, groups=2), nn.BatchNorm2d(4), nn.GroupNorm(2, 4)
        model = nn.Sequential(*layers, nn.Conv2d(4, 3, 2), nn.MaxPool2d(2)).double()
        grads = torch.autograd.grad(model(x).sin().sum(), [x, *model.parameters()])
        results.append([full_tensor(x) for x in (*grads, *model.buffers(), model.eval()(x))])
    torch.testing.assert_close(*results)


def parameters(all_dims):
    dense = [randn(5, 3 + at) for at in range(len(all_dims))]
    sharded = [cut(x, dims, "empty") for x, dims in zip(dense, all_dims, strict=True)]
    for x, y, dims in zip(dense, sharded, all_dims, strict=True):
        x.grad = x.detach().cos()
        y.grad = cut(x.grad, dims, "empty")
    return dense, sharded


@pytest.mark.parametrize("way", ["foreach", "fused"])
@pytest.mark.parametrize("widest", [(0, 0), (0, None)])
def test_a_list_of_mixed_cuts_is_clipped_and_stepped_as_dense(way, widest):
    results = []
    for params in parameters([(None, None), (0, None), (None, 1), widest, (None, 0), widest]):
        norms = [nn.utils.clip_grad_norm_(params, 2, order) for order in (2, math.inf, 0.5)]
        optimizer = torch.optim.AdamW(params, lr=0.1, **{way: True})
        optimizer.step()
        optimizer.step()
        results.append([*norms, *map(full_tensor, params)])
    torch.testing.assert_close(*results)


def test_a_list_takes_one_collective_for_each_axis():
    _, params = parameters([(None, None), (0, None), (None, 1), (0, 1), (0, 0)] * 2)
    with count_collectives() as count:
        nn.utils.clip_grad_norm_(params, 1)
        torch.optim.AdamW(params, fused=True).step()
    assert count.calls == 2


def test_all_ranks_hear_of_an_overflow_on_one():
    grad, found = torch.ones(3, 4), torch.zeros(1)
    grad[2, 3] = math.inf
    torch._amp_foreach_non_finite_check_and_unscale_([cut(grad, (0, 1))], found, torch.ones(1))
    assert found == 1
