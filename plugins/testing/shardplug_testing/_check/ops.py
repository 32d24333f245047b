"""Checks an implementation of an op: on samples, on their variants, on a mesh and on a device."""

import functools
import itertools
import math
import random
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from shardplug import op_table
from shardplug.errors import PluginError
from shardplug_testing._check import samples, snippet
from shardplug_testing._check.cases import MESH
from shardplug_testing._check.result import CheckResult
from shardplug_testing._check.runner import Failure, OpRunner
from shardplug_testing._check.samples import Sample
from shardplug_testing._check.shrinking import shrunk
from shardplug_testing._check.trial import Verdict
from shardplug_testing._sweep import Case

_MOST_ON_HOST = 4  # operands that take a turn on the host


def check(
    runner: OpRunner,
    calls: Iterable[functools.partial[object]],
    depth: int,
    device: str,
    result: CheckResult,
) -> None:
    """Fill in `result`. `calls` are the samples that the plugin gives for all its ops."""
    op = runner.op
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        try:
            _Search(runner, depth, result).run(calls, device)
        except Failure as first:
            failure = shrunk(runner, first)
            result.status, result.error = "failed", failure.report
            result.code = snippet.write(
                op, failure.sample, failure.size, failure.case, failure.calls
            )
        except PluginError as error:
            result.status, result.error = "failed", str(error)
    others = (x for x in op_table().all_implementations if op.spellings[0] in x.spellings)
    rivals = {other.plugin for other in others if other.priority >= op.priority}
    for rival in sorted(rivals - {runner.plugin.name}):
        result.notes.append(f"in use, the plugin {rival!r} may come before it")


