"""The ranks that save or load together, and how they take long work in rounds."""

import sys
import threading
import time
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from tqdm import tqdm

import shardplug
from shardplug import settings

_ROUND = 1.0  # seconds of work between two meetings of the ranks
_QUIET = 2.0  # seconds before progress is first shown
# A damaged checkpoint is a RuntimeError. On every rank, callers must be able to tell these from it.
_EXACT = (OSError, KeyError, TypeError, ValueError)


class Team:
    """The ranks of a group, or this process alone if `group` is None. `what` names their call."""

    def __init__(self, what: str, group: shardplug.Group | None) -> None:
        self.what, self.group = what, group
        self.rank, self.size = (group.rank, group.size) if group else (0, 1)

    @classmethod
    def of(cls, what: str, process_group: Any) -> "Team":
        """The team for a `process_group` argument. A lone process is not made to start a group."""
        has_group = process_group is not None or dist.is_initialized()
        alone = not has_group and shardplug.find_job().size == 1
        return cls(what, None if alone else shardplug.group_of(process_group))

    def exchange(self, value: Any) -> list[Any]:
        """Call `Group.exchange`, if there is a group."""
        return self.group.exchange(value) if self.group else [value]

    def agreeing(self) -> AbstractContextManager[dict[str, Any]]:
        """Call `Group.agreeing`, if there is a group."""
        return self.group.agreeing(self.what, exact=_EXACT) if self.group else nullcontext({})

    def work(self, label: str, steps: Iterable[int], total: int = 0) -> None:
        """Run each rank's steps, which yield how many of its `total` bytes they dealt with.

        The ranks meet about once a second. So a failure stops all of them soon, and one that has
        finished does not time out while another is still busy.
        """
        remaining, done, finished = iter(steps), 0, False
        with _Progress(
            desc=f"shardplug: {label}",
            bar_format="{desc}: {elapsed}",
            file=SimpleNamespace(write=_write),
            disable=self.rank != 0,
            delay=_QUIET,
            mininterval=0,
            miniters=0,
        ) as progress:
            while True:
                pause = time.monotonic() + min(_ROUND, settings.timeout() / 4)
                with self.agreeing():
                    for amount in remaining:
                        done += amount
                        if time.monotonic() > pause:
                            break
                    else:
                        finished = True
                ends, dones, totals = zip(*self.exchange([finished, done, total]), strict=True)
                progress.show(sum(dones), sum(totals))
                if all(ends):
                    return


class _Progress(tqdm):  # type: ignore[misc]
    # By default tqdm starts a thread, and takes a multiprocessing lock, after which the program
    # could no longer call `set_start_method`.
    monitor_interval, _lock = 0, threading.RLock()

    def show(self, done: int, total: int) -> None:
        if total:
            self.total, self.bar_format = total, "{desc}: {percentage:.0f}%, {elapsed}"
        self.update(done - self.n)


def _write(text: str) -> None:
    with suppress(OSError, AttributeError):  # a full, closed or absent log must not fail a save
        sys.stderr.write(text)
        sys.stderr.flush()
