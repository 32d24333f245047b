"""Compares one sharded call with the dense op, forward and then backward.

Each rank compares its own part of every value. They then exchange verdicts, so all raise together.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from shardplug import (
    Call,
    format_bytes,
    layout_of,
    op_name,
    op_table,
    pending_groups,
    to_local,
)
from shardplug.errors import VerificationError
from shardplug.rules import tensors_in, written
from shardplug_debug._places import Place
from shardplug_debug._trace import layouts_in
from shardplug_debug._verify import origins
from shardplug_debug._verify.agreement import BACKWARD, Agreement, numbers_in
from shardplug_debug._verify.dense import DenseCall, Part, local, named_tensors, operand_name
from shardplug_debug._verify.gradients import Tap
from shardplug_debug._verify.rounding import Precision, are_close, compare
from shardplug_debug._verify.team import Team

# Besides `empty_like` and its kin, these leave memory as they find it.
_UNINITIALISED = {"new", "resize_", "resize_as_"}


class NotCompared(Exception):
    """Every rank has given up on a call, for the reason in the message."""


class Comparison:
    """One call. Every rank of its team runs the same methods in the same order."""

    def __init__(self, call: Call, place: Place, team: Team, limit: float) -> None:
        self.op, self.place, self.team, self._limit = op_name(call.func), place, team, limit
        self._layouts = layouts_in((call.args, call.kwargs))
        self._agreement = Agreement(team, self.op, place, self._layouts)
        self._outputs: list[str] = []
        self._served_by: list[str] = []
        self._tracked = torch.is_grad_enabled()
        self.tap: Tap | None = None

    def before(self, call: Call, known: origins.Origins) -> None:
        """Check that the ranks make the same call on the same plain values, and gather the rest."""
        operands = _operands(call)
        numbers = {id(x): index for index, x in enumerate(operands)}
        plain = [x for x in call.plain_inputs() if not (pending_groups(x) or x.is_meta)]
        values = {f"plain operand {numbers[id(x)]}": local(x) for x in plain}
        facts = numbers_in(call), _size(operands)
        reports = self._agreement.exchange("", values, lambda: known.of(plain), *facts)
        self._agreement.check_numbers([report[0] for report in reports])
        origins.forget_ancestors(known.of(plain))
        self._bytes = max(report[1] for report in reports)
        self._require_room(self._bytes)
        self._dense = DenseCall(call, operands, self._tracked)
        self._inputs = [Part(_gathered(Part.of(x)), layout_of(x)) for x in operands]
        named = {f"operand {at}": part for at, part in enumerate(self._inputs)}
        self._agreement.check_replicas("", named)
        self.tap = Tap(operands, self.team.axes) if any(self._dense.tracked) else None

    def forward(
        self, call: Call, result: Any, inner: Sequence[Call], start: Callable[[], bool]
    ) -> None:
        """Compare the results and the operands after the call. `inner` has the calls that it made.

        If gradients are to be compared, this also attaches the `Tap`, whose hooks call `start`.
        """
        self._outputs, self._served_by = layouts_in(result), _servers(call, inner)
        operands, results = _operands(call), named_tensors(result, "the result")
        size = self._bytes + _size([x for x in results.values() if not _is_in(x, operands)])
        outputs = results | {operand_name(index): x for index, x in enumerate(operands)}
        sums = self.tap.attach(outputs, start) if self.tap else None
        graph = [sums, self.tap.unrecorded if self.tap else {}]
        reports = self.team.exchange([size, graph, self.tap and self.tap.obstacle])
        sizes, graphs, obstacles = zip(*reports, strict=True)
        self._require_room(max(sizes))
        if self.tap and graphs.count(graphs[0]) < len(graphs):
            self.tap.obstacle = "its autograd graph differs between the ranks"
            self.tap.unrecorded = {}
        elif self.tap:
            self.tap.obstacle = next(filter(None, obstacles), None)
        self._dense.follow_ties(result)
        found = {name: Part.of(x) for name, x in outputs.items()}
        self._judge("forward", lambda: self._forward_flaw(call, outputs, found))
        # Until the backward pass, a rank keeps only its own part of the operands.
        self._inputs = [
            Part(to_local(x, layout) if layout else x, layout)
            for x, layout in (self._inputs if sums is not None else ())
        ]

    def _forward_flaw(
        self, call: Call, outputs: dict[str, Tensor], found: dict[str, Part]
    ) -> str | None:
        expected = self._dense.run([x for x, _ in self._inputs])
        if self._dense.drew and not all(part.local.is_cpu for part in found.values()):
            raise NotCompared("an accelerator draws other random values for a shard")
        if list(expected) != list(outputs):
            ours, dense = (_results_in(names) for names in (outputs, expected))
            return f"it returns {ours}, and dense returns {dense}"
        for name, x in outputs.items():
            for fact in ("shape", "dtype", "device"):
                if (ours := getattr(x, fact)) != (dense := getattr(expected[name], fact)):
                    return f"{name} has the {fact} {ours}, and dense gives {dense}"
            if self._tracked and expected[name].requires_grad and not x.requires_grad:
                return f"{name} does not require a gradient, and in dense it does"
        if not self._dense.drew_alike():
            return "it leaves the random generator in another state than the dense op does"
        func = getattr(call.func, "__name__", "")
        if func in _UNINITIALISED or re.match(r"(new_)?empty", func):
            return None
        for index in _changed_through_aliases(call):
            del found[operand_name(index)]
        precision = Precision.of([x for x, _ in found.values()], self._dense.autocast_dtypes)
        flaw = compare(found, expected, precision, self._inputs, self._dense.run, self._dense.drew)
        return flaw or self._hidden_from_autograd(precision)

    def _hidden_from_autograd(self, precision: Precision) -> str | None:
        """Find a write that autograd did not record. The tap cannot hear its wrong gradient."""
        for name, index in self.tap.unrecorded.items() if self.tap else ():
            if name in self._dense.recorded:
                operands = [x for x, _ in self._inputs]
                seed = torch.ones_like(operands[index])
                for at, grad in self._dense.gradients(operands, {name: seed}).items():
                    if not are_close(
                        grad, seed if at == index else torch.zeros_like(grad), precision
                    ):
                        return f"autograd has no record of {name}, so gradients would be wrong"
        return None

    def backward(self, roots: Sequence[origins.Origin]) -> None:
        """Compare the gradients that the tap has heard. `roots` are the origins of the losses."""
        assert self.tap
        seeds = self.tap.output_gradients()
        plain = {f"the gradient of {name}": x for name, (x, layout) in seeds.items() if not layout}
        reports = self._agreement.exchange(
            BACKWARD, plain, lambda: roots, list(seeds), self.tap.obstacle
        )
        if obstacle := next((obstacle for _, obstacle in reports if obstacle), None):
            raise NotCompared(obstacle)
        if any(sorted(names) != sorted(seeds) for names, _ in reports):
            raise NotCompared("only some ranks got a gradient for its result")
        names, count = sorted(seeds), len(self._inputs)
        parts = [*self._inputs, *(seeds[name] for name in names)]
        inputs = [Part(part.whole(), part.layout) for part in parts]
        given = zip(map("the gradient of {}".format, names), inputs[count:], strict=True)
        self._agreement.check_replicas(BACKWARD, dict(given))
        found = {_gradient_name(index): part for index, part in self.tap.gradients().items()}

        def run(values: Sequence[Tensor]) -> dict[str, Tensor]:
            given = dict(zip(names, values[count:], strict=True))
            grads = self._dense.gradients(values[:count], given)
            return {_gradient_name(index): grad for index, grad in grads.items()}

        def flaw() -> str | None:
            precision = Precision.of([x for x, _ in inputs], self._dense.autocast_dtypes)
            expected = run([x for x, _ in inputs])
            return compare(found, expected, precision, inputs, run, self._dense.drew)

        self._judge("backward", flaw)

    def release(self) -> None:
        """Free the copies, once no backward pass can need them."""
        self._inputs = []
        if self.tap:
            self.tap.release()
        self.tap = None

    def _judge(self, direction: str, find_flaw: Callable[[], str | None]) -> None:
        """Raise on every rank if any finds a flaw."""
        flaw = excuse = None
        try:
            flaw = find_flaw()
        except NotCompared as error:
            excuse = str(error)
        except (torch.OutOfMemoryError, MemoryError):
            excuse = "the dense op ran out of memory"
        except Exception as error:
            flaw = f"it succeeds, and the dense op raises {type(error).__name__}: {error}"
        state = self._dense.random_state() if self._dense.drew else None
        flaws, excuses, states = zip(*self.team.exchange([flaw, excuse, state]), strict=True)
        if states.count(states[0]) < len(states):
            raise NotCompared("it draws random values, and the ranks' generators differ")
        if ranks := [rank for rank, flaw in zip(self.team.ranks, flaws, strict=True) if flaw]:
            others = f" (and on rank{'s' * (len(ranks) > 2)} {str(ranks[1:])[1:-1]})"
            raise VerificationError(
                f"{self.op} differs from dense torch in the {direction} pass\n"
                f"{self.place.quoted()}\n"
                + "".join(f"  {line}\n" for line in self._served_by)
                + f"  operands: {'; '.join(self._layouts)}\n"
                f"  results: {'; '.join(self._outputs) or 'no tensor'}\n"
                f"On rank {ranks[0]}{others * (len(ranks) > 1)}, {next(filter(None, flaws))}"
            )
        if any(excuses):
            raise NotCompared(next(filter(None, excuses)))

    def _require_room(self, size: int) -> None:
        if size > self._limit:
            raise NotCompared(f"too large: its tensors take over {format_bytes(int(self._limit))}")


def _operands(call: Call) -> list[Tensor]:
    """The call's tensors, each once."""
    return list({id(x): x for x in tensors_in((call.args, call.kwargs))}.values())


