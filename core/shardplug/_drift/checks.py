"""When to make a spot check. That follows from counts which all ranks share, never from a clock.

| What is compared | When |
|---|---|
| A plain operand of a sharded op | The first and the last in each call of a sharded root |
| | The first after each backward pass or optimizer step |
| | In an op's first uses, and then ever more rarely |
| A plain gradient that enters sharded work | The first in each backward pass |
| New plain parameters | At the next call of their root, or the next backward pass |
"""

import atexit
import functools
import itertools
import os
import threading
import traceback
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardplug import _torch
from shardplug._collectives.group import Group
from shardplug._drift import fingerprint, parameters, report
from shardplug._drift.parameters import KnownParameters
from shardplug._plugins.registry import registry
from shardplug._plugins.spellings import op_name

KNOWN = "_shardplug_parameters"
"""The attribute in which a sharded root has its `KnownParameters`."""

_FIRST_USES = 4
_LONGEST_GAP = 1009  # a prime, so that it falls on another op in each turn of a loop
# On an accelerator, the host reads a check's result only after this many later ones were sent.
_UNREAD = 2


@dataclass(eq=False)
class RootCall:
    """A call of a sharded root module that has not returned yet."""

    root: nn.Module
    handling: BaseException | None
    """The exception that its caller was handling, if any."""
    generators: dict["SpotChecks", int] = field(default_factory=dict)
    """For each group that it has used, the state of the generators when it first did."""
    latest: dict["SpotChecks", tuple["Use", Any]] = field(default_factory=dict)
    """For each such group, the plain operand that came last."""


