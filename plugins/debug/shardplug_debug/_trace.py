"""Lists the ops that run on sharded tensors. Dispatch is only wrapped while a trace is open."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from shardplug import format_table
from shardplug._callers import users_frame
from shardplug._collectives import counting
from shardplug._plugins.registry import registry
from shardplug._plugins.spellings import op_name
from shardplug._plugins.table import Implementation
from shardplug._tensor import attributes
from shardplug._tensor.calls import tensors_in
from shardplug._tensor.guards import GuardedTensor
from shardplug._tensor.partial import PartialTensor
from shardplug._tensor.sharded import ShardedTensor, layout_of
from shardplug._torch import as_local


@dataclass
class Step:
    """One op, or another call that communicated. It holds no tensor."""

    op: str
    where: str
    """The file and line of the nearest caller outside torch and shardplug."""
    plugin: str | None = None
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    collectives: list[tuple[str, int]] = field(default_factory=list)
    """The kind of each and the bytes that this rank put in, those of `steps` included."""
    steps: list["Step"] = field(default_factory=list)
    """The ops that its implementation called."""
    error: str | None = None


@dataclass(repr=False)
class Trace:
    """What this rank ran, in order. It prints as a table."""

    steps: list[Step] = field(default_factory=list)

    def table(self, depth: int = 1) -> str:
        """A row for each step, and down to `depth` for the ops that implementations called."""
        rows = [["OP", "PLUGIN", "IN", "OUT", "COLLECTIVES", "LINE"], *_rows(self.steps, depth, "")]
        total = _summary([each for step in self.steps for each in step.collectives])
        return "\n".join([format_table(rows), f"in all: {total or 'no collectives'}"])

    def __repr__(self) -> str:
        return self.table()


@contextmanager
def trace() -> Iterator[Trace]:
    """Record each op on sharded or partial tensors: who served it, its layouts and collectives.

    It sends nothing, so one rank may trace alone.
    """
    result = Trace()
    if not traces:
        _install()
    traces.append(result)
    try:
        yield result
    finally:
        traces[:] = [other for other in traces if other is not result]
        if not traces:
            _undo.close()


class _Open(threading.local):
    def __init__(self) -> None:
        self.steps: list[Step] = []
        #: The function being dispatched, until an implementation starts on it.
        self.func: Any = None
        #: The last step that is not an op, and the call and place that it stands for.
        self.loose: tuple[Step, tuple[int, int]] | None = None


#: The open ones.
traces: list[Trace] = []
_undo = ExitStack()
_open = _Open()


def _install() -> None:
    for kind in (ShardedTensor, GuardedTensor, PartialTensor):
        original = vars(kind)["__torch_function__"]
        kind.__torch_function__ = _recording(original)  # type: ignore[method-assign]
        _undo.callback(setattr, kind, "__torch_function__", original)
    _undo.enter_context(registry.intercepting(_naming))
    counting.active.append(listener := _Listener())
    _undo.callback(counting.active.remove, listener)


def _recording(original: Any) -> Any:
    def record(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        dispatch = original.__get__(None, cls)
        return _as_step(func, (args, kwargs), lambda: dispatch(func, types, args, kwargs))

    return classmethod(record)


def _as_step(func: Any, operands: Any, call: Callable[[], Any]) -> Any:
    if _open.func is func:  # dispatched again, with sums taken or without `out=`
        return call()
    step = Step(op_name(func), _caller()[0], inputs=_layouts(operands))
    before, _open.func = _open.func, func
    _open.steps.append(step)
    try:
        result = call()
        step.outputs = _layouts(result)
        return result
    except Exception as error:
        step.error = type(error).__name__
        raise
    finally:
        _open.func = before
        _open.steps.pop()
        if step.plugin or step.collectives or step.steps or not attributes.handler_for(func):
            _add(step)


def _naming(func: Any, found: tuple[Implementation, ...]) -> tuple[Implementation, ...]:
    def named(implementation: Implementation) -> Implementation:
        def serve(*call: Any) -> Any:
            step, _open.func = _open.steps[-1], None
            step.plugin = implementation.plugin
            if (result := implementation.call(*call)) is NotImplemented:
                step.plugin = None
            _open.func = func
            return result

        def call(types: Any, args: Any, kwargs: Any, group: Any) -> Any:
            return _as_step(func, (args, kwargs), lambda: serve(types, args, kwargs, group))

        return replace(implementation, call=call)

    def last(*_: Any) -> Any:
        if _open.steps and _open.func is func:
            _open.steps[-1].plugin = "(fallback)"
        return NotImplemented

    # The core answers attributes itself, so they never reach the fallback.
    tail = () if attributes.handler_for(func) else (Implementation(None, "", 0, last),)
    return (*map(named, found), *tail)


class _Listener(counting.CollectiveCount):
    def _add(self, kind: str | None, nbytes: int) -> None:
        if kind is None:
            return
        for step in _open.steps or [_loose_step()]:
            step.collectives.append((kind, nbytes))


def _loose_step() -> Step:
    """The step for a collective outside any op, as in `full_tensor` or a backward pass."""
    where, called, place = _caller()
    if _open.loose and _open.loose[1] == place:
        step = _open.loose[0]
        if step.where == where and all(t.steps and t.steps[-1] is step for t in traces):
            return step
    _add(step := Step(called, where))
    _open.loose = step, place
    return step


def _add(step: Step) -> None:
    for owner in _open.steps[-1:] or traces:
        owner.steps.append(step)


def _caller() -> tuple[str, str, tuple[int, int]]:
    """The user's line, the name of what it called, and what tells that call from its neighbours."""
    frame, called = users_frame()
    # An accelerator's backward pass runs in a thread that has no frame of the user's.
    where = f"{frame.f_code.co_filename}:{frame.f_lineno}"
    return where, called.f_code.co_qualname, (id(frame), frame.f_lasti)


def _layouts(value: Any) -> list[str]:
    return [_layout(x) for x in tensors_in(value)]


def _layout(x: Tensor) -> str:
    if layout := layout_of(x):
        cut = f"dim {layout.dim}" if layout.split else "grid" if layout.shape else "on one rank"
        return f"{list(layout.shape)} {cut}"
    if isinstance(x, PartialTensor):
        with as_local():
            return f"{list(x.shape)}{' partial' * x.is_pending}"
    return "nested" if x.is_nested else str(list(x.shape))


def _rows(steps: list[Step], depth: int, indent: str) -> Iterator[list[str]]:
    for step in steps if depth > 0 else ():
        cells = [
            indent + step.op.replace("torch.nn.functional.", "F.").removeprefix("torch."),
            step.plugin,
            _few(step.inputs),
            f"raised {step.error}" if step.error else _few(step.outputs),
            _summary(step.collectives),
            step.where.rpartition("/")[2],
        ]
        yield [cell or "-" for cell in cells]
        yield from _rows(step.steps, depth - 1, indent + "  ")


def _few(layouts: list[str]) -> str:
    return "; ".join(layouts if len(layouts) <= 4 else [*layouts[:3], f"{len(layouts) - 3} more"])


def _summary(collectives: list[tuple[str, int]]) -> str:
    return ", ".join(
        f"{f'{calls} x ' * (calls > 1)}{kind} {sum(n for k, n in collectives if k == kind):,} B"
        for kind, calls in Counter(kind for kind, _ in collectives).items()
    )
