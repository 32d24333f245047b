import math
import warnings

import pytest
import torch

from shardplug import ChunkShardingSpec, PartialTensor, count_collectives, randn, shard_tensor
from shardplug.testing import assert_equals_dense

linalg = torch.linalg
REDUCTIONS = {
    "sum": lambda x: (x.sum(), x.sum(0), torch.sum(x, axis=1, keepdims=True), x.sum_to_size(1, 4)),
    "integer sum": lambda x: ((x > 0).sum(0), x.count_nonzero(), x.int().sum(dtype=torch.int8)),
    "mean": lambda x: (x.mean(), x.mean(-1, dtype=torch.float64), x.nanmean(0)),
    "prod": lambda x: (x.prod(), x.prod(0), x.prod(1, keepdim=True)),
    "all": lambda x: ((x > 0).all(), x.any(0), x.byte().all(1, keepdim=True)),
    "spread": lambda x: (x.var(), x.std(0), torch.std(x, False), torch.var_mean(x, 1, True, True)),
    "norm": lambda x: (x.norm(), x.norm(1, 0), linalg.vector_norm(x, math.inf), linalg.norm(x, 1)),
    "logsumexp": lambda x: (x.logsumexp(0), x.logsumexp((0, 1))),
    "softmax": lambda x: (x.softmax(0), torch.nn.functional.log_softmax(x, -1)),
    "amax": lambda x: (x.amax(0), x.amin(), x.max(), x.min(), x.detach().aminmax(dim=0)),
    "max": lambda x: (x.max(0), x.min(1, keepdim=True), x.max(x[0])),
    "argmax": lambda x: (x.argmax(), x.argmin(0), x.argmax(keepdim=True)),
    "topk": lambda x: (x + torch.arange(20).view(5, 4) / 100).topk(3, 0),
    "scans": lambda x: (x.cumsum(0), x.cumprod(1), x.logcumsumexp(0), (x * 1).cumsum_(0)),
    "comparisons": lambda x: (torch.equal(x, x + 0), torch.allclose(x, x + 1), 2 in x),
}


@pytest.mark.ranks(1, 2, 4)
@pytest.mark.parametrize("name", REDUCTIONS)
def test_values_and_gradients_with_ties_and_zeros(name):
    assert_equals_dense(REDUCTIONS[name], torch.randint(-2, 3, (5, 4)).float())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["softmax", "logsumexp"])
def test_a_rank_whose_values_are_all_masked(name):
    x = torch.tensor([[-math.inf, -math.inf, 1.0, 2.0], [1.0, 2.0, 3.0, 1e4]])
    assert_equals_dense(lambda x: getattr(x, name)(1), x)


@pytest.mark.ranks(2)
def test_nan_wins_as_in_dense():
    x = torch.tensor([1.0, 5.0, math.nan, 7.0, math.nan])
    assert_equals_dense(lambda x: (x.max(), x.argmax(), x.min(0), x.nansum()), x)


@pytest.mark.ranks(2)
def test_known_values():
    def sharded(values, **options):
        return shard_tensor(torch.tensor(values, **options), ChunkShardingSpec(0, [0, 1]))

    x = sharded([1.0, 2, 3, 4])
    total = x.sum()
    assert type(total) is torch.Tensor
    assert [(total + 5).item(), total.item(), total * 2, total * 3] == [15, 10, 20, 30]
    assert sharded([1.0, 2, 6]).mean() == 3
    assert tuple(sharded([1, 2, 9, 3]).max(0)) == (9, 2)
    assert sharded([1e8, 1e8 + 1, 1e8 + 2], dtype=torch.float64).var() == 1
    assert sharded([6e4, 6e4, -6e4, -6e4], dtype=torch.float16).sum() == 0


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "name", ["sum", "mean", "var", "norm", "amax", "argmax", "softmax", "cumsum"]
)
def test_only_results_travel(name):
    x = randn(ChunkShardingSpec(0, [0, 1]), 1000, 3)
    with count_collectives() as across:
        getattr(x, name)(dim=0) + 1
    with count_collectives() as beside:
        getattr(x, name)(dim=1)
    assert 0 < across.bytes < 100
    assert beside.calls == 0
    assert isinstance(x.mean(0), PartialTensor)


