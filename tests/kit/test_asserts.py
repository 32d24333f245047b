"""The assertions must pass right ops and catch each usual mistake."""

import pytest
import torch

import shardplug
from shardplug import from_layout, full_tensor, layout_of, to_local
from shardplug.testing import (
    assert_collectives,
    assert_equals_dense,
    assert_raises_like_dense,
    sample_specs,
)


def locally(function):
    """Runs `function` on each rank's part of `x`, which is right only for elementwise ones."""

    def op(x, *others):
        if (layout := layout_of(x)) is None:
            return function(x, *map(full_tensor, others))
        local = function(x.local_tensor(), *(to_local(other, layout) for other in others))
        return from_layout(local, layout)

    return op


@pytest.mark.ranks(1, 2, 3)
def test_right_ops_pass_and_the_inputs_are_kept():
    x, y = torch.randn(5, 3), torch.randn(5, 3)
    before = x.clone()
    assert_equals_dense(locally(torch.mul), x, y, limit=12)
    assert_equals_dense(locally(torch.Tensor.tanh_), x)
    assert_equals_dense(lambda d, n: {"n": n, "x": full_tensor(d["x"][0])}, {"x": [x]}, 2.5)
    assert_equals_dense(locally(torch.exp), torch.tensor(0.5))
    assert_equals_dense(locally(torch.neg), torch.ones(0, 2, dtype=torch.long))
    assert_equals_dense(lambda x: full_tensor(x) * torch.rand(5, 3), x, limit=2)
    assert torch.equal(x, before)
    assert not x.requires_grad


def only_sharded(wrong):
    return lambda x: wrong(x) if layout_of(x) else x.clone()


def reversed_gradient(x):
    whole = full_tensor(x)
    return whole.detach() + (whole - whole.detach()).flip(0)  # all-ones would not show this


def writes_its_input(x):
    result = full_tensor(x)
    x.local_tensor().detach().zero_()
    return result


def mean_of_means(x):
    if not layout_of(x):
        return x.mean()
    return shardplug.PartialTensor.from_local(x.local_tensor().mean() / 2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("op", "text"),
    [
        (locally(lambda x: x.cumsum(0)), "result differs from dense"),
        (mean_of_means, "result differs from dense"),
        (only_sharded(lambda x: full_tensor(x)[None]), "the shape of result"),
        (only_sharded(lambda x: full_tensor(x).double()), "the dtype of result"),
        (only_sharded(lambda x: full_tensor(x).detach()), "requires_grad of result"),
        (only_sharded(lambda x: [x]), "is 'nothing'"),
        (only_sharded(reversed_gradient), r"the gradient of inputs\[0\] differs"),
        (only_sharded(writes_its_input), r"inputs\[0\] after the call differs"),
        (only_sharded(lambda x: full_tensor(x) + layout_of(x).group.rank), "This was rank 1"),
    ],
)
def test_a_wrong_op_fails_on_every_rank_and_the_layout_is_named(op, text):
    with pytest.raises(AssertionError, match=text) as caught:
        assert_equals_dense(op, torch.randn(4))
    assert "inputs[0]: [4], dim 0, Split(" in str(caught.value)


@pytest.mark.ranks(2)
def test_a_missing_gradient_sum_is_caught():
    def scale(x, factor):
        layout = layout_of(x)
        factor = full_tensor(factor)
        return from_layout(x.local_tensor() * factor, layout) if layout else x * factor

    inputs = torch.randn(4), torch.tensor(2.0)
    assert_equals_dense(scale, *inputs, gradients=False)
    with pytest.raises(AssertionError, match=r"the gradient of inputs\[1\]"):
        assert_equals_dense(scale, *inputs)


@pytest.mark.ranks(2)
def test_an_error_keeps_its_type_and_names_the_layout():
    with pytest.raises(ZeroDivisionError, match=r"Split\(0:2 on 1, 2:3 on 0\)"):
        specs = [[shardplug.ChunkShardingSpec(0, [1, 0])]]
        assert_equals_dense(only_sharded(lambda x: 1 / 0), torch.ones(3), specs=specs)
    with pytest.raises(TypeError, match="plain tensors"):
        assert_equals_dense(torch.ones, 3)


@pytest.mark.ranks(3)
def test_the_sweep_has_every_kind_of_cut():
    specs, group = sample_specs([7, 8]), shardplug.group_of()
    splits = {name: shardplug.Layout.of(spec, [7, 8], group).split for name, spec in specs.items()}
    assert {name: split.runs() for name, split in splits.items() if name.startswith("dim 0")} == {
        "dim 0, even": [(3, 0), (3, 1), (1, 2)],
        "dim 0, unequal": [(1, 0), (1, 1), (5, 2)],
        "dim 0, empty": [(4, 1), (3, 2)],
        "dim 0, reversed": [(3, 2), (3, 1), (1, 0)],
        "dim 0, subset": [(4, 0), (3, 1)],
        "dim 0, several": [(2, 0), (1, 1), (1, 2), (1, 0), (1, 1), (1, 2)],
    }
    assert len(specs) == 13
    assert splits["grid"] is None


