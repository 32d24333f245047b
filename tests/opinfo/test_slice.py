"""A seeded slice of the sweep, and proof that the sweep can fail."""

import random

import pytest
import torch
from tests.opinfo import results, sweep

import shardplug

PARTS, PART_SIZE = 6, 20
MESH_SIZE = 24


@pytest.fixture(scope="module")
def pools():
    with sweep.new_pool(2) as two, sweep.new_pool(3) as three:
        yield two, three


@pytest.fixture(scope="module")
def four():
    with sweep.new_pool(4) as pool:
        yield pool


@pytest.mark.parametrize("part", range(PARTS))
def test_slice_equals_dense(pools, part):
    pool = pools[part % 2]
    names = random.Random(0).sample(sweep.entry_names(pool), PARTS * PART_SIZE)[part::PARTS]
    assert_right([sweep.run_entry([pool], name, samples=2, seed=0) for name in names])


def test_slice_equals_dense_on_a_mesh(four):
    names = random.Random(1).sample(sweep.entry_names(four), MESH_SIZE)
    found = [sweep.run_entry([four], name, 2, 0, sweep.MESH) for name in names]
    assert_right(found)
    tried, _, sharded = results.shares(found)
    assert sharded > tried / 2


def assert_right(found):
    assert sum(bool(result.cases) for result in found) > len(found) / 2
    failed = [result.explain() for result in found if any(map(_has_failed, result.cases))]
    assert not failed, "\n".join(failed)


def _has_failed(case):
    """A grid's shape cannot change in place. Which ops the slice holds depends on the torch."""
    refused = "'grid'" in case.where and "changes a tensor's shape or memory in place" in case.error
    return case.wrong or (case.error and not refused)


def _sweep_sin_as(function, mesh=None, knows_meshes=False):
    from tests.opinfo import cases

    mark = shardplug.sharded_op(torch.sin, mesh=knows_meshes)

    class Plugin:
        sin = staticmethod(mark(lambda input: function(input)))

    shardplug.register_plugin(Plugin(), "bad-sin")
    return cases.run_entry("sin", 1, 0, mesh)


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda x: x.tan() * x.cos(), "none"),
        (lambda x: x.tan() * x.cos() + 0 * x.sum(), "some"),
        (lambda x: shardplug.full_tensor(x).sin(), "gathered"),
        (lambda x: x.tan() * x.cos() + 0 * x.detach().histc()[0], "fallback"),
        (lambda x: x.view(7), "raises"),
        (lambda x: x.tan() * x.cos() + 1e-3, "wrong"),
        (lambda x: x.tan() * x.cos().detach(), "wrong"),
        (lambda x: (x.tan() * x.cos())[...], "wrong"),
    ],
)
def test_the_sweep_tells_implementations_apart(pools, function, kind):
    result = pools[0].run(_sweep_sin_as, function)[0]
    assert result.kind == kind, result.explain()
    counts = kind in ("none", "some")
    assert results.shares([result]) == (1, kind not in ("raises", "wrong"), counts)
    assert f"| `sin` | {kind} |" in results.page([result], "2", [2], 1)


def _wrong_on_the_last_rank(x):
    """It gives a plain result, which every rank holds a replica of."""
    return shardplug.full_tensor(x).sin() + (shardplug.group_of().rank == 3)


@pytest.mark.parametrize(
    ("function", "knows_meshes", "kind"),
    [
        (lambda x: x.tan() * x.cos(), True, "none"),
        (lambda x: x.tan() * x.cos(), False, "fallback"),
        (lambda x: shardplug.full_tensor(x).sin(), True, "gathered"),
        (_wrong_on_the_last_rank, True, "wrong"),
    ],
)
def test_the_sweep_tells_implementations_apart_on_a_mesh(four, function, knows_meshes, kind):
    result = four.run(_sweep_sin_as, function, sweep.MESH, knows_meshes)[0]
    assert result.kind == kind, result.explain()


def test_each_sweep_rewrites_only_its_part_of_the_page():
    def found(name):
        return [results.Result(name, [results.Case("here", fallback=name)])]

    page = results.with_mesh_section(results.page(found("a"), "2", [2], 1), found("b"), "2", 1)
    assert "`a`" in page and "`b`" in page
    page = results.page(found("c"), "2", [2], 1, page)
    assert "`a`" not in page and "`b`" in page
    page = results.with_mesh_section(page, found("d"), "2", 1)
    assert "`b`" not in page and "`c`" in page and page.count("## On a 2 x 2 mesh") == 1


def _sweep_a_softmax_that_remembers_its_dim():
    from tests.opinfo import cases

    dims = {}

    def softmax(input, dim, dtype=None):
        return torch.special.softmax(input, dims.setdefault(input, dim), dtype=dtype)

    class Plugin:
        served = staticmethod(shardplug.sharded_op(torch.softmax)(softmax))

    shardplug.register_plugin(Plugin(), "bad-softmax")
    return cases.run_entry("softmax", 6, 0)


def test_the_sweep_finds_a_number_that_is_not_in_a_key(pools):
    result = pools[0].run(_sweep_a_softmax_that_remembers_its_dim)[0]
    wrong = [case.where for case in result.cases if case.wrong]
    assert wrong and all("changed by" in where for where in wrong)
