"""What the host gives the device to do, and when it waits for it.

Work runs at once, so there is no real queue. This keeps the accounts that a queue would make
matter: waits, assertions that the host has not heard of yet, and graphs.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType

import torch

_NOT_THE_CAUSE = tuple(f"{Path(file).parent}/" for file in (torch.__file__, __file__))


@dataclass(frozen=True)
class Wait:
    """One time that the host would have waited for a GPU."""

    reason: str
    place: str
    """The innermost line outside torch, as "folder/file.py:12"."""
    stack: tuple[str, ...] = field(repr=False, compare=False)
    """That line and its callers."""


@dataclass(frozen=True)
class Collective:
    """One call of the device's backend."""

    kind: str
    dtype: torch.dtype
    bytes: int
    """The size of this rank's input."""


@dataclass(eq=False)
class Activity:
    """What the device did within `record()`, on any thread."""

    waits: list[Wait] = field(default_factory=list)
    collectives: list[Collective] = field(default_factory=list)
    kernels: Counter[str] = field(default_factory=Counter)
    """The launches of each ATen op. Views and allocations launch nothing."""
    largest: int = 0
    """The bytes of the largest tensor that was allocated."""


class Graph:
    """The device's work within `capture()`."""

    def __init__(self) -> None:
        self.steps: list[Callable[[], object]] = []
        self.overwritten: list[tuple[torch.Tensor, torch.Tensor]] = []

    def replay(self) -> None:
        """Do the work again on the same memory, with none of the Python that asked for it."""
        for step in self.steps:
            step()


records: list[Activity] = []
capturing: list[Graph] = []
launches = 0
_failed: list[str] = []


@contextmanager
def record() -> Iterator[Activity]:
    """Collect the waits, collectives and kernels of a block. Blocks may be nested."""
    records.append(activity := Activity())
    try:
        yield activity
    finally:
        records.remove(activity)


@contextmanager
def capture() -> Iterator[Graph]:
    """Record a block as `torch.cuda.graph` does, so any wait in it raises.

    As on a GPU, the block's writes take effect only in a replay.
    """
    capturing.append(graph := Graph())
    try:
        yield graph
    finally:
        capturing.remove(graph)
        with torch.inference_mode():
            while graph.overwritten:
                torch.Tensor.copy_(*graph.overwritten.pop())


def before_writing(memory: list[torch.Tensor]) -> None:
    """Keep the values that the end of a capture puts back."""
    for graph in capturing:
        graph.overwritten += [(x.detach(), x.clone()) for x in memory]  # a kernel may resize `x`


def launch(name: str) -> None:
    global launches
    launches += 1
    for activity in records:
        activity.kernels[name] += 1


def wait(reason: str) -> None:
    """Count a wait, which is also when the host hears of a failed assertion."""
    refuse_in_capture(f"a wait for the device ({reason})")
    if records:
        stack = _stack()
        for activity in records:
            activity.waits.append(Wait(reason, stack[0], stack))
    raise_failure()


def refuse_in_capture(what: str) -> None:
    if capturing:
        raise RuntimeError(f"a graph cannot hold {what}, but {_stack()[0]} asked for one")


def fail(message: str) -> None:
    """Fail an assertion on the device. The host goes on until it next waits."""
    _failed.append(f"{message} (launched at {_stack()[0]})")


def raise_failure() -> None:
    """Raise the first failed assertion. Unlike a GPU, the device can then be used again."""
    if _failed:
        message = _failed[0]
        _failed.clear()
        raise torch.AcceleratorError(f"sim error: device-side assert triggered: {message}")


def _stack() -> tuple[str, ...]:
    places = []
    frame: FrameType | None = sys._getframe()
    while frame:
        if not (file := frame.f_code.co_filename).startswith(_NOT_THE_CAUSE):
            places.append(f"{'/'.join(file.split('/')[-2:])}:{frame.f_lineno}")
        frame = frame.f_back
    return tuple(places) or ("torch's backward pass",)
