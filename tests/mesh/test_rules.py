"""Rules on a mesh, and the route for implementations that know only one axis."""

import contextlib
import itertools
import types

import pytest
import torch
import torch.nn.functional as F
from tests.mesh.meshes import assert_like_dense, axes, cut, randn

import shardplug
from shardplug import full_tensor, layout_of, rules
from shardplug.errors import AliasError, FallbackWarning

pytestmark = pytest.mark.ranks(4)
DIMS = list(itertools.product([None, 0, 1], repeat=2))


def dispatched(function):
    """Make a Python function an op that plugins can implement."""

    def op(*args):
        if torch.overrides.has_torch_function(args):
            return torch.overrides.handle_torch_function(op, args, *args)
        return function(*args)

    op.__name__ = op.__qualname__ = "custom"
    return op


@contextlib.contextmanager
def plugin(implementation):
    FallbackWarning.issued.clear()
    shardplug.register_plugin(types.SimpleNamespace(op=implementation), "mesh-test")
    try:
        yield
    finally:
        shardplug.unregister_plugin("mesh-test")


@pytest.mark.parametrize("kind", ["uneven", "empty", "strided"])
def test_a_one_line_rule_works_for_all_layouts(kind):
    op = dispatched(lambda x, w, bias: x.tanh() @ w.T + bias)

    def describe(x, w, bias):
        return rules.Dims({x: "bi", w: "oi", bias: "o"}, "bo", summed="i", added=[bias])

    dense = randn(5, 6), randn(4, 6), randn(4)
    biases = itertools.cycle([(None, None), (0, None), (None, 0), (0, 0)])
    with plugin(rules.labelled(op, describe)):
        for x, w in itertools.product(DIMS, DIMS):
            sharded = [cut(dense[0], x, kind), cut(dense[1], w), cut(dense[2], next(biases), kind)]
            assert_like_dense(op, dense, sharded, order=1 + (x == (0, 1)))


def test_a_write_reaches_an_operand_of_any_layout():
    dense = randn(5, 6), randn(1, 6)
    for x, y in itertools.product(DIMS, DIMS[::2]):
        sharded = [cut(dense[0], x, "strided"), cut(dense[1], y)]
        assert_like_dense(lambda x, y: (x * 2).mul_(y), dense, sharded)


def test_data_and_tensor_parallelism_send_nothing_forward():
    x, w = cut(randn(5, 6), (0, None)), cut(randn(4, 6), (None, 0))
    with shardplug.count_collectives() as count:
        y = F.linear(x, w)
    assert not count.calls
    assert layout_of(y).along(axes()[0]).dim == 0 and layout_of(y).along(axes()[1]).dim == 1


def test_roles_say_which_operand_moves():
    outer, inner = axes()
    for tokens in (3, 300):
        x, w = cut(randn(tokens, 6), (0, 0)), cut(randn(30, 6), (0, 0), "strided")
        shardplug.set_role(w, outer, "storage")
        shardplug.set_role(w, inner, "compute")
        y = layout_of(F.linear(x, w))
        assert (y.along(outer).dim, y.along(inner).dim) == (0, 1)
    with pytest.raises(ValueError, match="only a cut can have a role"):
        shardplug.set_role(cut(randn(4, 4), (0, None)), inner, "compute")


def projections():
    dense = [randn(5, 6), *(randn(n, 6) for n in (4, 5, 7))]
    sharded = [cut(dense[0], (None, 0)), *(cut(w, (None, 0)) for w in dense[1:])]
    for w in sharded[1:]:
        shardplug.set_role(w, axes()[1], "compute")
    return dense, sharded


def test_one_gather_serves_several_weights():
    dense, (x, *weights) = projections()
    with shardplug.count_collectives() as forward:
        outputs = [F.linear(x, w) for w in weights]
    with shardplug.count_collectives() as backward:
        sum(y.local_tensor().sum() for y in outputs).backward()
    assert forward.kinds == {"all_gather": 1}
    assert backward.kinds == {"reduce_scatter": 1}
    expected = sum(w.sum(0) for w in dense[1:]).expand(5, 6)
    torch.testing.assert_close(full_tensor(x.grad), expected)


