"""Runs one sample on the ranks, and sees to it that the implementation under test serves it."""

import contextlib
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import shardplug
from shardplug import Implementation
from shardplug.errors import CollectiveError, MeshError
from shardplug.rules import map_tensors, tensors_in
from shardplug_testing import sim
from shardplug_testing._asserts import assert_equals_dense, assert_raises_like_dense
from shardplug_testing._calls import Calls, sharded
from shardplug_testing._check import rounding, variants
from shardplug_testing._check.samples import UNINITIALISED, Sample, doubled, placed
from shardplug_testing._flaws import HALVES, Difference
from shardplug_testing._memory import Strides, writable
from shardplug_testing._sweep import Case

# Calls of a random op, from which its distribution is estimated. A simulated draw is much slower.
_DRAWS = {"cpu": 200, "sim": 40}
# Two runs of n draws from one distribution differ by more than this over the root of n about once
# in a million.
_KOLMOGOROV_LIMIT = 3.82
# Matches a flaw in the values that a call gives or writes, but not one in shapes or gradients.
_OF_VALUES = re.compile(r"(result|inputs)[^.]* differs from dense")
_GENERATORS = "it leaves the ranks' generators in different states"
_CHANGED = "it changed something before it returned NotImplemented, or around call_next"
_BY_LAYOUT = "its random values depend on the layout. With another layout's in place of dense's"


@dataclass
class Verdict:
    """What became of a sample's cases, up to the first that failed."""

    passed: int = 0
    refused: int = 0
    """How often the implementation raised NotImplementedError, which does not fail the check."""
    gathered: int = 0
    """How many of those that passed reached the implementation with all but one axis gathered."""
    unlike_dense: bool = False
    """Whether its random values differ from dense torch's, while meeting the other demands."""
    raised_alone: bool = False
    """Whether an invalid call raised on only some ranks, and so broke the group."""
    failed: int | None = None
    """The index of the case that failed."""
    flaw: str = ""


def run(plugin: str, number: int, sample: Sample, cases: Sequence[Case]) -> Verdict:
    """Try `cases` with the plugin's op of this number. Any error but a difference escapes."""
    with warnings.catch_warnings(action="ignore"), _Trial(plugin, number, sample) as trial:
        return trial.judge(cases)


def added_waits(plugin: str, number: int, sample: Sample, case: Case) -> list[str]:
    """Where a repeated call waits for the simulated accelerator, if it does more than dense."""
    with warnings.catch_warnings(action="ignore"), _Trial(plugin, number, sample) as trial:
        dense, ours = trial.waits((None,) * len(case)), trial.waits(case)
    is_more = trial.served[-1] and len(ours) > len(dense)
    return [f"{wait.reason} at {wait.place}" for wait in ours] if is_more else []


def prepare(plugin: str, number: int, like: Sample, tensors: Sequence[Tensor]) -> Sample | None:
    """A sample like another but on made-up tensors, if dense torch treats the two alike."""
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
        found = variants.studied(_implementation(plugin, number), like, tensors)
        return found if variants.rejected_alike(found, like) else None
    return None


def vary(plugin: str, number: int, sample: Sample, kinds: Sequence[str]) -> list[Sample]:
    """The sample's variants of these kinds."""
    with warnings.catch_warnings(action="ignore"):
        return variants.of(_implementation(plugin, number), sample, kinds)


def _implementation(name: str, number: int) -> Implementation:
    plugin = shardplug.op_table().plugins.get(name)
    if plugin is None or plugin.state != "loaded":
        reasons = [plugin.error] if plugin else []
        raise RuntimeError(f"the plugin {name!r} did not load on the ranks: {reasons}")
    return plugin.implementations[number]


