"""When to make a spot check. That follows from counts which all ranks share, never from a clock.

A *root* is a module that was given to `shard_module`.

| What is compared | When |
|---|---|
| A plain operand of a sharded op | The first and the last in each call of a sharded root |
| | The first after each backward pass or optimizer step |
| | In an op's first uses, and then ever more rarely |
| A plain gradient that enters sharded work | The first in each backward pass |
| New plain parameters | At the next call of their root, or the next backward pass |
| Plain indices on an accelerator | All of them, by a digest that goes with the next check |
| The count of collectives | Where an activation checkpoint stops recomputing |
"""

import atexit
import functools
import itertools
import os
import sys
import threading
import traceback
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardplug import _streams, _torch
from shardplug._collectives.group import Group
from shardplug._drift import fingerprint, parameters, report
from shardplug._drift.fingerprint import checksum
from shardplug._drift.parameters import KnownParameters
from shardplug._plugins.registry import registry
from shardplug._plugins.spellings import op_name
from shardplug.errors import MismatchError

KNOWN = "_shardplug_parameters"
"""The attribute in which a sharded root has its `KnownParameters`."""

_FIRST_USES = 4  # of each op, which are all checked
_LONGEST_GAP = 1009  # uses between checks; as a prime, it hits another place in a loop each time
# To save Python's time, only every 32nd op is counted in the middle of a root's call. The last few
# all are, going by the length of the previous call.
_STRIDE = 32
_LAST_OPS = 3
_IDLE_CALLS = 16  # between searches for new parameters, while nothing suggests that there are any
# On an accelerator, the host reads a check's result only after this many later ones were sent.
_UNREAD = 2
_UNREAD_BEHIND_BACKWARD = 8  # more, as the device may be a whole pass away from those of clipping


@dataclass(eq=False)
class RootCall:
    """A call of a sharded root module that has not returned yet."""

    root: nn.Module
    handling: BaseException | None
    """The exception that its caller was handling, if any."""
    progress: dict["SpotChecks", "_Progress"] = field(default_factory=dict)
    """What it has done so far in each group that it has used."""


@dataclass
class _Progress:
    """What a call of a root has done in one group."""

    history: "_History"
    generators: int
    """A checksum of the random generators' states at its first op."""
    ops: int = 0
    """How many of its ops had plain operands."""
    latest: tuple["Watcher", Any] | None = None
    """Its last op on plain data, with that operand, which is checked when the call returns."""


@dataclass
class _History:
    """What a group knows of a root's earlier calls."""

    number: int
    calls: int = 0
    ops: int = 0
    generators: int | None = None
    """A checksum of the random generators' states at the end of the last call."""


class Watcher(NamedTuple):
    """Tells the spot checks of the calls of one op that have plain operands in the same places."""

    checks: "SpotChecks"
    op: Any
    device: torch.device
    plain_in: Callable[[Any], Sequence[Tensor]]
    """Finds the plain operands in some arguments."""
    places: Sequence[int]

    @property
    def skip(self) -> list[int]:
        return self.checks.skip

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        values = (*args, *kwargs.values())
        self.checks.note_use(self, [values[at] for at in self.places])


class _Unread(NamedTuple):
    """A check whose reports are on their way from an accelerator to the host."""

    reports: Tensor
    wait: Callable[[], None]
    device: torch.device
    roots: list[nn.Module]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls: list[RootCall] = []
        self.running: list[Any] = []
        """The op calls being served. The ops that their implementations call may differ by rank."""


this_thread = _Thread()


