"""Observers, which hear of each call on sharded tensors and of each collective."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardplug import _torch
from shardplug._collectives.group import Group, observers
from shardplug._plugins.table import Implementation
from shardplug._tensor import cache
from shardplug._tensor.calls import Args, Kwargs
from shardplug._tensor.operands import read_by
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

    def plain_inputs(self) -> list[Tensor]:
        """The operands that are not sharded and whose values it reads. Ranks must agree on them."""
        return read_by(self.func, self.args, self.kwargs)


class Observer:
    """Hears what this process does with sharded tensors, in any thread, inside a `with` block.

    Override any of `call`, `any_call` and `collective`. The first two slow dispatch down.
    """

    def call(self, call: Call, proceed: Callable[[], Any]) -> Any:
        """Wrap a call, which `proceed()` makes.

        The calls that it makes in turn are heard too, but not those that this method makes itself.
        """
        return proceed()

    def any_call(self, func: Any, args: Args, kwargs: Kwargs, proceed: Callable[[], Any]) -> Any:
        """Wrap a torch call on any tensors or none, in the thread that entered the block.

        The calls that it makes in turn are not heard here, and nor are those of compiled code.
        """
        return proceed()

    def collective(self, group: Group, kind: str | None, nbytes: int) -> None:
        """Hear of a finished collective, such as "all_reduce", and the bytes that this rank put in.

        `kind` is None for a small exchange that only compares the ranks. A collective that is
        started, to be waited for later, is heard as it starts.
        """

    @staticmethod
    def any_hears_calls() -> bool:
        """Whether an active observer overrides `call`, so that no work may bypass dispatch."""
        return cache.is_observed()

    @staticmethod
    @contextmanager
    def unheard() -> Iterator[None]:
        """A block for an observer's own work, of whose calls and collectives no observer hears."""
        before, _thread.unheard = _thread.unheard, True
        try:
            yield
        finally:
            _thread.unheard = before

    def __enter__(self) -> Self:
        observers.append(entry := _Entry(self))
        if entry.is_mode:
            entry.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        # By identity, since a subclass may define equality.
        entry = observers.pop(max(at for at, x in enumerate(observers) if x.observer is self))
        if entry.is_mode:
            entry.__exit__(*error)


class _Entry(TorchFunctionMode):
    """One `with` block of an observer. It passes on what that observer is to hear."""

    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self._hears_calls = type(observer).call is not Observer.call
        self.is_mode = type(observer).any_call is not Observer.any_call

    def collective(self, group: Group, kind: str | None, nbytes: int) -> None:
        if not _thread.unheard:
            self.observer.collective(group, kind, nbytes)

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or _thread.unheard:
            return func(*args, **kwargs)
        if func in _torch.DROPPED:
            kwargs = _torch.with_dropped(func, kwargs)
        return self.observer.any_call(func, args, kwargs, functools.partial(func, *args, **kwargs))


class _Thread(threading.local):
    in_observer = False
    unheard = False


_thread = _Thread()


def observed(serve: Callable[[Call], Any], call: Call) -> Any:
    """`serve(call)`, inside the `call` method of each observer. The newest is the innermost."""
    if _thread.in_observer or _thread.unheard:
        return serve(call)
    if call.func in _torch.DROPPED:
        call.kwargs = _torch.with_dropped(call.func, call.kwargs)
    proceed = functools.partial(_marked, False, functools.partial(serve, call))
    for entry in observers[::-1]:
        if entry._hears_calls:
            proceed = functools.partial(entry.observer.call, call, proceed)
    return _marked(True, proceed)


def _marked(in_observer: bool, work: Callable[[], Any]) -> Any:
    _thread.in_observer = in_observer
    try:
        return work()
    finally:
        _thread.in_observer = not in_observer