@pytest.mark.parametrize("alias", [lambda x: x, lambda x: x.data, lambda x: x.local_tensor()])
def test_a_shared_gather_follows_writes(alias):
    dense, (x, w, *_) = projections()
    with torch.no_grad():
        F.linear(x, w)
        alias(x).mul_(2)
        torch.testing.assert_close(full_tensor(F.linear(x, w)), F.linear(2 * dense[0], dense[1]))


def normalise_on_one_axis(x):
    """As an author of the released API would write it."""
    layout = layout_of(x)
    local, total = x.local_tensor(), (x * x).sum(1, keepdim=True)
    total = shardplug.replicated(total, layout.group) if layout.dim == 1 else total.local_tensor()
    return shardplug.from_layout(local / total, layout)


def normalise():
    return dispatched(lambda x: x / (x * x).sum(1, keepdim=True))


@pytest.mark.parametrize("dims", [(0, 1), (1, 0), (1, 1)])
def test_an_implementation_for_one_axis_gets_one_axis_and_a_warning(dims):
    op, x = normalise(), randn(5, 6)
    implementation = shardplug.sharded_op(op)(lambda *args: normalise_on_one_axis(*args))
    with plugin(implementation), pytest.warns(FallbackWarning, match="for a mesh"):
        assert_like_dense(op, [x], [cut(x, dims)])


@pytest.mark.parametrize("kind", ["uneven", "empty", "strided"])
def test_a_coupled_label_gives_such_an_implementation_a_mesh(kind):
    op, x = normalise(), randn(5, 6)

    def describe(x):
        return rules.Dims({x: "rc"}, "rc", coupled="c")

    with plugin(rules.labelled(op, describe, otherwise=normalise_on_one_axis)):
        for dims in DIMS[1:]:
            assert_like_dense(op, [x], [cut(x, dims, kind)], order=2)
        y = cut(x, (0, 1), kind)
        with shardplug.count_collectives() as count:
            assert layout_of(op(y)).bare is layout_of(y).bare
        assert count.kinds == {"all_reduce": 1}


def test_a_rule_that_reads_layouts_is_not_trusted_with_a_mesh():
    op, x, seen = dispatched(lambda x: x.sin()), randn(5, 6), []

    def describe(x):
        seen.append(layout_of(x).groups)
        return rules.Dims({x: "rc"}, "rc")

    with plugin(rules.labelled(op, describe)), pytest.warns(FallbackWarning, match="for a mesh"):
        assert_like_dense(op, [x], [cut(x, (0, 1))])
    assert {len(groups) for groups in seen} == {1}


@pytest.mark.parametrize("kind", ["uneven", "empty"])
def test_a_write_that_autograd_does_not_count_reaches_the_operand_through_the_gather(kind):
    x, op = randn(5, 6).detach(), dispatched(lambda x: None)

    def by_hand(types, args, kwargs, process_group):
        args[0].local_tensor().data.mul_(2)

    with plugin(shardplug.sharded_op(op)(by_hand)), pytest.warns(FallbackWarning):
        op(sharded := cut(x, (0, 1), kind))
    torch.testing.assert_close(full_tensor(sharded), x * 2)


def test_writes_and_views_reach_the_operand_through_the_gather():
    x, op = randn(5, 6), dispatched(lambda x, y: x.mul_(y)[:])

    def by_hand(types, args, kwargs, process_group):
        x, y = args
        x.mul_(y)
        return shardplug.from_layout(x.local_tensor(), layout_of(x))

    def program(x, y):
        op(base := x * 1, y).add_(1)
        return base

    with plugin(shardplug.sharded_op(op)(by_hand)), pytest.warns(FallbackWarning):
        assert_like_dense(program, [x, x * 2], [cut(x, (0, 1)), cut(x * 2, (None, None))], order=0)
        view = op(base := cut(x.detach(), (0, 1)), x.detach())
        base.add_(1)
        with pytest.raises(AliasError):
            view + 1
