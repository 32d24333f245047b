"""Observers, which hear of each call on sharded tensors and of each collective."""

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from shardplug._collectives.group import Group, observers
from shardplug._plugins.table import Implementation
from shardplug._tensor.calls import Args, Kwargs
from shardplug._tensor.runners import Runner


@dataclass(eq=False, slots=True)
class Call:
    """One torch call on sharded or partial tensors. Dispatch fills in the last three fields."""

    func: Any
    types: Args
    args: Args
    kwargs: Kwargs
    implementations: Sequence[Implementation]
    """What dispatch will try, in order. An observer may replace it before the call proceeds."""
    is_op: bool
    """False for what the core answers itself, such as `x.stride()` and `x.backward()`."""
    served_by: Implementation | None = None
    """The implementation that is running, or that took the call."""
    fell_back: bool = False
    """Whether all implementations declined, so that the call went to the fallback."""
    runner: Runner | None = None
    """The decision that serves these arguments, if a rule made one that can be repeated."""


class Observer:
    """Hears what this process does with sharded tensors, in any thread, inside a `with` block.

    Override either method. Only an observer that overrides `call` slows dispatch down.
    """

    def call(self, call: Call, proceed: Callable[[], Any]) -> Any:
        """Wrap a call, which `proceed()` makes.

        The calls that it makes in turn are heard too, but not those that this method makes itself.
        """
        return proceed()

    def collective(self, group: Group, kind: str | None, nbytes: int) -> None:
        """Hear of a finished collective, such as "all_reduce", and the bytes that this rank put in.

        `kind` is None for a small exchange that only compares the ranks. A collective that is
        started, to be waited for later, is heard as it starts.
        """

    @property
    def _hears_calls(self) -> bool:
        return type(self).call is not Observer.call

    def __enter__(self) -> Self:
        observers.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        # By identity, since a subclass may define equality.
        del observers[max(at for at, other in enumerate(observers) if other is self)]


class _Thread(threading.local):
    in_observer = False


_thread = _Thread()


def observed(serve: Callable[[Call], Any], call: Call) -> Any:
    """`serve(call)`, inside the `call` method of each observer. The newest is the innermost."""
    if _thread.in_observer:
        return serve(call)
    proceed = functools.partial(_marked, False, functools.partial(serve, call))
    for observer in observers[::-1]:
        if observer._hears_calls:
            proceed = functools.partial(observer.call, call, proceed)
    return _marked(True, proceed)


def _marked(in_observer: bool, work: Callable[[], Any]) -> Any:
    _thread.in_observer = in_observer
    try:
        return work()
    finally:
        _thread.in_observer = not in_observer
