"""What a verified block compared, and what it could not."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from shardplug_debug._places import Place

_MOST_LINES = 20


class Skipped(NamedTuple):
    op: str
    where: str
    reason: str


@dataclass(repr=False)
class Report:
    """The counts of this rank. It prints as the lines that end a run."""

    forward: int = 0
    """How many calls agreed with the dense op."""
    backward: int = 0
    """How many times a call's gradients did."""
    skipped: Counter[Skipped] = field(default_factory=Counter)
    """How often each op, at each line, was not compared for each reason."""
    compiled: set[str] = field(default_factory=set)
    """The lines that called a compiled module. It runs eagerly here, so its code is not seen."""
    error: Exception | None = None
    """The first difference."""

    def skip(self, op: str, place: Place, reason: str) -> None:
        self.skipped[Skipped(op, str(place), reason)] += 1

    def __repr__(self) -> str:
        lines = [
            f"not compared: {op} at {where}, {_count(times, 'time')}: {reason}"
            for (op, where, reason), times in self.skipped.items()
        ]
        if len(lines) > _MOST_LINES:
            lines[_MOST_LINES:] = [f"not compared: {len(lines) - _MOST_LINES} more such lines"]
        counts = (
            f"{_count(self.forward, 'sharded call')} and {_count(self.backward, 'backward call')}"
        )
        if self.error:
            summary = f"found a difference; {counts} matched dense torch"
        elif self.forward:
            summary = f"{counts} matched dense torch"
        else:
            summary = "nothing was compared" + ", as no op ran on a sharded tensor" * (not lines)
        if lines:
            summary += f"; {self.skipped.total():,} not compared, as listed above"
        lines += [
            f"not seen: the compiled code of the module at {at}" for at in sorted(self.compiled)
        ]
        return "\n".join(f"shardplug verify: {line}" for line in (*lines, summary))


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