class SpotChecks:
    """The spot checks of one group. A rank makes none until it does sharded work in the group."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.skip = [0]
        """How many of the next ops are not counted. It is a list so that C can count it down."""
        self._checksums = report.Checksums(group)
        self.reset()
        _all.add(self)
        _listen_to_optimizers()

    def reset(self) -> None:
        """Start counting again, as a new program would."""
        self.has_local_data = False
        """Whether the program has joined data that differs by rank, and so may seed by rank."""
        self._uses: dict[Any, list[int]] = {}  # for each op, its uses and the next to check
        self._unread: deque[_Unread] = deque()
        # How many checks of ops have followed a backward pass, or None once a root has returned.
        self._behind_backward: int | None = None
        self._digests: dict[torch.device, Tensor] = {}  # of the indices since the last check
        self._due = False  # whether the next op on plain data, and not on a parameter, is checked
        self.skip[0] = 0
        self._root_called = False  # whether one ran with gradients since the last backward pass
        self._searching = True  # whether this rank looks for new parameters in its next check
        self._steps = 0  # of optimizers
        self._backward = -1  # the id of the last backward pass that was checked
        self._roots: weakref.WeakKeyDictionary[nn.Module, _History] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count()

    def watch(self, root: nn.Module, exempt: Iterable[str] = ()) -> None:
        """Check each call of `root` from now on, and any plain parameter that it gets later.

        Its present parameters are taken to be equal on all ranks. Those whose paths are in `exempt`
        may differ by rank, even after they are replaced. Every rank makes the same call.
        """
        if KNOWN in vars(root):
            exempt = [*exempt, *vars(root)[KNOWN].exempt]
        else:
            root.register_forward_pre_hook(_before_forward)
            root.register_forward_hook(_after_forward, always_call=True)
            root.register_state_dict_pre_hook(_before_state_dict)
        known = vars(root)[KNOWN] = KnownParameters(exempt)
        known.accept_all(root)
        self._add_root(root)

    def _add_root(self, root: nn.Module) -> None:
        """Look out for new parameters in this module. All ranks add the same roots in one order."""
        if root not in self._roots:
            self._roots[root] = _History(next(self._numbers))

    def note_op(self, op: Any, operands: Sequence[Tensor], device: torch.device) -> None:
        """Count work that bypasses dispatch as one use of `op`, with these plain operands."""
        if operands:
            self.note_use(Watcher(self, op, device, list, ()), operands)

    def note_indices(self, indices: Tensor) -> None:
        """Have the next check on their device compare these plain integers exactly."""
        if _streams.is_capturing(device := indices.device) or _torch.in_transform():
            return
        with _torch.without_modes():
            if fingerprint.can_read(indices):
                self._digests[device] = fingerprint.digest(indices, self._digests.get(device))

    def note_use(self, use: Watcher, arguments: Sequence[Any]) -> None:
        """Count a sharded op, and check it if that is due. `arguments` hold its plain operands."""
        if self.skip[0]:
            self.skip[0] -= 1
            return
        if this_thread.running or _torch.backward_id() >= 0 or _streams.is_capturing(use.device):
            return
        first = arguments[0]
        counts = self._uses.get(use.op) or self._uses.setdefault(use.op, [0, 1])
        counts[0] += 1
        is_data = type(first) is not nn.Parameter
        calls, roots, is_first = this_thread.calls, [], False
        if calls:
            call = calls[-1]
            if is_first := self not in call.progress:
                roots = self._start(call, use.device)
            progress = call.progress[self]
            if is_data:
                progress.latest = use, first
            left = progress.history.ops - progress.ops - _LAST_OPS
            self.skip[0] = 0 if self._due and not is_data else max(0, min(_STRIDE - 1, left))
            progress.ops += 1 + self.skip[0]
        if counts[0] >= counts[1]:
            counts[1] += 1 if counts[0] < _FIRST_USES else min(counts[0] // 2, _LONGEST_GAP)
        elif not (is_first or (self._due and is_data)):
            return
        self._due &= not is_data
        self._check("op", lambda: op_name(use.op), use.plain_in(arguments), use.device, roots)

    def _start(self, call: RootCall, device: torch.device) -> list[nn.Module]:
        """Begin to follow a call. Returns its root, to be searched for new parameters."""
        self._add_root(call.root)
        history, generators = self._roots[call.root], _generators(device)
        call.progress[self] = _Progress(history, generators)
        self._due, self._root_called = True, torch.is_grad_enabled()
        history.calls += 1
        # A search costs 1% of a decoded token. So it is mostly skipped in inference, unless random
        # values were drawn, as they are for most new parameters that could differ.
        idle = generators == history.generators and not torch.is_grad_enabled()
        self._searching = not idle or history.calls % _IDLE_CALLS == 0
        return [call.root]

    def returned(self, call: RootCall, error: BaseException | None) -> None:
        """Check the end of a root's call, by which dropout has had its effect."""
        progress, unused, self.skip[0] = call.progress[self], self.skip[0], 0
        if error is not None:
            self.group.report_error(error)  # if the others did not fail, they must not wait
            return
        progress.history.ops = progress.ops - unused
        if progress.latest is None:
            return
        use, operand = progress.latest
        generators = progress.history.generators = _generators(use.device)
        drew = generators != progress.generators and not self.has_local_data

        def place() -> str:
            return f"the last {op_name(use.op)} in {type(call.root).__name__}"

        self._check("return", place, use.plain_in([operand]), use.device, [], drew)

    def gradient(self, grad: Tensor) -> None:
        """Check the first plain gradient that enters sharded work in each backward pass."""
        if (backward := _torch.backward_id()) > self._backward:
            # A wrapper such as PEFT's calls the root's `forward`, which runs none of its hooks.
            roots = [] if self._root_called else list(self._roots)
            self._backward, self._due, self._root_called = backward, True, False
            self._searching = True
            place = functools.partial(str, "the start of a backward pass")
            self._check("backward", place, [grad], grad.device, roots)

    def recomputed(self) -> None:
        """Check that a checkpoint stopped recomputing after the same collective on all ranks."""
        health = self.group.health
        if health.broken or _torch.is_recording():
            return
        with _torch.without_modes():
            if not self._checksums.agree(("recomputed", health.turn), (), sure=True):
                self.group.give_up(
                    "the ranks stopped recomputing a checkpoint at different places. Inside one, "
                    "every rank must run the same ops"
                )

    def stepping(self) -> None:
        """Count an optimizer step on the group's shards."""
        self.read_before_step()
        self._steps += 1
        self._due = True

    def read_before_step(self) -> None:
        """Read the checks of the passes that made the gradients, before any weight changes.

        Later ones, as in clipping, stay unread. To wait for those would empty the device's queue.
        """
        self.read(leave=self._behind_backward or 0)

    def read(self, leave: int = 0) -> None:
        """Wait for the checks that an accelerator is making, except for the last few."""
        while len(self._unread) > leave and not _streams.is_capturing(self._unread[0].device):
            check = self._unread.popleft()
            check.wait()
            self._judge(check.reports, check.roots)

    def _check(
        self,
        stage: str,
        place: Callable[[], str],
        tensors: Sequence[Tensor],
        device: torch.device,
        roots: list[nn.Module],
        drew: bool = False,
    ) -> None:
        """Compare the tensors, and look for new parameters in `roots`. It is a collective."""
        if device.type == "meta" or _torch.in_transform() or self.group.health.broken:
            return
        if _streams.is_capturing(device):
            return
        deferred = _streams.is_asynchronous(device)
        new = self._searching and any(vars(root)[KNOWN].new_ones(root) for root in roots)
        seed = torch.initial_seed() if drew else None
        with _torch.without_modes():
            tensors = list(filter(fingerprint.can_read, tensors))[: report.MOST_TENSORS]
            brief = stage, self._steps, _plugins(), seed
            if not deferred and self._checksums.agree(brief, tensors, sure=not new):
                return
            facts = report.Facts(
                stage,
                place()[-100:].encode("ascii", "replace").decode(),
                [f"{x.dtype} {list(x.shape)}"[:80] for x in tensors],
                self._steps,
                _plugins(),
                _generators(device),
                seed,
                new,
            )
            digest = self._digests.pop(device, None)
            copies = report.packed(facts, digest, tensors, device).repeat(self.group.size)
            self.group._share(reports := torch.empty_like(copies), copies)
            reports = reports.to("cpu", non_blocking=True)
            if not deferred:
                self._judge(reports, roots)
                return
            if stage == "op" and self._behind_backward is not None:
                self._behind_backward += 1
            else:
                self._behind_backward = 0 if stage == "backward" else None
            self._unread.append(_Unread(reports, _streams.queued(device), device, roots))
            _read_at_exit()
            self.read(leave=_UNREAD + min(self._behind_backward or 0, _UNREAD_BEHIND_BACKWARD))

    def _judge(self, reports: Tensor, roots: list[nn.Module]) -> None:
        try:
            has_new_parameters = report.judge(reports.numpy().tobytes(), self.group)
        except MismatchError as error:
            error.ranks = tuple(self.group.ranks)
            self._unread.clear()  # or the same fault would be raised again
            self._digests.clear()
            raise
        if has_new_parameters:
            known: dict[nn.Module, KnownParameters] = {root: vars(root)[KNOWN] for root in roots}
            new = {self._roots[root].number: each.new_ones(root) for root, each in known.items()}
            parameters.compare(new, self.group)
            for root, each in known.items():
                each.accept_all(root)


