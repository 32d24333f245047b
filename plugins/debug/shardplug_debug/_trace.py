"""Lists the ops that run on sharded tensors, and the collectives that each one causes."""

import inspect
import itertools
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from shardplug import Call, Group, Observer, format_table, layout_of, op_name, pending_groups
from shardplug.rules import tensors_in
from shardplug_debug._axes import over
from shardplug_debug._places import is_ours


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
    axes: list[tuple[int, ...]] = field(default_factory=list)
    """For each of the `collectives`, the global ranks of its group."""


@dataclass(repr=False)
class Trace:
    """What this rank ran, in order. It prints as a table."""

    steps: list[Step] = field(default_factory=list)

    def table(self, depth: int = 1) -> str:
        """A row for each step, and down to `depth` for the ops that implementations called."""
        rows = [["OP", "PLUGIN", "IN", "OUT", "COLLECTIVES", "LINE"], *_rows(self.steps, depth, "")]
        return f"{format_table(rows)}\nin all: {_summary(self.steps) or 'no collectives'}"

    def __repr__(self) -> str:
        return self.table()


@contextmanager
def trace() -> Iterator[Trace]:
    """Record each op on sharded or partial tensors: who served it, its layouts and collectives.

    It sends nothing, so one rank may trace alone.
    """
    result = Trace()
    with _Recorder(result):
        yield result


class _Running(threading.local):
    def __init__(self) -> None:
        #: The calls that have not returned in this thread, outermost first, each with its step.
        self.calls: list[tuple[Call, Step]] = []


class _Recorder(Observer):
    """Adds a step to a trace for each call that it hears of."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self._running = trace, _Running()
        #: The last step that stands for no op, and the place in the user's code that caused it.
        self._outside: tuple[Step, object] | None = None

    def call(self, call: Call, proceed: Callable[[], Any]) -> Any:
        running = self._running.calls
        outer, step = running[-1] if running else (None, None)
        # Dispatch starts a call again once it has taken its pending sums or removed its `out=`.
        again = outer and outer.func is call.func and not (outer.served_by or outer.fell_back)
        if step is None or not again:
            step = Step(
                op_name(call.func), _caller()[0], inputs=layouts_in((call.args, call.kwargs))
            )
        running.append((call, step))
        try:
            result = proceed()
            step.outputs = layouts_in(result)
            return result
        except Exception as error:
            step.error = type(error).__name__
            raise
        finally:
            running.pop()
            if call.served_by:
                step.plugin = call.served_by.plugin + " (on one axis)" * call.fell_back
            elif call.fell_back:
                step.plugin = "(fallback)"
            if not again and (call.is_op or step.plugin or step.collectives or step.steps):
                (running[-1][1] if running else self._trace).steps.append(step)

    def collective(self, group: Group, kind: str | None, nbytes: int) -> None:
        if kind is not None:
            steps = {id(step): step for _, step in self._running.calls}
            for step in steps.values() or [self._step_outside_ops()]:
                step.collectives.append((kind, nbytes))
                step.axes.append(group.ranks)

    def _step_outside_ops(self) -> Step:
        """The step for a collective in `full_tensor`, a backward pass or the like."""
        where, called, place = _caller()
        steps = self._trace.steps
        if not (self._outside and self._outside[1] == place and steps[-1] is self._outside[0]):
            steps.append(Step(called, where))
            self._outside = steps[-1], place
        return steps[-1]


def _caller() -> tuple[str, str, object]:
    """The user's line, the name of what it called, and a key that is this very call's alone."""
    # An accelerator's backward pass runs in a thread that has no frame of the user's.
    stack = traceback.walk_stack(inspect.currentframe())
    for (called, _), (frame, line) in itertools.pairwise(stack):  # noqa: B007
        if not is_ours(frame):
            break
    where = f"{frame.f_code.co_filename}:{line}"
    return where, called.f_code.co_qualname, (where, id(frame), frame.f_lasti)


def layouts_in(value: Any) -> list[str]:
    return [_layout(x) for x in tensors_in(value)]


def _layout(x: Tensor) -> str:
    parts = []
    if (layout := layout_of(x)) and layout.cuts:
        parts = [f"dim {dim}{over(split.group.ranks)}" for dim, split in layout.cuts]
    elif layout:
        parts = [("grid" if layout.shape else "on one rank") + over(layout.group.ranks)]
    parts += [f"partial{over(axis.ranks)}" for axis in pending_groups(x)]
    if not parts and x.is_nested:
        return "nested"
    return f"{list(layout.shape if layout else x.shape)} {', '.join(parts)}".rstrip()


def _rows(steps: list[Step], depth: int, indent: str) -> Iterator[list[str]]:
    for step in steps if depth > 0 else ():
        cells = [
            indent + step.op.replace("torch.nn.functional.", "F.").removeprefix("torch."),
            step.plugin,
            _few(step.inputs),
            f"raised {step.error}" if step.error else _few(step.outputs),
            _summary([step]),
            step.where.rpartition("/")[2],
        ]
        yield [cell or "-" for cell in cells]
        yield from _rows(step.steps, depth - 1, indent + "  ")


def _few(layouts: list[str]) -> str:
    return "; ".join(layouts if len(layouts) <= 4 else [*layouts[:3], f"{len(layouts) - 3} more"])


def _summary(steps: list[Step]) -> str:
    sizes = defaultdict[tuple[str, str], list[int]](list)
    for step in steps:
        # A step that was pickled before it had `axes` still prints.
        axes = map(over, step.axes) if hasattr(step, "axes") else itertools.repeat("")
        for (kind, nbytes), axis in zip(step.collectives, axes, strict=False):
            sizes[kind, axis].append(nbytes)
    return ", ".join(
        f"{f'{len(each)} x ' * (len(each) > 1)}{kind} {sum(each):,} B{axis}"
        for (kind, axis), each in sizes.items()
    )
