"""On a mesh, the assertions must sweep every kind of layout and catch each usual mistake."""

import pytest
import torch
from tests.checkpoint.helpers import two_axes

import shardplug
from shardplug import from_layout, full_tensor, layout_of, to_local
from shardplug.testing import (
    assert_collectives,
    assert_equals_dense,
    assert_raises_like_dense,
    sample_layouts,
)

pytestmark = pytest.mark.ranks(4)
MESH = (2, 2)


def test_the_sweep_has_every_kind_of_layout():
    layouts = sample_layouts([7, 8], MESH)
    rows, columns = two_axes()
    dims = [{split.group: dim for dim, split in x.cuts} for x in layouts.values()]
    found = {(each.get(rows), each.get(columns)) for each in dims}
    assert found == {(a, b) for a in (0, 1, None) for b in (0, 1, None)} - {(None, None)}

    def sizes(name):
        return shardplug.group_of().exchange(layouts[name].local_shape[0])

    assert sizes("dim 0, even x dim 0, several") == [2, 2, 2, 1]
    assert sizes("dim 0, even x dim 0, even") == [4, 0, 0, 3]
    assert sizes("dim 0, empty x dim 1, unequal") == [0, 7, 0, 7]
    assert sizes("whole x dim 0, unequal") == [1, 1, 6, 6]
    assert list(sample_layouts([], MESH)) == ["on one rank x whole", "whole x on one rank"]


def test_every_case_uses_both_axes_and_some_put_operands_on_one_each():
    seen = []

    def note(*xs):
        seen.append([set(shardplug.groups_of(x)) for x in xs])

    assert_equals_dense(note, torch.ones(4, 4), torch.ones(4), mesh=MESH, limit=15)
    rows, columns = two_axes()
    both, none = {rows, columns}, set()
    assert len(seen) == 1 + 15
    assert all(a | b == both for a, b in seen[1:])
    assert [both, both] in seen and ([both, none] in seen or [none, both] in seen)
    assert [{rows}, {columns}] in seen or [{columns}, {rows}] in seen


def gathered(x):
    return full_tensor(x).clone()


def forgets_the_second_axis(x):
    if not layout_of(x):
        return x.sum()
    return shardplug.PartialTensor.from_local(x.local_tensor().sum(), layout_of(x).groups[0])


def replicas_differ(x):
    """The result is cut by the first axis, and is right only at the start of the second."""
    if not (layout := layout_of(x)):
        return x.clone()
    first, second = two_axes()
    layout = layout.along(first)
    return from_layout(to_local(full_tensor(x), layout) + second.rank, layout)


@pytest.mark.parametrize(
    ("op", "text"),
    [
        (forgets_the_second_axis, "result differs from dense"),
        (replicas_differ, "(?s)result differs.*This was rank 2.*ranks 0, 1 saw no flaw"),
    ],
)
def test_a_wrong_op_fails_on_every_rank_and_the_axes_are_named(op, text):
    with pytest.raises(AssertionError, match=text) as caught:
        assert_equals_dense(op, torch.randn(5), mesh=MESH)
    assert f"dim 0 over {list(two_axes()[0].ranks)}, Split(" in str(caught.value)


def test_a_gradient_that_differs_between_replicas_fails():
    def op(x):
        if not (layout := layout_of(x)):
            return x.clone()
        local = x.local_tensor()
        return from_layout(local + (local - local.detach()) * two_axes()[1].rank, layout)

    layout = sample_layouts([5], MESH)["dim 0, even x whole"]
    with pytest.raises(AssertionError, match=r"(?s)the gradient of.*ranks 0, 1 saw no flaw"):
        assert_equals_dense(op, torch.randn(5), specs=[[layout]])


@pytest.mark.parametrize("strides", [None, "transposed", "sliced", "offset", "expanded"])
def test_a_right_op_passes_with_any_strides(strides):
    assert_equals_dense(gathered, torch.randn(5, 3), mesh=MESH, limit=4, strides=strides)


def test_layouts_can_be_given_and_errors_are_compared():
    layout, seen = sample_layouts([5], MESH)["dim 0, even x dim 0, several"], []
    assert_equals_dense(lambda x: seen.append(layout_of(x)), torch.ones(5), specs=[[layout]])
    assert seen == [None, layout]
    assert_raises_like_dense(lambda x: gathered(x).mean(), torch.arange(5), mesh=MESH, limit=2)
    with pytest.raises(AssertionError, match="returns a result"):
        assert_raises_like_dense(lambda x: layout_of(x).groups, torch.ones(5), mesh=MESH)


@pytest.mark.parametrize("mesh", [True, (4,), (4, 1), (2, 3)])
def test_a_mesh_must_fit_the_ranks(mesh):
    with pytest.raises(ValueError, match="mesh"):
        assert_equals_dense(torch.neg, torch.ones(5), mesh=mesh)


def test_collectives_are_counted_by_axis():
    rows, columns = two_axes()
    with assert_collectives(all_reduce=1, over=rows), assert_collectives(0, over=columns):
        rows.all_reduce(torch.ones(1))
    with pytest.raises(AssertionError, match="over ranks"), assert_collectives(1, over=columns):
        rows.all_reduce(torch.ones(1))