@dataclass(frozen=True)
class Use:
    """An op that takes plain operands beside sharded ones."""

    op: Any
    device: torch.device
    plain_in: Callable[[Any], Sequence[Tensor]]
    """Finds the plain operands in its arguments."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls: list[RootCall] = []
        self.depth = 0
        """How many implementations are running. The ops that they call may differ by rank."""


this_thread = _Thread()


class SpotChecks:
    """The spot checks of one group. A rank makes none until it does sharded work in the group."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.reset()
        _all.add(self)
        _listen_to_optimizers()

    def reset(self) -> None:
        """Start counting again, as a new program would."""
        self.has_local_data = False
        """Whether the program has joined data that differs by rank, and so may seed by rank."""
        self._uses: dict[Any, list[int]] = {}  # for each op, its uses and the next to check
        self._unread: deque[tuple[Tensor, Callable[[], None], list[nn.Module]]] = deque()
        self._due = False
        self._root_called = False  # since the last backward pass
        self._steps = 0
        self._backward = -1
        self._roots: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count()

    def add_root(self, root: nn.Module) -> None:
        """Look out for new parameters in this module. All ranks add the same roots in one order."""
        if root not in self._roots:
            self._roots[root] = next(self._numbers)

    def operands(self, use: Use, first: Any, arguments: Any) -> None:
        """Hear of a sharded op with plain operands. `first` is the first argument that has one."""
        if this_thread.depth or _torch.backward_id() >= 0:
            return
        counts = self._uses.get(use.op) or self._uses.setdefault(use.op, [0, 1])
        counts[0] += 1
        is_data = type(first) is not nn.Parameter
        calls, roots = this_thread.calls, []
        if calls:
            call = calls[-1]
            if self not in call.generators:
                call.generators[self] = _generators(use.device)
                self.add_root(call.root)
                self._due, self._root_called, roots = True, True, [call.root]
            if is_data:
                call.latest[self] = use, first
        if counts[0] >= counts[1]:
            counts[1] += 1 if counts[0] < _FIRST_USES else min(counts[0] // 2, _LONGEST_GAP)
        elif not (roots or (self._due and is_data)):
            return
        self._due &= not is_data
        self._check("op", op_name(use.op), use.plain_in(arguments), use.device, roots)

    def returned(self, call: RootCall) -> None:
        """Check the end of a root's call, by which dropout has had its effect."""
        if self not in call.latest:
            return
        use, operand = call.latest[self]
        drew = _generators(use.device) != call.generators[self] and not self.has_local_data
        place = f"the last {op_name(use.op)} in {type(call.root).__name__}"
        self._check("return", place, use.plain_in([operand]), use.device, [], drew)

    def gradient(self, grad: Tensor) -> None:
        """Hear of a plain gradient that enters sharded work."""
        if (backward := _torch.backward_id()) > self._backward:
            # A wrapper such as PEFT's calls the root's `forward`, which runs none of its hooks.
            roots = [] if self._root_called else list(self._roots)
            self._backward, self._due, self._root_called = backward, True, False
            self._check("backward", "the start of a backward pass", [grad], grad.device, roots)

    def stepping(self) -> None:
        """Hear of an optimizer step on the group's shards."""
        self.read()
        self._steps += 1
        self._due = True

    def read(self, leave: int = 0) -> None:
        """Wait for the checks that an accelerator is making, except for the last few."""
        while len(self._unread) > leave:
            reports, wait, roots = self._unread.popleft()
            wait()
            self._judge(reports, roots)

    def _check(
        self,
        stage: str,
        place: str,
        tensors: Sequence[Tensor],
        device: torch.device,
        roots: list[nn.Module],
        drew: bool = False,
    ) -> None:
        if device.type == "meta" or _torch.transforming() or self.group.health.broken:
            return
        with _torch.unobserved():
            tensors = list(filter(fingerprint.can_read, tensors))[: report.MOST_TENSORS]
            facts = report.Facts(
                stage,
                place[-100:].encode("ascii", "replace").decode(),
                [f"{x.dtype} {list(x.shape)}"[:80] for x in tensors],
                self._steps,
                zlib.crc32(repr(registry.fingerprint()).encode()),
                _generators(device),
                torch.initial_seed() if drew else None,
                any(vars(root)[KNOWN].new_ones(root) for root in roots),
            )
            reports = self.group._share(report.packed(facts, tensors, device))
            reports = reports.to("cpu", non_blocking=True)
            if (wait := _queued(device)) is None:
                self._judge(reports, roots)
                return
            self._unread.append((reports, wait, roots))
            _read_at_exit()
            self.read(leave=_UNREAD)

    def _judge(self, reports: Tensor, roots: list[nn.Module]) -> None:
        if report.judge(reports.numpy().tobytes(), self.group):
            known: dict[nn.Module, KnownParameters] = {root: vars(root)[KNOWN] for root in roots}
            new = {self._roots[root]: each.new_ones(root) for root, each in known.items()}
            parameters.compare(new, self.group)
            for root, each in known.items():
                each.accept_all(root)


def read_all() -> None:
    """Raise any drift that an accelerator has found and the host has not heard of yet."""
    for checks in list(_all):
        checks.read()


def reset_all() -> None:
    """Make every group check as it does at the start of a program."""
    for checks in list(_all):
        checks.reset()


def _queued(device: torch.device) -> Callable[[], None] | None:
    """A function that waits for the work that a device has been given so far. None for the CPU."""
    if device.type == "cpu":
        return None
    return torch.accelerator.current_stream(device).record_event().synchronize


def _generators(device: torch.device) -> int:
    """A checksum of the states of the CPU's generator and the device's."""
    states = [torch.get_rng_state()]
    if device.type not in ("cpu", "meta"):
        states.append(torch.get_device_module(device).get_rng_state(device))
    with _torch.unobserved():
        return sum(zlib.crc32(state.numpy().data) for state in states)


@functools.cache
def _listen_to_optimizers() -> None:
    def before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        tensors = (x for group in optimizer.param_groups for x in group["params"])
        groups = {layout.group for x in tensors if (layout := getattr(x, "_layout", None))}
        for checks in list(_all):
            if checks.group in groups:
                checks.stepping()
            else:
                checks.read()

    register_optimizer_step_pre_hook(before_step)


@functools.cache
def _read_at_exit() -> None:
    def read_or_fail() -> None:
        try:
            read_all()
        except Exception:
            traceback.print_exc()
            os._exit(1)  # an exit handler's exception would leave the status at 0

    atexit.register(read_or_fail)


_all: weakref.WeakSet[SpotChecks] = weakref.WeakSet()