def _is_in(x: Tensor, tensors: Sequence[Tensor]) -> bool:
    return any(x is other for other in tensors)


def _size(tensors: Sequence[Tensor]) -> int:
    return sum(x.numel() * x.dtype.itemsize for x in tensors)


def _gathered(part: Part) -> Tensor:
    """A copy of the whole, which the call cannot change."""
    return part.whole() if part.layout else part.local.clone()


def _gradient_name(index: int) -> str:
    return f"the gradient of operand {index}"


def _results_in(outputs: dict[str, Tensor]) -> str:
    names = [name.removeprefix("the ") for name in outputs if name.startswith("the result")]
    return ", ".join(names) or "no value"


def _changed_through_aliases(call: Call) -> Iterator[int]:
    """The operands that share memory with one that is written. Their dense copies do not."""
    changed = [*written(call.func, call.args, call.kwargs), *tensors_in(call.kwargs.get("out"))]
    for index, x in enumerate(_operands(call) if changed else ()):
        shared = (torch._C._is_alias_of(local(x), local(other)) for other in changed)  # type: ignore[attr-defined]
        if not _is_in(x, changed) and any(shared):
            yield index


def _servers(call: Call, inner: Sequence[Call]) -> list[str]:
    """Who served the call, and any plugin that is not bundled and served a part of it."""
    lines: list[str] = []
    for each in (call, *inner):
        if (server := each.served_by) is not None:
            plugin = op_table().plugins.get(server.plugin)
            who = f"the plugin {server.plugin!r} ({server.source})"
            who += ", with all axes but one gathered" * each.fell_back
            if not lines:
                lines.append(f"served by {who}")
            elif not (plugin and plugin.bundled):
                lines.append(f"which called {op_name(each.func)}, served by {who}")
        elif each.fell_back and not lines:
            lines.append("served by the fallback, which gathers the operands")
    return list(dict.fromkeys(lines)) or ["served by shardplug's core"]
