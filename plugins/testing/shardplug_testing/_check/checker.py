"""Checks a plugin's ops one by one. This process finds the samples, and the ranks run them."""

import contextlib
import functools
import io
import itertools
import math
import random
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import torch
from torch import Tensor

from shardplug import Implementation, Plugin, Ranks, Sharder, op_name, op_table
from shardplug.errors import PluginError
from shardplug_testing._check import cases, samples, sharders, snippet, transports, trial, variants
from shardplug_testing._check.samples import Sample
from shardplug_testing._check.teams import source_of
from shardplug_testing._pool import RankPool
from shardplug_testing._report import RankError
from shardplug_testing._sweep import Case, has_grid, spans_axes

_CALLS = 3  # how often a repeated case runs, so that it also tests what dispatch has cached
_MOST_ON_HOST = 4  # operands that take a turn on the host
_SHRINK_DEPTH = 6  # the depth at which every kind of cut is tried
# How many tries shrinking gets. After an error the ranks have to restart, and a hang is waited out.
_SHRINK_TRIES = {"differs": 80, "raises": 8, "hangs": 0}


@dataclass
class CheckResult:
    """The outcome of checking one implementation."""

    op: str
    spec: str | None
    source: str
    status: Literal["passed", "failed", "unchecked"] = "unchecked"
    cases: int = 0
    """How many cases it served and got right."""
    gradients: bool = False
    """Whether gradients were compared as well as values."""
    notes: list[str] = field(default_factory=list)
    error: str | None = None
    code: str | None = None
    """The failing case, as a file for pytest."""
    mesh_cases: int = 0
    """How many of the `cases` were on a 2 x 2 mesh."""
    gathered_cases: int = 0
    """How many of those it got with one axis gathered, because it does not know meshes."""
    device_cases: int = 0
    """How many of the `cases` were on the checker's `device`, if that is an accelerator."""


@dataclass
class _Failure:
    kind: Literal["differs", "raises", "hangs"]
    message: str
    sample: Sample
    size: int
    case: Case
    calls: int = 1
    """How many calls of the case it took to fail."""

    @property
    def on_mesh(self) -> bool:
        return spans_axes(self.case)

    @property
    def symptom(self) -> tuple[object, ...]:
        """What a smaller case must share with this one, to count as showing the same fault."""
        text = self.message if self.kind == "differs" else ""
        return self.kind, *(word in text for word in ("gradient", "nan", "dtype of", "memory of"))

    @property
    def report(self) -> str:
        variant, mesh = self.sample.variant, "on a 2 x 2 mesh: " * self.on_mesh
        text = f"with {variant}: {mesh}{self.message}" if variant else mesh + self.message
        if (at := self.sample.on_host) is not None:
            return f"on {self.sample.device}, but with inputs[{at}] on the CPU: {text}"
        return text if self.sample.device == "cpu" else f"on {self.sample.device}: {text}"