def _before_forward(root: nn.Module, args: object) -> None:
    this_thread.calls.append(RootCall(root, sys.exception()))


def _after_forward(root: nn.Module, args: object, output: object) -> None:
    calls = this_thread.calls
    if not calls or calls[-1].root is not root:  # a hook raised before `_before_forward` ran
        return
    call = calls.pop()
    error = sys.exception()
    for checks in call.progress:
        checks.returned(call, None if error is call.handling else error)


def _before_state_dict(root: nn.Module, prefix: str, keep_vars: bool) -> None:
    read_all()


def read_all() -> None:
    """Raise any drift that an accelerator has found and the host has not heard of yet."""
    for checks in list(_all):
        checks.read()


def _generators(device: torch.device) -> int:
    """A checksum of the states of the CPU's generator and the device's."""
    states = [torch.get_rng_state()]
    if _streams.is_asynchronous(device):
        states.append(torch.get_device_module(device).get_rng_state(device))
    return zlib.crc32(" ".join(map(checksum, states)).encode())


@functools.cache
def _plugins() -> int:
    return zlib.crc32(repr(registry.table().fingerprint).encode())


@functools.cache
def _listen_to_optimizers() -> None:
    def before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        tensors = (x for group in optimizer.param_groups for x in group["params"])
        layouts = {getattr(x, "_layout", None) for x in tensors}
        groups = {group for layout in layouts if layout for group in layout.groups}
        for checks in list(_all):
            if checks.group in groups:
                checks.stepping()
            else:
                checks.read_before_step()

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


registry.on_change(_plugins.cache_clear)
_all: weakref.WeakSet[SpotChecks] = weakref.WeakSet()