class _Search:
    """Looks for a case that fails, and raises its `Failure`. It counts the others in `result`."""

    def __init__(self, runner: OpRunner, depth: int, result: CheckResult) -> None:
        self.op, self.runner, self.depth, self.result = runner.op, runner, depth, result
        #: The numbers of ranks that later stages take in turn.
        self.choices = [size for size in runner.pools if size > 1] or [1]
        #: The numbers of ranks on which the implementation has served a valid case on the CPU.
        self.sizes: set[int] = set()

    def run(self, calls: Iterable[functools.partial[object]], device: str) -> None:
        """Try the plugin's samples, OpInfo's until enough have been served, and then the rest."""
        op, runner, depth, result = self.op, self.runner, self.depth, self.result
        own = samples.from_plugin(op, calls)
        large, small = samples.from_opinfo(op)
        planned = refused = 0
        tried, served = list[Sample](), list[Sample]()
        unlike_dense = False
        for source, wanted in ((iter(own), len(own)), (large, 2 * depth), (small, depth)):
            useful = 0  # how many samples it has served
            for sample in itertools.islice(source, 20 * wanted):
                before = result.cases
                tried.append(sample)
                for size in runner.pools:
                    layouts = runner.cases(sample, size, depth, useful)
                    verdict = self._try(sample, layouts, size)
                    planned, refused = planned + len(layouts), refused + verdict.refused
                    unlike_dense |= verdict.unlike_dense
                if result.cases > before:
                    served.append(sample)
                    result.gradients |= sample.is_tracked
                    if (useful := useful + 1) == wanted:
                        break
        # An op that served no sample may be one that takes only another dtype.
        originals = (served or tried[:1])[: max(depth, min(len(own), 2 * depth))]
        varied = [variant for sample in originals for variant in runner.variants(sample)]
        varied.sort(key=lambda sample: bool(sample.rejection))  # a wrong value matters most
        self._try_variants(varied)
        if math.prod(MESH) in runner.pools and not op.spec:
            self._try_mesh(served or tried[:1], varied)
        if served and device != "cpu":
            self._try_device(served, varied, device)
        result.gradients &= not unlike_dense
        # One rank holds the whole tensor, so being right there alone proves nothing.
        if self.sizes - {1} or self.sizes == set(runner.pools):
            result.status = "passed"
        elif not tried:
            result.notes.append("it has no samples: give some with the hook shardplug_samples")
        elif op.spec and not planned:
            result.notes.append(f"no {result.spec} was made: give some with shardplug_sample_specs")
        else:
            result.notes.append(
                f"it served none of {planned} cases{' on several ranks' * bool(self.sizes)}: give "
                "it a call that it takes with the hook shardplug_samples"
            )
        if refused:
            result.notes.append(f"it refused {refused} cases with NotImplementedError")
        if unlike_dense:
            result.notes.append("random, and the same for any layout, but not dense's values")

    def _try(self, sample: Sample, layouts: list[Case], size: int) -> Verdict:
        verdict = self.runner.run(sample, layouts, size)
        self.result.cases += verdict.passed
        if verdict.passed and not sample.rejection and sample.device == "cpu":
            self.sizes.add(size)
        return verdict

    def _try_variants(self, varied: Sequence[Sample]) -> None:
        """Try each variant on one number of ranks."""
        result, choices = self.result, self.choices
        refused, uneven = dict[str, None](), dict[str, None]()
        for turn, sample in enumerate(varied):
            size = choices[0 if sample.rejection else turn % len(choices)]
            depth = 2 if sample.rejection else 1  # as some of its cases are dropped
            layouts = self.runner.cases(sample, size, depth, turn // len(choices))
            verdict = self._try(sample, layouts, size)
            if verdict.passed and not sample.rejection:
                result.gradients |= sample.is_tracked and not sample.draws
            if verdict.refused:
                refused[sample.variant] = None
            if verdict.raised_alone:
                uneven[sample.variant] = None
        if refused:
            result.notes.append(f"it raised NotImplementedError for {', '.join(refused)}")
        if uneven:
            result.notes.append(f"only some ranks raised for {', '.join(uneven)}")

    def _try_mesh(self, served: Sequence[Sample], varied: Sequence[Sample]) -> None:
        result, size, refused = self.result, math.prod(MESH), 0
        # An implementation for one axis would see nothing new in a variant.
        valid = [sample for sample in varied if self.op.mesh and not sample.rejection]
        for turn, sample in enumerate([*served, *valid]):
            depth = 1 if sample.variant else self.depth
            layouts = self.runner.cases(sample, size, depth, turn, mesh=True)
            if sample.variant:
                layouts = random.Random(turn).sample(layouts, min(len(layouts), 2 * self.depth))
            verdict = self._try(sample, layouts, size)
            refused += verdict.refused * (not sample.variant)
            result.mesh_cases += verdict.passed
            result.gathered_cases += verdict.gathered
        if result.gathered_cases:
            share = f"{result.gathered_cases} of {result.mesh_cases} cases"
            result.notes.append(f"on a mesh, it gathers all axes but one in {share}")
        if refused:
            result.notes.append(f"on a mesh, it refused {refused} cases with NotImplementedError")

    def _try_device(self, served: Sequence[Sample], varied: Sequence[Sample], device: str) -> None:
        """Try the samples on the accelerator, and then with each operand left on the host."""
        result, choices, waits = self.result, self.choices, dict[str, None]()
        # On a device, half precision is the usual case.
        halves = [x for x in varied if x.variant == "bfloat16 inputs" and not x.rejection]
        moved = [replace(sample, device=device) for sample in (*served, *halves[:1])]
        mixed = [
            replace(sample, on_host=at)
            for sample in moved[: len(served)]
            if len(sample.tensors) > 1
            for at in range(min(len(sample.tensors), _MOST_ON_HOST))
        ]
        for turn, sample in enumerate([*moved, *mixed]):
            size = choices[turn % len(choices)]
            layouts = self.runner.cases(sample, size, self.depth, turn // len(choices))
            verdict = self._try(sample, layouts, size)
            result.device_cases += verdict.passed
            if verdict.passed and turn == 0:
                for case in layouts[:: max(len(layouts) // 3, 1)]:
                    waits |= dict.fromkeys(self.runner.added_waits(sample, case, size))
        if not result.device_cases:
            result.notes.append(f"it served no case on {device}")
        if waits:
            result.notes.append(f"it makes the host wait more than dense does: {', '.join(waits)}")