class Checker:
    """Compares a plugin's implementations with dense torch, as `shardplug check` does.

    It keeps a pool for each number of `ranks`, so use it in a `with` block. The other arguments
    are the command's options. Raises `PluginError` if the plugin's `shardplug_samples` is faulty.
    """

    def __init__(
        self,
        plugin: Plugin,
        ranks: Sequence[int] = (1, 2, 3, 4),
        depth: int = 3,
        timeout: float = 60,
        device: str = "cpu",
    ) -> None:
        if device not in ("cpu", "sim"):
            raise ValueError(f"device must be 'cpu' or 'sim', not {device!r}")
        self._plugin, self._depth, self._device = plugin, depth, device
        # The group times out before the pool, because its error says who waits for whom.
        env = {"SHARDPLUG_FALLBACK": "warn", "SHARDPLUG_TIMEOUT": str(timeout / 2)}
        self._pools = {
            size: RankPool(size, env=env, timeout=timeout, device=device) for size in sorted(ranks)
        }
        # Shrinking makes up arguments, on which a dense kernel may crash. They are tried here.
        self._scratch = RankPool(1, timeout=timeout)
        self._specs = plugin.hooks.get("shardplug_sample_specs")
        self._calls = self._given_calls()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for pool in (*self._pools.values(), self._scratch):
            pool.close()

    def _given_calls(self) -> list[functools.partial[object]]:
        """The calls that the plugin's `shardplug_samples` gives. Raises if any is invalid."""
        hook = self._plugin.hooks.get("shardplug_samples")
        torch.manual_seed(0)
        try:
            calls = list(hook() or ()) if hook else []
        except Exception as error:
            raise PluginError(None, f"shardplug_samples raised {error!r}") from error
        known = {spelling for op in self._plugin.implementations for spelling in op.spellings}
        for call in calls:
            if not isinstance(call, functools.partial):
                form = "functools.partial(op, *args, **kwargs)"
                raise PluginError(None, f"shardplug_samples gives calls as {form}, not {call!r}")
            if call.func not in known:
                name = op_name(call.func)
                raise PluginError(
                    None, f"shardplug_samples has {name}, which is not one of its ops"
                )
        return calls

    def check(self, op: Implementation) -> CheckResult:
        """Check one of the plugin's `implementations`."""
        if op not in self._plugin.implementations:
            raise ValueError(f"{op.name} is not from the implementations of {self._plugin.name!r}")
        spec = op.spec
        result = CheckResult(op.name, spec.__name__ if spec else None, op.source)
        torch.manual_seed(0)
        with warnings.catch_warnings(action="ignore"):
            try:
                if failure := self._explore(op, result):
                    failure = self._shrunk(op, failure)
                    result.status, result.error = "failed", failure.report
                    result.code = snippet.write(
                        op, failure.sample, failure.size, failure.case, failure.calls
                    )
            except PluginError as error:
                result.status, result.error = "failed", str(error)
        others = (x for x in op_table().all_implementations if op.spellings[0] in x.spellings)
        rivals = {other.plugin for other in others if other.priority >= op.priority}
        for rival in sorted(rivals - {self._plugin.name}):
            result.notes.append(f"in use, the plugin {rival!r} may come before it")
        return result

    def check_sharder(self, kind: type[Sharder]) -> CheckResult:
        """Check one of the plugin's `sharders`."""
        if kind not in self._plugin.sharders:
            raise ValueError(f"{kind!r} is not from the sharders of {self._plugin.name!r}")
        result = CheckResult(kind.name, None, source_of(kind))
        sharders.check(self._plugin, kind, self._pools, result)
        return result

    def check_transport(self) -> CheckResult:
        """Check the transport that the plugin offers."""
        if (hook := self._plugin.hooks.get(transports.HOOK)) is None:
            raise ValueError(f"the plugin {self._plugin.name!r} has no {transports.HOOK} hook")
        result = CheckResult(self._plugin.name, None, source_of(hook))
        transports.check(self._plugin.name, self._pools, self._depth, result)
        return result

    def transport_name(self) -> str:
        """The name of the transport that the plugin offers its ranks, or else the plugin's name."""
        return transports.offered_name(self._plugin.name, self._pools)

    def _explore(self, op: Implementation, result: CheckResult) -> _Failure | None:
        """Try the plugin's samples, OpInfo's until enough have been served, and then variants."""
        try:
            own = list(samples.from_plugin(op, self._calls))
        except Exception as error:
            raise PluginError(
                None, f"dense torch rejects the plugin's sample: {error!r}"
            ) from error
        large, small = samples.from_opinfo(op)
        planned = refused = 0
        tried, served = list[Sample](), list[Sample]()
        sizes = set[int]()  # the numbers of ranks on which it has served a case
        unlike_dense = False
        for source, wanted in (
            (iter(own), len(own)),
            (large, 2 * self._depth),
            (small, self._depth),
        ):
            useful = 0  # how many samples it has served
            for sample in itertools.islice(source, 20 * wanted):
                before = result.cases
                tried.append(sample)
                for size in self._pools:
                    layouts = self._cases(op, sample, size, self._depth, useful)
                    verdict = self._run(op, sample, layouts, size)
                    if isinstance(verdict, _Failure):
                        return verdict
                    planned, refused = planned + len(layouts), refused + verdict.refused
                    result.cases += verdict.passed
                    unlike_dense |= verdict.unlike_dense
                    if verdict.passed:
                        sizes.add(size)
                if result.cases > before:
                    served.append(sample)
                    result.gradients |= sample.is_tracked
                    if (useful := useful + 1) == wanted:
                        break
        # An op that served no sample may be one that takes only another dtype.
        originals = (served or tried[:1])[: max(self._depth, min(len(own), 2 * self._depth))]
        varied = [variant for sample in originals for variant in self._variants(op, sample)]
        varied.sort(key=lambda sample: bool(sample.rejection))  # a wrong value matters most
        if failure := self._explore_variants(op, varied, result, sizes):
            return failure
        if failure := self._explore_mesh(op, served or tried[:1], varied, result, sizes):
            return failure
        if served and (failure := self._explore_device(op, served, varied, result)):
            return failure
        result.gradients &= not unlike_dense
        # One rank holds the whole tensor, so being right there alone proves nothing.
        if sizes - {1} or sizes == set(self._pools):
            result.status = "passed"
        elif not tried:
            result.notes.append("it has no samples: give some with the hook shardplug_samples")
        elif op.spec and not planned:
            result.notes.append(f"no {result.spec} was made: give some with shardplug_sample_specs")
        else:
            result.notes.append(
                f"it served none of {planned} cases{' on several ranks' * bool(sizes)}: give it a "
                "call that it takes with the hook shardplug_samples"
            )
        if refused:
            result.notes.append(f"it refused {refused} cases with NotImplementedError")
        if unlike_dense:
            result.notes.append("random, and the same for any layout, but not dense's values")
        return None

    def _explore_variants(
        self, op: Implementation, varied: list[Sample], result: CheckResult, sizes: set[int]
    ) -> _Failure | None:
        """Try each variant on one number of ranks, and add to `sizes` those where it was served."""
        choices = [size for size in self._pools if size > 1] or [1]
        refused, uneven = dict[str, None](), dict[str, None]()
        for turn, sample in enumerate(varied):
            size = choices[0 if sample.rejection else turn % len(choices)]
            depth = 2 if sample.rejection else 1  # as some of its cases are dropped
            layouts = self._cases(op, sample, size, depth, turn // len(choices))
            verdict = self._run(op, sample, layouts, size)
            if isinstance(verdict, _Failure):
                return verdict
            result.cases += verdict.passed
            if verdict.passed and not sample.rejection:
                sizes.add(size)
                result.gradients |= sample.is_tracked and not sample.draws
            if verdict.refused:
                refused[sample.variant] = None
            if verdict.raised_alone:
                uneven[sample.variant] = None
        if refused:
            result.notes.append(f"it raised NotImplementedError for {', '.join(refused)}")
        if uneven:
            result.notes.append(f"only some ranks raised for {', '.join(uneven)}")
        return None

    def _explore_mesh(
        self,
        op: Implementation,
        served: list[Sample],
        varied: list[Sample],
        result: CheckResult,
        sizes: set[int],
    ) -> _Failure | None:
        """Try the samples on a mesh, if there are four ranks and the op takes any class of spec."""
        if (size := math.prod(cases.MESH)) not in self._pools or op.spec:
            return None
        refused = 0
        # One that knows only one axis sees nothing in a variant that it has not seen already.
        valid = [sample for sample in varied if op.mesh and not sample.rejection]
        for turn, sample in enumerate([*served, *valid]):
            depth = 1 if sample.variant else self._depth
            layouts = self._cases(op, sample, size, depth, turn, mesh=True)
            if sample.variant:
                layouts = random.Random(turn).sample(layouts, min(len(layouts), 2 * self._depth))
            verdict = self._run(op, sample, layouts, size)
            if isinstance(verdict, _Failure):
                return verdict
            refused += verdict.refused * (not sample.variant)
            result.cases += verdict.passed
            result.mesh_cases += verdict.passed
            result.gathered_cases += verdict.gathered
        if result.mesh_cases:
            sizes.add(size)
        if result.gathered_cases:
            share = f"{result.gathered_cases} of {result.mesh_cases} cases"
            result.notes.append(f"on a mesh, it gathers all axes but one in {share}")
        if refused:
            result.notes.append(f"on a mesh, it refused {refused} cases with NotImplementedError")
        return None

    def _explore_device(
        self, op: Implementation, served: list[Sample], varied: list[Sample], result: CheckResult
    ) -> _Failure | None:
        """Try the samples on the accelerator, and then with each operand left on the host."""
        if self._device == "cpu":
            return None
        # On a device, half precision is the usual case.
        halves = [x for x in varied if x.variant == "bfloat16 inputs" and not x.rejection]
        moved = [replace(sample, device=self._device) for sample in (*served, *halves[:1])]
        mixed = [
            replace(sample, on_host=at)
            for sample in moved[: len(served)]
            if len(sample.tensors) > 1
            for at in range(min(len(sample.tensors), _MOST_ON_HOST))
        ]
        choices, waits = [size for size in self._pools if size > 1] or [1], dict[str, None]()
        for turn, sample in enumerate([*moved, *mixed]):
            size = choices[turn % len(choices)]
            layouts = self._cases(op, sample, size, self._depth, turn // len(choices))
            verdict = self._run(op, sample, layouts, size)
            if isinstance(verdict, _Failure):
                return verdict
            result.cases += verdict.passed
            result.device_cases += verdict.passed
            if verdict.passed and turn == 0:
                for case in layouts[:: max(len(layouts) // 3, 1)]:
                    found = self._pools[size].run(
                        trial.added_waits, *self._address(op), sample, case
                    )
                    waits |= dict.fromkeys(itertools.chain(*found))
        if not result.device_cases:
            result.notes.append(f"it served no case on {self._device}")
        if waits:
            result.notes.append(f"it makes the host wait more than dense does: {', '.join(waits)}")
        return None

    def _variants(
        self, op: Implementation, sample: Sample, kinds: Sequence[str] = tuple(variants.KINDS)
    ) -> list[Sample]:
        """A sample's variants, without the kinds on which dense torch crashes."""
        try:
            with contextlib.redirect_stdout(io.StringIO()):  # what a crash prints is no news
                return self._scratch.run(trial.vary, *self._address(op), sample, kinds)[0]
        except RankError:
            apart = kinds if len(kinds) > 1 else ()
            return [found for kind in apart for found in self._variants(op, sample, [kind])]

    def _cases(
        self,
        op: Implementation,
        sample: Sample,
        size: int,
        depth: int,
        turn: int,
        mesh: bool = False,
    ) -> list[Case]:
        """The cases to run on `size` ranks. Each `turn` chooses other kinds of cut."""
        shapes = [tuple(x.shape) for x in sample.tensors]
        if mesh:
            found = cases.on_mesh(shapes, depth, turn)
        elif op.spec is None:
            found = cases.general(shapes, size, depth, turn)
        else:
            try:
                found = cases.narrowed(shapes, size, depth, op.spec, self._specs)
            except Exception as error:
                raise PluginError(
                    None, f"shardplug_sample_specs, for {shapes}: {error!r}"
                ) from error
        found = [case for case in found if not any(case[at] for at in sample.scalars)]
        if sample.device != "cpu":  # a placement that names a device would move the tensor there
            found = [case for case in found if not cases.names_device(case, shapes, size)]
        if sample.strides:
            found = [case for case in found if not has_grid(case, shapes, Ranks(range(size)))]
        if sample.rejection:
            # Many kernels check nothing on an empty shard. Its rank would have to restart.
            found = cases.busy(found, shapes, size)
        if sample.variant:
            return found
        # Repeat every sixth case, as what its first call cached must be right in later calls.
        return found + found[turn % 2 :: 6] * (_CALLS - 1)

    def _run(
        self, op: Implementation, sample: Sample, layouts: list[Case], size: int
    ) -> trial.Verdict | _Failure:
        """Run the cases on `size` ranks, and work out which one failed if any did."""
        if not layouts:
            return trial.Verdict()
        try:
            verdict, *others = self._pools[size].run(trial.run, *self._address(op), sample, layouts)
        except RankError as error:
            if sample.rejection and "failed alone" in str(error):  # it is loud, if not tidy
                return trial.Verdict(raised_alone=True)
            # The report does not say which case it was. Try each alone: once, and then repeated.
            if len(set(map(id, layouts))) > 1:
                for calls, case in itertools.product((1, _CALLS), layouts):
                    if isinstance(alone := self._run(op, sample, [case] * calls, size), _Failure):
                        return alone
            hangs = "did not finish in" in str(error) or "SHARDPLUG_TIMEOUT" in str(error)
            calls = sum(case is layouts[0] for case in layouts)
            return _Failure(
                "hangs" if hangs else "raises", str(error), sample, size, layouts[0], calls
            )
        if verdict.failed is not None:
            case = layouts[verdict.failed]
            calls = sum(earlier is case for earlier in layouts[: verdict.failed + 1])
            return _Failure("differs", verdict.flaw, sample, size, case, calls)
        if any(other.passed != verdict.passed for other in others):
            message = "some ranks served a call that others declined"
            return _Failure("differs", message, sample, size, layouts[0])
        return verdict

    def _shrunk(self, op: Implementation, failure: _Failure) -> _Failure:
        """Move to fewer ranks or a smaller sample for as long as that fails in the same way."""
        tries = _SHRINK_TRIES[failure.kind]
        while tries:
            less = [] if failure.on_mesh else [size for size in self._pools if size < failure.size]
            fewer = ((failure.sample, size) for size in less)
            smaller = ((sample, failure.size) for sample in self._smaller(op, failure.sample))
            for sample, size in itertools.islice(itertools.chain(fewer, smaller), tries):
                tries -= 1
                try:
                    layouts = self._cases(op, sample, size, _SHRINK_DEPTH, 0, failure.on_mesh)
                except PluginError:
                    continue
                found = self._run(op, sample, layouts, size)
                if isinstance(found, _Failure) and found.symptom == failure.symptom:
                    # These ranks may have cached the case already, but a new process has not.
                    failure = replace(found, calls=max(found.calls, failure.calls))
                    break
            else:
                break
        return failure

    def _smaller(self, op: Implementation, sample: Sample) -> Iterator[Sample]:
        """Simpler forms of a sample, which dense torch accepts or rejects as it does that one."""
        for tensors in _simpler([x.detach() for x in sample.tensors]):
            try:
                (found,) = self._scratch.run(trial.prepare, *self._address(op), sample, tensors)
            except RankError:
                continue
            if found:
                yield replace(found, device=sample.device, on_host=sample.on_host)

    def _address(self, op: Implementation) -> tuple[str, int]:
        """How a rank finds the implementation in its own op table."""
        return self._plugin.name, self._plugin.implementations.index(op)


def _simpler(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    """The tensors with fewer dims, shorter dims or rounder values."""
    most = max(x.ndim for x in tensors)
    for dim in range(most if most > 1 else 0):
        if all(x.shape[dim] for x in tensors if x.ndim == most):
            yield [x.select(dim, 0) if x.ndim == most else x for x in tensors]
    # Dims of one length may have to agree, so they are cut together first.
    dims = [(at, dim) for at, x in enumerate(tensors) for dim in range(x.ndim)]
    for length in sorted({n for x in tensors for n in x.shape if n > 1}, reverse=True):
        alike = [(at, dim) for at, dim in dims if tensors[at].shape[dim] == length]
        for chosen in [alike, *([pair] for pair in alike if len(alike) > 1)]:
            for new in dict.fromkeys([1, (length + 1) // 2, length - 1][: 2 if length > 32 else 3]):
                cut = list(tensors)
                for at, dim in chosen:
                    cut[at] = cut[at].narrow(dim, 0, new)
                yield cut
                if any(x.dtype is torch.int64 and (x >= new).any() for x in cut):  # indices
                    yield [x % new if x.dtype is torch.int64 else x for x in cut]
    if any(x.numel() > 100 and (x != x.flatten()[0]).any() for x in tensors):
        yield [x.flatten()[0].expand_as(x).clone() if x.numel() > 100 else x for x in tensors]
    for digits in (0, 2):
        rounded = [x.round(decimals=digits) + 0 if x.is_floating_point() else x for x in tensors]
        if not all(map(_same, rounded, tensors)):
            yield rounded


def _same(one: Tensor, other: Tensor) -> bool:
    return bool(torch.isclose(one, other, rtol=0, atol=0, equal_nan=True).all())
