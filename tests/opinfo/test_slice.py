"""A seeded slice of the sweep, and proof that the sweep can fail."""

import random

import pytest
import torch
from tests.opinfo import results, sweep

import shardplug

PARTS, PART_SIZE = 6, 20


@pytest.fixture(scope="module")
def pools():
    with sweep.new_pool(2) as two, sweep.new_pool(3) as three:
        yield two, three


@pytest.mark.parametrize("part", range(PARTS))
def test_slice_equals_dense(pools, part):
    pool = pools[part % 2]
    names = random.Random(0).sample(sweep.entry_names(pool), PARTS * PART_SIZE)[part::PARTS]
    found = [sweep.run_entry([pool], name, samples=2, seed=0) for name in names]
    assert sum(bool(result.cases) for result in found) > PART_SIZE / 2
    failed = [result.explain() for result in found if any(map(_has_failed, result.cases))]
    assert not failed, "\n".join(failed)


def _has_failed(case):
    """A grid's shape cannot change in place. Which ops the slice holds depends on the torch."""
    refused = "'grid'" in case.where and "changes a tensor's shape or memory in place" in case.error
    return case.wrong or (case.error and not refused)


def _sweep_sin_as(function):
    from tests.opinfo import cases

    class Plugin:
        sin = staticmethod(shardplug.sharded_op(torch.sin)(lambda input: function(input)))

    shardplug.register_plugin(Plugin(), "bad-sin")
    return cases.run_entry("sin", 1, 0)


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
