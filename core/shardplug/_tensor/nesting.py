"""Calls that an implementation makes of its own op: through `call_next`, or by mistake."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from shardplug import _torch
from shardplug._drift.checks import this_thread
from shardplug._plugins.table import Implementation
from shardplug._tensor import cache
from shardplug._tensor.observers import Call

_MOST_REPEATS = 16  # it is low enough to come before Python's own limit on recursion


class _PassedOn(NamedTuple):
    """Stands among the running calls while `call_next` is at work."""

    spellings: Sequence[Any]
    implementations: Sequence[Implementation]


def call_next(*args: Any, **kwargs: Any) -> Any:
    """Inside an implementation: call its op as if it, and those ahead of it, were not there.

    The arguments are the op's own, and may differ from those that the implementation was given.
    """
    call = this_thread.running[-1] if this_thread.running else None
    if not (isinstance(call, Call) and call.served_by and _torch.dispatching()):
        raise RuntimeError(
            "call_next works only while an implementation of an op is running. It does not work "
            "in a fallback, or in a rule's `describe` or `local`: call the op itself there"
        )
    func = call.served_by.spellings[0]
    later = call.implementations[call.implementations.index(call.served_by) + 1 :]
    cache.stop_repeats(func)  # the fast path always leads to the first implementation
    this_thread.running.append(_PassedOn(call.served_by.spellings, later))
    try:
        return func(*args, **kwargs)
    finally:
        this_thread.running.pop()


def still_to_try(func: Any, implementations: Sequence[Implementation]) -> Sequence[Implementation]:
    """An op's implementations, without those that `call_next` is passing over."""
    top = this_thread.running[-1] if this_thread.running else None
    is_passed_on = type(top) is _PassedOn and func in top.spellings
    return top.implementations if top and is_passed_on else implementations


def refuse_endless(call: Call) -> None:
    """Raise if an implementation keeps making the very call that it was given."""
    if len(this_thread.running) < _MOST_REPEATS:
        return

    def key(call: Call) -> Any:
        with _torch.as_local():
            return cache.call_key(call.func, call.args, call.kwargs, True)

    own = key(call)
    same = [c for c in this_thread.running if isinstance(c, Call) and c.served_by and key(c) == own]
    if len(same) >= _MOST_REPEATS and (culprit := same[-1].served_by):
        raise RecursionError(
            f"the plugin {culprit.plugin!r} implements {culprit.name} ({culprit.source}) by "
            "calling it again with the same layouts, which would never end. Use "
            "shardplug.call_next(...) to reach the implementation that it overrides, or call the "
            "op on local tensors"
        )
