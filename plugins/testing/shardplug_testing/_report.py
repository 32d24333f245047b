"""Turns what happened on each rank into one report."""

import re
import signal
from collections.abc import Iterable
from dataclasses import dataclass, field

from shardplug.errors import ShardplugError


class RankError(ShardplugError, RuntimeError):
    """A rank of a `RankPool` raised, died or hung. The message is the whole report."""


@dataclass
class Outcome:
    """How a call ended on one rank."""

    time: float
    value: bytes = b""
    """The pickled result."""
    failure: str = ""
    """A summary line, and then the traceback."""
    knock_on: bool = False
    """Whether the failure only reports that another rank failed."""
    position: dict[object, object] | None = None
    """A value for each group, equal on its ranks if they are in step. None if one is unusable."""
    warnings: list[tuple[str, bytes, str, int]] = field(default_factory=list)
    """Each one's text, pickled category, file and line."""


def in_step(outcomes: Iterable[Outcome]) -> bool:
    """Whether every group is usable, and all its ranks have made the same collectives."""
    first: dict[object, object] = {}
    return all(
        each.position and all(first.setdefault(key, at) == at for key, at in each.position.items())
        for each in outcomes
    )


def name_ranks(ranks: Iterable[int]) -> str:
    """Name the ranks, as in "rank 1" or "ranks 0, 2"."""
    numbers = [str(rank) for rank in sorted(ranks)]
    return f"rank{'s' * (len(numbers) > 1)} {', '.join(numbers)}"


def fold(texts: dict[int, str]) -> list[tuple[str, str]]:
    """Each distinct text, with the ranks that gave it. Addresses do not count as a difference."""
    alike: dict[str, list[int]] = {}
    for rank, text in texts.items():
        alike.setdefault(re.sub(r"0x[0-9a-f]+", "", text), []).append(rank)
    return [(name_ranks(ranks), texts[ranks[0]]) for ranks in alike.values()]


def describe_failures(outcomes: dict[int, Outcome], size: int) -> str:
    """The first failure in full, and a line for each rank that did something else."""
    order = sorted(outcomes, key=lambda rank: (outcomes[rank].knock_on, outcomes[rank].time))
    (who, first), *others = fold({r: outcomes[r].failure for r in order if outcomes[r].failure})
    lines = [f"{who} of {size} failed: {first}"]
    lines += [f"{who} then failed: {text.splitlines()[0]}" for who, text in others]
    if passed := [rank for rank in order if not outcomes[rank].failure]:
        lines.append(f"{name_ranks(passed)} finished")
    if waiting := set(range(size)) - set(outcomes):
        lines.append(f"{name_ranks(waiting)} had not finished")
    return "\n".join(lines)


def describe_death(code: int | None) -> str:
    """Say how a process ended before it answered, given its exit code if that is known."""
    if code is not None and code < 0:
        names = {known.value: known.name for known in signal.Signals}  # real-time ones have none
        return f"the process died of {names.get(-code, f'SIG{-code}')}"
    return "the process exited" + ("" if code is None else f" with status {code}")


def describe_hang(stacks: dict[int, str], size: int, timeout: float) -> str:
    """Report a timeout, with the stack of each rank that did not finish."""
    lines = [f"{name_ranks(stacks)} of {size} did not finish in {timeout:g} s"]
    lines += [f"\n{who}, innermost call first:\n{stack}" for who, stack in fold(stacks)]
    if finished := set(range(size)) - set(stacks):
        lines.append(f"\n{name_ranks(finished)} finished")
    return "\n".join(lines)