@pytest.mark.ranks(3)
def test_a_scan_through_masked_values_has_finite_gradients():
    x = torch.tensor([1.0, 2.0, -math.inf, -math.inf, -math.inf, 3.0])
    assert_equals_dense(lambda x: x.logcumsumexp(0), x)
    assert_equals_dense(lambda x: x.logcumsumexp(0)[3:], x.roll(-2))


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "function",
    [
        linalg.vector_norm,
        torch.prod,
        torch.std,
        lambda x: x.cumsum(0),
        lambda x: x.logcumsumexp(0),
        lambda x: x.max(0).values,
        lambda x: torch.cat([x, x[:1]]),
        lambda x: x[torch.tensor([3, 0])],
        lambda x: x.scatter(0, torch.tensor([3]), 2),
    ],
)
def test_second_gradients_of_a_vector_with_an_empty_shard(function):
    def gradient(x):
        return torch.autograd.grad(function(x).sin().sum(), x, create_graph=True)

    spec = ChunkShardingSpec(0, [0, 1])
    assert_equals_dense(gradient, torch.randn(4, dtype=torch.float64), specs=[[spec]])


def gradient_of(function):
    """`assert_equals_dense` differentiates this once more."""

    def gradient(*inputs):
        return torch.autograd.grad(function(*inputs).real.sin().sum(), inputs, create_graph=True)

    return gradient


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "function",
    [
        torch.norm,
        lambda x: linalg.vector_norm(x, 3, 0),
        lambda x: linalg.vector_norm(x * (1 + 2j)),
        lambda x: torch.dist(x, x * 3),
        lambda x: torch.nn.functional.normalize(x, dim=0),
        lambda x: torch.cosine_similarity(x[:, 0], x[:, 1], 0),
        lambda x: x.std(0),
        lambda x: x.prod(0),
        lambda x: x.logsumexp(0),
    ],
)
def test_second_gradients_with_a_shard_of_zeros(function):
    x = torch.tensor([[0, 0], [0, 0], [1, 3], [2, -1], [-3, -2]], dtype=torch.float64)
    specs = [[ChunkShardingSpec(0, ranks)] for ranks in ([0, 1, 2], [0, 1, 2, 2, 2], [0, 1, 1])]
    assert_equals_dense(gradient_of(function), x, specs=specs)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("scale", [0, 1e-15, 1e15, 1e30])
def test_a_norm_at_the_ends_of_the_range(scale):
    x, specs = torch.tensor([0.0, 0, 3, 4]) * scale, [[ChunkShardingSpec(0, [0, 1])]]
    assert_equals_dense(torch.norm, x, specs=specs)
    if scale in (1e-15, 1e15):
        x = shard_tensor(x, *specs[0]).requires_grad_()
        (slope,) = torch.autograd.grad(x.norm(), x, create_graph=True)
        slope[0].backward()
        assert float(x.grad[0]) * scale == pytest.approx(1 / 5)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("rows", [slice(None), -1])
def test_second_gradients_of_a_scan_whose_terms_count_for_nothing(rows):
    x = torch.tensor([1, 2, -2000, -2000, 0.5, 3], dtype=torch.float64)
    gradient = gradient_of(lambda x: x.logcumsumexp(0)[rows])
    assert_equals_dense(gradient, x)
    assert_equals_dense(gradient, x.sin() * (1 + 1j))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "function",
    [
        torch.det,
        linalg.det,
        lambda x: x.cummax(1).values,
        lambda x: x.cummin(1).values,
        lambda x: linalg.lstsq(x[..., :2], x[..., 2:], driver="gels").residuals,
        lambda x: linalg.vector_norm(x, 1.5),
        lambda x: linalg.vector_norm(x, -1),
    ],
)
def test_second_gradients_of_a_batch_with_an_empty_shard(function):
    x = torch.randn(2, 3, 3, dtype=torch.float64)
    assert_equals_dense(gradient_of(function), x, specs=[[ChunkShardingSpec(0, [0])]])


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("op", [torch.var, torch.std, torch.var_mean, torch.std_mean])
@pytest.mark.parametrize(("rows", "correction"), [(1, 1), (3, 3), (3, 5)])
def test_a_spread_with_no_degrees_of_freedom(op, rows, correction):
    def spread(x):
        with warnings.catch_warnings(action="ignore"):
            return op(x, 0, correction=correction)

    assert_equals_dense(spread, torch.arange(rows * 2.0).view(rows, 2), limit=8)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("op", [torch.sum, torch.std, torch.logsumexp])
def test_a_bool_tensor_is_a_dim_as_in_dense_torch(op):
    def reduce(x):
        one, zero = torch.tensor(True), torch.tensor(False)
        return op(x, one), op(x, zero), op(x, [one]), op(x, [zero])

    assert_equals_dense(reduce, torch.randn(5, 4), limit=8)
