"""The ranks that save or load together. What fails on one of them fails on all."""

import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

import shardplug
from shardplug import settings
from shardplug.errors import CheckpointError, MismatchError

_ROUND = 1.0  # seconds of work between two meetings
_QUIET = 2.0  # seconds before progress is first shown
_LOG_EVERY = 10.0  # seconds between lines of progress, where they go to a file
#: Errors that keep their type on the other ranks.
_KINDS = {
    kind.__name__: kind
    for kind in (CheckpointError, MismatchError, KeyError, TypeError, ValueError, TimeoutError)
}


class Team:
    """A group, or with None this process alone.

    `together` is like `Group.agreeing`, but keeps an `OSError` and its errno on the other ranks.
    """

    def __init__(self, group: shardplug.Group | None) -> None:
        self.group = group
        self.rank, self.size = (group.rank, group.size) if group else (0, 1)

    @classmethod
    def of(cls, process_group: Any) -> "Team":
        """The team for a `process_group` argument. A lone process is not made to start a group."""
        launched = "RANK" in os.environ and "WORLD_SIZE" in os.environ
        alone = process_group is None and not dist.is_initialized() and not launched
        return cls(None if alone else shardplug.group_of(process_group))

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's `value`."""
        return self.group.exchange(value) if self.group else [value]

    def agree(self, what: str, facts: dict[str, str]) -> None:
        """Raise `MismatchError` on every rank unless all have the same facts."""
        if self.group:
            with self.group.agreeing(what) as shared:
                shared.update(facts)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Raise an error from the block on every rank, with its type."""
        try:
            yield
        except Exception as error:
            self._meet(error)
            raise
        self._meet(None)

    def work(self, label: str, steps: Iterable[int], total: int = 0) -> None:
        """Run each rank's steps, which yield how many of its `total` bytes they dealt with.

        The ranks meet about once a second. So a failure stops all of them soon, and one that has
        finished does not time out while another is still busy.
        """
        remaining, done, finished = iter(steps), 0, False
        with _Progress(label, self.rank == 0) as progress:
            while True:
                pause = time.monotonic() + min(_ROUND, settings.timeout() / 4)
                try:
                    for amount in remaining:
                        done += amount
                        if time.monotonic() > pause:
                            break
                    else:
                        finished = True
                except Exception as error:
                    self._meet(error)
                    raise
                ends, dones, totals = zip(*self._meet(None, [finished, done, total]), strict=True)
                progress.show(sum(dones), sum(totals), all(ends))
                if all(ends):
                    return

    def _meet(self, error: Exception | None, news: Any = None) -> list[Any]:
        """Every rank's news. A rank with no error of its own raises the first of the others'."""
        reports = self.exchange([error and _describe(error), news])
        for rank, (failure, _) in enumerate(reports):
            if failure and error is None:
                kind, text, number, filename = failure
                if number:
                    raise OSError(number, f"{text} (on rank {rank})", filename)
                raise _KINDS.get(kind, RuntimeError)(f"{text} (on rank {rank})")
        return [news for _, news in reports]


def _describe(error: Exception) -> list[Any]:
    """An error as JSON: its kind, text, errno and file name."""
    if isinstance(error, OSError) and error.errno:
        return ["", error.strerror, error.errno, error.filename]
    kind = next((name for name, kind in _KINDS.items() if isinstance(error, kind)), "")
    text = str(error.args[0]) if len(error.args) == 1 else str(error)
    return [kind, text if kind else f"{type(error).__name__}: {text}", 0, None]


class _Progress:
    """A line on stderr for work that turns out to be long."""

    def __init__(self, label: str, wanted: bool) -> None:
        self._label, self._start = label, time.monotonic()
        self._wanted = wanted and sys.stderr is not None
        self._terminal = self._wanted and sys.stderr.isatty()
        self._shown: float | None = None

    def __enter__(self) -> "_Progress":
        return self

    def __exit__(self, *error: object) -> None:
        if self._terminal and self._shown is not None:
            self._write("\n")

    def show(self, done: int, total: int, last: bool) -> None:
        elapsed = time.monotonic() - self._start
        if self._shown is None:
            due = elapsed >= _QUIET and not last
        else:
            due = last or self._terminal or elapsed - self._shown >= _LOG_EVERY
        if due and self._wanted:
            self._shown = elapsed
            share = f"{min(100, 100 * done // total)}%, " if total else ""
            line = f"shardplug: {self._label}: {share}{elapsed:.0f} s"
            self._write(f"\r{line}" if self._terminal else f"{line}\n")

    def _write(self, text: str) -> None:
        try:
            print(text, end="", file=sys.stderr, flush=True)
        except OSError:  # a full or closed log must not fail this rank alone
            self._wanted = False
