"""Checks that the ranks are at the same call, and have the same plain values and replicas."""

import cmath
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardplug import Call, checksum
from shardplug.errors import MismatchError
from shardplug_debug._places import Place
from shardplug_debug._verify import origins
from shardplug_debug._verify.dense import Part
from shardplug_debug._verify.rounding import Precision, are_close
from shardplug_debug._verify.team import Team

BACKWARD = "the backward pass of "
_REMEDY = (
    "A plain value must be the same on every rank. Seed all ranks alike and give them the same "
    "batch, or join data that differs with shardplug.from_local"
)


@dataclass
class Agreement:
    """The checks of one call. Every rank of its team makes them, and all raise together.

    A `stage` is the words that go before the op's name in a message, such as `BACKWARD`.
    """

    team: Team
    op: str
    place: Place
    layouts: list[str]

    def exchange(
        self,
        stage: str,
        plain: dict[str, Tensor],
        sources: Callable[[], Sequence[origins.Origin]],
        *facts: Any,
    ) -> list[Any]:
        """Every rank's `facts`. Raises unless all are at this call, with the same plain values.

        `sources` gives the origins from which to trace a plain value that differs.
        """
        plain = {name: x.to_dense() for name, x in plain.items()}
        digests = {name: checksum(x) for name, x in plain.items()}
        step = stage + re.sub(r" at 0x\w+", "", self.op)
        # Each line of a mesh has its own ranks, so those are no part of what is compared.
        cuts = [re.sub(r" over \(.*?\)", "", x) for x in self.layouts if not x.endswith("]")]
        reports = self.team.exchange([[step, cuts], str(self.place), digests, facts])
        for rank, report in zip(self.team.ranks, reports, strict=True):
            if report[0] != reports[0][0]:
                ours, theirs = (
                    f"{x[0][0]} on {'; '.join(x[0][1])} at {x[1]}" for x in (reports[0], report)
                )
                self.team.give_up(
                    f"the ranks are out of step: rank {self.team.ranks[0]} is in {ours}, but rank "
                    f"{rank} is in {theirs}. Every rank must make the same calls on sharded "
                    "tensors. For work on one rank, use local_tensor()"
                )
        for name in reports[0][2]:
            texts = [report[2].get(name) for report in reports]
            if all(texts) and len(set(texts)) > 1 and (how := self._unequal(plain[name], texts)):
                raise self._drifted(stage, f"{name} {how}", origins.explain(self.team, sources()))
        return [report[3] for report in reports]

    def check_replicas(self, stage: str, wholes: dict[str, Part]) -> None:
        """Raise if ranks gathered different values for a tensor that some axis does not cut."""
        copies = {
            f"{name}, which is replicated over an axis,": x
            for name, (x, layout) in wholes.items()
            if self.team.has_replicas(layout)
        }
        if copies:
            self.exchange(stage, copies, tuple)

    def _unequal(self, x: Tensor, digests: Sequence[str]) -> str | None:
        """How a plain tensor with different checksums differs, or None if rounding explains it."""
        forms, first = [text.partition(" with ")[0] for text in digests], self.team.ranks[0]
        for rank, form in zip(self.team.ranks, forms, strict=True):
            if form != forms[0]:
                return f"is {forms[0]} on rank {first}, and {form} on rank {rank}"
        kind = x.device.type
        casting = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        precision = Precision.of([x], [torch.get_autocast_dtype(kind)] if casting else [])
        close = self.team.exchange(are_close(x, self.team.first_copy(x), precision))
        if all(close):
            return None
        return (
            f"({forms[0]}) differs between ranks {first} and {self.team.ranks[close.index(False)]}"
        )

    def check_numbers(self, numbers: Sequence[list[str]]) -> None:
        """Raise unless every rank's `numbers_in` the call are the same."""
        for rank, theirs in zip(self.team.ranks, numbers, strict=True):
            ours = numbers[0]
            if len(ours) != len(theirs) or not all(map(_is_same_number, ours, theirs)):
                first = self.team.ranks[0]
                shown = [", ".join(each[:8]) or "none" for each in (ours, theirs)]
                how = f"its numbers are {shown[0]} on rank {first}, and {shown[1]} on rank {rank}"
                raise self._drifted("", how, "")

    def _drifted(self, stage: str, how: str, origin: str) -> MismatchError:
        return MismatchError(
            f"plain values differ between the ranks\n{origin}"
            f"They reach {stage}{self.op}, where {how}\n{self.place.quoted()}\n{_REMEDY}"
        )


def numbers_in(call: Call) -> list[str]:
    """The Python numbers in the arguments, but not a device's index, which may differ by rank."""

    def walk(value: Any) -> Iterator[str]:
        if isinstance(value, int | float | complex):
            yield str(complex(value) if isinstance(value, complex) else value + 0)
        elif isinstance(value, slice):
            yield from walk((value.start, value.stop, value.step))
        elif isinstance(value, list | tuple):
            for item in value:
                yield from walk(item)

    if call.func in (Tensor.to, Tensor.cuda, Tensor.xpu):
        return []
    return list(walk([call.args, [x for name, x in call.kwargs.items() if name != "device"]]))


def _is_same_number(one: str, other: str) -> bool:
    if one == other or one.lstrip("-").isdecimal():
        return one == other
    return cmath.isclose(complex(one), complex(other), rel_tol=1e-5)
