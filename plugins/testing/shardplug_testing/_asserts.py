"""Assertions that run on the ranks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

import shardplug
from shardplug import CollectiveCount, count_collectives
from shardplug.errors import MismatchError
from shardplug_testing._calls import Calls
from shardplug_testing._flaws import first_flaw
from shardplug_testing._memory import Strides
from shardplug_testing._report import name_ranks
from shardplug_testing._sweep import Cut

_KINDS = ("all_gather", "all_reduce", "all_to_all", "reduce_scatter")


@contextmanager
def assert_collectives(
    calls: int | None = None, *, over: Any = None, **kinds: int
) -> Iterator[CollectiveCount]:
    """Assert how many collectives a block takes: in all, or by kind, as in `all_reduce=2`.

    If kinds are given, the kinds left out must not occur. On one rank, none may. With `over`, a
    process group such as an axis of a mesh, only the collectives of that group count.
    """
    if kinds.keys() - set(_KINDS) or (calls is None and not kinds):
        raise TypeError(f"give a number of collectives, or numbers for some of {', '.join(_KINDS)}")
    wanted = {kind: number for kind, number in kinds.items() if number}
    axis = None if over is None else shardplug.group_of(over)
    with count_collectives() as count:
        yield count
    if (axis.size if axis else torch.distributed.get_world_size()) == 1:
        calls, wanted = 0, {}
    found = count.axes.get(axis.ranks, {}) if axis else count.kinds
    if calls not in (None, total := sum(found.values())) or (kinds and wanted != found):
        where = f" over {name_ranks(axis.ranks)}" if axis else ""
        raise AssertionError(
            f"expected {wanted or calls or 0} collectives{where}, but there were {total}: {found}"
        )


def assert_equals_dense(
    function: Callable[..., Any],
    *inputs: Any,
    specs: Iterable[Sequence[Cut | None]] | None = None,
    limit: int = 40,
    gradients: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    process_group: Any = None,
    strides: Strides | None = None,
    aliases: bool = False,
    mesh: Sequence[int] | None = None,
) -> None:
    """Assert that `function(*inputs)` does the same when its tensors are sharded.

    Call it on every rank, with the same plain inputs; they are not changed. It compares results,
    the inputs after the call, and gradients: of the inputs that require them, or if none does, of
    all that can. It tries up to `limit` combinations of `sample_specs` and plain tensors, or else
    each item of `specs`, which has a spec, a Layout or None for each tensor in the inputs. With a
    `mesh`, such as (2, 2) on four ranks, the combinations are of `sample_layouts` instead.

    `strides` lays all the inputs out in memory in an unusual way. With `aliases`, each result must
    share memory with the same input as in dense torch, or else with none.
    """
    calls = Calls(function, inputs, process_group, strides, gradients, aliases)
    cases = calls.cases(specs, limit, mesh)
    expected = calls.observe_dense()
    for case in cases:
        try:
            flaw = first_flaw(calls.observe(case), expected, rtol, atol)
        except MismatchError as error:  # every rank has it
            if not calls.unequal_inputs():
                raise
            flaw = str(error)
        calls.raise_together(flaw, case)


def assert_raises_like_dense(
    function: Callable[..., Any],
    *inputs: Any,
    specs: Iterable[Sequence[Cut | None]] | None = None,
    limit: int = 40,
    process_group: Any = None,
    strides: Strides | None = None,
    mesh: Sequence[int] | None = None,
) -> None:
    """Assert that `function(*inputs)` raises, and that it still does when its tensors are sharded.

    The errors need not be of one class. The options are those of `assert_equals_dense`.
    """
    calls = Calls(function, inputs, process_group, strides, gradients=False)
    cases = calls.cases(specs, limit, mesh)
    if (dense := calls.error((None,) * len(calls.tensors))) is None:
        raise AssertionError("the dense call does not raise, so there is no error to compare with")
    flaw = f"the call returns a result, but dense raises {type(dense).__name__}: {dense}"
    for case in cases:
        calls.raise_together("" if calls.error(case) else flaw, case)