@pytest.mark.ranks(2)
def test_operands_are_tried_plain_alike_and_unlike_within_the_limit():
    seen = []
    inputs = torch.ones(4, 4), torch.ones(4, 4)
    assert_equals_dense(lambda *xs: seen.append(tuple(map(layout_of, xs))), *inputs, limit=20)
    assert len(seen) == 1 + 20
    assert any(a and not b for a, b in seen)
    assert any(b and not a for a, b in seen)
    assert any(a and b and a.bare is b.bare for a, b in seen)
    assert any(a and b and (a.dim, b.dim) == (1, 0) for a, b in seen)


@pytest.mark.ranks(1, 2)
def test_collectives_are_counted(world_size):
    def communicate(*calls, **kinds):
        with assert_collectives(*calls, **kinds):
            shardplug.group_of().all_reduce(torch.ones(1))
            shardplug.group_of().all_gather(torch.ones(1))

    communicate(2)
    communicate(all_reduce=1, all_gather=1, all_to_all=0)
    with pytest.raises(TypeError, match="all_reduce"):
        communicate(allreduce=1)
    if world_size > 1:
        with pytest.raises(AssertionError, match="expected 1 collectives, but there were 2"):
            communicate(1)
        with pytest.raises(AssertionError, match="'all_gather': 1"):
            communicate(all_reduce=1)


@pytest.mark.ranks(2)
def test_inputs_that_differ_by_rank_are_pointed_out():
    mine = torch.full((4,), float(torch.distributed.get_rank()))
    with pytest.raises(AssertionError, match=r"given different values for inputs\[1\]\.$"):
        assert_equals_dense(torch.add, torch.ones(4), mine)


@pytest.mark.ranks(2)
def test_arrays_are_compared():
    assert_equals_dense(lambda x: x.numpy(), torch.arange(5), limit=2)
    with pytest.raises(AssertionError, match="result differs"):
        assert_equals_dense(lambda x: x.numpy() + (type(x) is torch.Tensor), torch.arange(5))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("view", [lambda out: out, torch.Tensor.numpy])
def test_a_buffer_that_every_call_returns_is_not_compared_with_itself(view):
    out = torch.empty(4)

    def fill(error):
        return lambda x: view(out.copy_(full_tensor(x) + error * bool(layout_of(x))))

    assert_equals_dense(fill(0), torch.ones(4), gradients=False)
    with pytest.raises(AssertionError, match="result differs"):
        assert_equals_dense(fill(1), torch.ones(4), gradients=False)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("dense", [1.0, 1e40, 1e40j])
def test_numbers_are_compared_with_float32s_tolerance_beyond_its_range(dense):
    assert_equals_dense(lambda x: dense * 1.00001 if layout_of(x) else dense, torch.ones(1))
    with pytest.raises(AssertionError, match="result differs"):
        assert_equals_dense(lambda x: dense * 2 if layout_of(x) else dense, torch.ones(1))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("strides", "expected"),
    [("transposed", (1, 4)), ("sliced", (7, 2)), ("offset", (3, 1)), ("expanded", (0, 1))],
)
def test_inputs_get_the_strides_that_are_asked_for(strides, expected):
    def double(x):
        assert x.stride() == expected
        return x * 2

    assert_equals_dense(double, torch.randn(4, 3), limit=8, strides=strides)
    grid = sample_specs([4, 3])["grid"]
    with pytest.raises(ValueError, match="several dims"):
        assert_equals_dense(double, torch.randn(4, 3), specs=[[grid]], strides=strides)
    with pytest.raises(ValueError, match="strides must be"):
        assert_equals_dense(double, torch.randn(4, 3), strides=strides.upper())


@pytest.mark.ranks(2)
def test_aliases_are_compared_on_request():
    def copying(x):
        return x.clone() if layout_of(x) else x

    assert_equals_dense(copying, torch.randn(4, 3), limit=2)
    assert_equals_dense(lambda x: x.view(2, 6), torch.randn(4, 3), aliases=True)  # often guarded
    with pytest.raises(AssertionError, match="the memory of result is 'not shared"):
        assert_equals_dense(copying, torch.randn(4, 3), aliases=True)


@pytest.mark.ranks(2)
def test_a_call_that_dense_rejects_must_raise():
    x = torch.arange(5)
    assert_raises_like_dense(torch.mean, x)
    with pytest.raises(AssertionError, match="returns a result, but dense raises RuntimeError"):
        assert_raises_like_dense(lambda x: x.sum() / 5 if layout_of(x) else x.mean(), x)
    with pytest.raises(AssertionError, match="the dense call does not raise"):
        assert_raises_like_dense(torch.sum, x)