class _Trial(shardplug.Observer):
    """Compares calls with dense torch, and notes which of them the implementation served."""

    def __init__(self, plugin: str, number: int, sample: Sample) -> None:
        self.op = op = _implementation(plugin, number)
        self.sample = replace(sample, inputs=placed(sample.inputs, sample.device, sample.on_host))
        #: The implementations of the same plugin, in the order in which they are tried.
        self.own = [x for x in shardplug.op_table().all_implementations if x.plugin == op.plugin]
        #: For each call so far, the dense one first: whether the implementation took it.
        self.served: list[bool] = []
        #: The places in `served` of the calls for which axes of a mesh were gathered.
        self.gathered: set[int] = set()
        #: The calls of the op that are in progress, outermost first.
        self.running: list[shardplug.Call] = []
        #: What `call_next` returned, if it was given the very tensors of the call in progress.
        self.deferred: list[Any] = []
        #: While this is set, dispatch does not try the implementation.
        self.absent = False
        #: For a random op, the case whose values the others must have, in place of dense's.
        self.reference: Case | None = None

    def call(self, call: shardplug.Call, proceed: Callable[[], Any]) -> Any:
        """Put the plugin before any that would override it or conflict with it."""
        if call.func not in self.op.spellings:
            return proceed()
        if self.running and self._is_passed_on(call, outer := self.running[-1]):
            result = proceed()
            given, passed = ([*map(id, tensors_in((c.args, c.kwargs)))] for c in (outer, call))
            self.deferred = [result] if given == passed else []
            return result
        own = [each for each in self.own if call.func in each.spellings]
        others = [x for x in call.implementations if self.op.plugin not in x.plugin.split(", ")]
        call.implementations = [x for x in own if not (self.absent and x is self.op)] + others
        self.running.append(call)
        only_deferred = False
        try:
            result = proceed()
            only_deferred = any(result is each for each in self.deferred)
            return result
        finally:
            self.running.pop()
            self.deferred = []
            if call.served_by is self.op and not only_deferred:  # raising counts as serving
                self.served[-1] = True
            if call.fell_back and self.served[-1] and not self.running:
                self.gathered.add(len(self.served) - 1)

    @staticmethod
    def _is_passed_on(call: shardplug.Call, outer: shardplug.Call) -> bool:
        """Whether `call_next` made this call, in which case it tries only what comes later."""
        tried = list(outer.implementations)
        at = tried.index(outer.served_by) if outer.served_by else -1
        return at >= 0 and list(call.implementations) == tried[at + 1 :]

    def judge(self, cases: Sequence[Case]) -> Verdict:
        """Compare all the cases in one go, and resume after each error that proves harmless.

        `assert_equals_dense` stops at the first error. `served` then shows which case that was,
        and whether the implementation under test is to blame.
        """
        verdict, start = Verdict(), 0
        while start < len(cases):
            error = self._error_in(self.sample, cases[start:])
            verdict.gathered += len(self.gathered - {len(self.served) - 1 if error else 0})
            if error is None:
                verdict.passed += sum(self.served[1:])
                break
            if len(self.served) < 2 and self.reference is None:
                break  # the dense call itself raised
            *earlier, served = self.served[1:] or self.served
            verdict.passed += sum(earlier)
            at, flaw = start + len(earlier), ""
            start = at + 1
            if not isinstance(error, Difference):
                # A MeshError is no refusal: it shows code for one axis that was given several.
                if served and (
                    not isinstance(error, NotImplementedError) or isinstance(error, MeshError)
                ):
                    raise error
                verdict.refused += served
            elif not served:
                if self.reference is None and self._right_without_it(cases[at]):
                    flaw = f"{_CHANGED}: {error.flaw}"
            elif self.sample.rejection:
                flaw = error.flaw
            elif self._is_rounding(cases[at]) or self._draws_on_plain(cases[at]):
                verdict.passed += 1
            elif self.reference is not None:
                flaw = error.flaw if error.flaw == _GENERATORS else f"{_BY_LAYOUT}: {error.flaw}"
            elif self.sample.draws and _OF_VALUES.match(error.flaw):
                # Random values may differ from dense's. Start again, and compare with this case's.
                self.reference, start, verdict = cases[at], 0, Verdict(unlike_dense=True)
                flaw = self._distribution_flaw(cases[at])
            else:
                flaw = error.flaw
            if flaw:
                return replace(verdict, failed=at, flaw=flaw)
        return verdict

    def waits(self, case: Case) -> list[sim.Wait]:
        """The waits of a call, once earlier ones have filled the caches."""
        call = self._function(replace(self.sample, draws=False))
        for _ in range(2):
            tensors = _resharded([x.detach() for x in self.sample.tensors], case)
            with sim.record() as seen, contextlib.suppress(NotImplementedError):
                call(*tensors)
        return seen.waits

    def _error_in(
        self, sample: Sample, cases: Sequence[Case], **tolerances: Any
    ) -> Exception | None:
        """The error that comparing with dense torch raises, if any. A CollectiveError escapes."""
        call = self._function(sample)
        options: dict[str, Any] = {"specs": cases, "strides": sample.strides}
        try:
            if sample.rejection:
                assert_raises_like_dense(call, *sample.tensors, **options)
            else:
                options |= {"gradients": sample.is_tracked, "aliases": self.reference is None}
                assert_equals_dense(call, *sample.tensors, **options, **tolerances)
        except CollectiveError:
            raise
        except Exception as error:
            return error
        return None

    def _function(self, sample: Sample) -> Callable[..., Any]:
        """The sample's call as a function of its tensors. It starts `served` afresh."""

        def call(*tensors: Tensor) -> Any:
            self.served.append(False)
            if self.reference is not None:
                is_first = len(self.served) == 1  # the call that would be the dense one
                tensors = _resharded(tensors, self.reference) if is_first else tensors
                tensors = _copies(tensors, sample.strides)
            result = self._call(sample, tensors)
            if sample.draws and self.served[-1] and len(self.served) > 1:
                states = shardplug.group_of().exchange(_generators(sample.device))
                if len(set(states)) > 1:
                    raise Difference(_GENERATORS)
            return result if self.reference is None else (result, tensors)

        self.served, self.gathered = [], set()
        return call

    def _call(self, sample: Sample, tensors: Sequence[Tensor]) -> Any:
        args, kwargs = sample.holding(tensors)
        # A fused attention kernel's dropout may depend on the layout, so it cannot be compared.
        may_fuse = sample.draws and not all(x.is_cpu for x in tensors)
        with sdpa_kernel(SDPBackend.MATH) if may_fuse else contextlib.nullcontext():
            result = self.op.spellings[sample.spelling](*args, **kwargs)
        name = self.op.name.rpartition(".")[2]
        if name in UNINITIALISED or (sample.ties and name == "argsort"):
            return map_tensors(_blank, result)
        return (
            (result[0], _blank(result[1])) if sample.ties and isinstance(result, tuple) else result
        )

    def _is_rounding(self, case: Case) -> bool:
        """Whether a difference comes from rounding.

        In float32 it must be small, and vanish when the op runs in float64. Half precision is too
        coarse for that, so there the error is compared with dense's own.
        """
        sample, dtypes = self.sample, {x.dtype for x in self.sample.tensors}
        if dtypes.intersection(HALVES) and not sample.draws:
            inputs = self._function(sample), tuple(sample.tensors), None, sample.strides
            return rounding.is_rounding(Calls(*inputs, sample.is_tracked, aliases=True), case)
        if not dtypes & {torch.float32, torch.complex64}:
            return False
        wider = replace(self.sample, inputs=map_tensors(doubled, self.sample.inputs))
        return (
            self._error_in(self.sample, [case], rtol=1e-2, atol=1e-2) is None
            and self._error_in(wider, [case]) is None
            and self.served[-1]
        )

    def _draws_on_plain(self, case: Case) -> bool:
        """Whether a case on a device has dense's random values, where others have Philox's.

        An op of several steps, such as attention, draws those if the cuts leave that step plain.
        """
        if self.reference is None or self.sample.device == "cpu":
            return False
        reference, self.reference = self.reference, None
        try:
            return self._error_in(self.sample, [case]) is None
        finally:
            self.reference = reference

    def _right_without_it(self, case: Case) -> bool:
        """Whether a case that the implementation declined passes if it is never called."""
        self.absent = True
        try:
            return self._error_in(self.sample, [case]) is None
        finally:
            self.absent = False

    def _distribution_flaw(self, case: Case) -> str:
        """A two-sample Kolmogorov-Smirnov test of all the values that the op gives or writes."""
        plain = [x.detach() for x in self.sample.tensors]
        cut, draws = _resharded(plain, case), _DRAWS[self.sample.device]

        def values(sources: Sequence[Tensor]) -> Tensor:
            torch.manual_seed(0)  # the ranks' generators may differ by now
            found = []
            for _ in range(draws):
                result = self._call(self.sample, tensors := _copies(sources, self.sample.strides))
                first = shardplug.full_tensor(next(tensors_in((result, tensors))))
                found.append(first.detach().real.double().flatten().nan_to_num())
            return torch.cat(found).sort().values

        ours, dense = values(cut), values(plain)
        if not len(dense) or len(ours) != len(dense):
            return ""  # the comparison that follows reports a difference in shape
        points, slack = torch.cat([ours, dense]), 1e-4
        below = [
            torch.searchsorted(x, points + slack * points.abs(), right=True) for x in (ours, dense)
        ]
        gap = (below[0] - below[1]).abs().max() / len(dense)
        if not any(shardplug.group_of().exchange(bool(gap > _KOLMOGOROV_LIMIT / draws**0.5))):
            return ""
        moments = [f"mean {x.mean():.3g} and deviation {x.std():.3g}" for x in (ours, dense)]
        return f"its random values have {moments[0]}, but dense's have {moments[1]}"


def _generators(device: str) -> str:
    """A checksum of the states of the CPU's generator and the device's."""
    owners = [torch] if device == "cpu" else [torch, torch.get_device_module(device)]
    return " ".join(shardplug.checksum(owner.get_rng_state()) for owner in owners)


def _blank(x: Tensor) -> Tensor:
    """What is compared in place of a result whose values torch leaves unspecified."""
    return torch.zeros(x.shape, dtype=x.dtype, device=x.device)


def _copies(tensors: Sequence[Tensor], strides: Strides | None) -> tuple[Tensor, ...]:
    """Differentiable copies, cut as the tensors are."""
    return tuple(writable(x, strides) for x in tensors)


def _resharded(tensors: Sequence[Tensor], case: Case) -> tuple[Tensor, ...]:
    """Differentiable copies of plain tensors, cut as in `case`."""
    pairs = zip(tensors, case, strict=True)
    return tuple(sharded(x, cut, shardplug.group_of()) if cut else x.clone() for x, cut in pairs)
