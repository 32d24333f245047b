"""Sends one implementation's work to the ranks, where `trial` does it."""

import contextlib
import io
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor

from shardplug import Implementation, Plugin, Ranks
from shardplug.errors import PluginError
from shardplug_testing._check import cases, trial, variants
from shardplug_testing._check.samples import Sample
from shardplug_testing._pool import RankPool
from shardplug_testing._report import RankError
from shardplug_testing._sweep import Case, has_grid, spans_axes

_CALLS = 3  # how often a repeated case runs, so that it also tests what dispatch has cached


@dataclass
class Failure(Exception):
    """A case that the implementation got wrong, on `size` ranks."""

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


class OpRunner:
    """Runs cases on `pools`, by number of ranks.

    Made-up arguments may crash a dense kernel, so they are first tried on the `scratch` pool.
    """

    def __init__(
        self, plugin: Plugin, op: Implementation, pools: Mapping[int, RankPool], scratch: RankPool
    ) -> None:
        self.op, self.pools, self.plugin, self._scratch = op, pools, plugin, scratch
        # How a rank finds the implementation in its own op table.
        self._address = plugin.name, plugin.implementations.index(op)

    def cases(
        self, sample: Sample, size: int, depth: int, turn: int, mesh: bool = False
    ) -> list[Case]:
        """The cases to run on `size` ranks. Each `turn` chooses other kinds of cut."""
        shapes = [tuple(x.shape) for x in sample.tensors]
        if mesh:
            found = cases.on_mesh(shapes, depth, turn)
        elif self.op.spec is None:
            found = cases.general(shapes, size, depth, turn)
        else:
            hook = self.plugin.hooks.get("shardplug_sample_specs")
            try:
                found = cases.narrowed(shapes, size, depth, self.op.spec, hook)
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

    def run(self, sample: Sample, layouts: list[Case], size: int) -> trial.Verdict:
        """Run the cases on `size` ranks. Raises `Failure` for the first that fails."""
        if not layouts:
            return trial.Verdict()
        try:
            verdict, *others = self.pools[size].run(trial.run, *self._address, sample, layouts)
        except RankError as error:
            message = str(error)
            if sample.rejection and "failed alone" in message:  # the call was refused, as in dense
                return trial.Verdict(raised_alone=True)
            # The report does not say which case it was. Try each alone: once, and then repeated.
            if len(set(map(id, layouts))) > 1:
                for calls, case in itertools.product((1, _CALLS), layouts):
                    self.run(sample, [case] * calls, size)
            hangs = "did not finish in" in message or "SHARDPLUG_TIMEOUT" in message
            calls = sum(case is layouts[0] for case in layouts)
            raise Failure(
                "hangs" if hangs else "raises", message, sample, size, layouts[0], calls
            ) from None
        if verdict.failed is not None:
            case = layouts[verdict.failed]
            calls = sum(earlier is case for earlier in layouts[: verdict.failed + 1])
            raise Failure("differs", verdict.flaw, sample, size, case, calls)
        if any(other.passed != verdict.passed for other in others):
            message = "some ranks served a call that others declined"
            raise Failure("differs", message, sample, size, layouts[0])
        return verdict

    def added_waits(self, sample: Sample, case: Case, size: int) -> list[str]:
        """Where a case makes any rank wait for the accelerator, if it does so more than dense."""
        by_rank = self.pools[size].run(trial.added_waits, *self._address, sample, case)
        return list(itertools.chain(*by_rank))

    def variants(
        self, sample: Sample, kinds: Sequence[str] = tuple(variants.KINDS)
    ) -> list[Sample]:
        """A sample's variants, without the kinds on which dense torch crashes."""
        try:
            with contextlib.redirect_stdout(io.StringIO()):  # hides what a crash prints
                return self._scratch.run(trial.vary, *self._address, sample, kinds)[0]
        except RankError:
            apart = kinds if len(kinds) > 1 else ()
            return [found for kind in apart for found in self.variants(sample, [kind])]

    def with_tensors(self, sample: Sample, tensors: Sequence[Tensor]) -> Sample | None:
        """The sample on other tensors, if dense torch accepts or rejects the two alike."""
        try:
            (found,) = self._scratch.run(trial.prepare, *self._address, sample, tensors)
        except RankError:
            return None
        return found and replace(found, device=sample.device, on_host=sample.on_host)
