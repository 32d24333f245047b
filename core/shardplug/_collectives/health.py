"""Notices when the ranks of a group are out of step, so that they raise instead of hanging.

An error that every rank raised is harmless. After one that only some ranks raised, the collectives
no longer pair up, so the group is broken for good. To tell the two apart, each rank counts its
collectives and its errors, and posts the counts in the process group's store. The store is used
only after an error or during a long wait. Its keys are:

    fault/RANK  that rank's number of errors, and the collective and message of the last one
    turn/RANK   the number and kind of the last collective in which that rank had to wait
    broken      the first reason that any rank gave for breaking the group
"""

import contextlib
import json
import os
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import NoReturn

import torch.distributed as dist

from shardplug import settings
from shardplug.errors import CollectiveError, WaitWarning

_STORE_PATIENCE = 1.0  # seconds
_LONG_WAIT = 4.0  # seconds, after which a rank says what it is waiting for
_SAME_CALLS = "Every rank must make the same calls on sharded tensors, in the same order"


class Health:
    """One rank's view of whether its group is still in step."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self._store = dist.PrefixStore("shardplug", store)
        self._rank = rank
        self._peers = [peer for peer in range(size) if peer != rank]
        self.faults = 0  # errors on this rank
        self._shared_faults = 0  # how many of them all ranks are known to have had
        self.turn = 0  # the number of the current collective
        self._kind = ""  # and its kind
        self._warned = 0  # the last turn that gave a WaitWarning
        self._asking = threading.Thread()  # the latest request to the store, which may hang
        self._store_lost = False
        self.broken: str | None = None
        _all.add(self)

    def begin(self, kind: str) -> None:
        """Start a collective, unless a fault has put the ranks out of step."""
        if self.broken:  # tested here too, to spare a small all-reduce the call
            self.refuse_if_broken()
        self.turn += 1
        self._kind = kind
        if self._shared_faults != self.faults:
            self._wait_for_shared_fault()

    def refuse_if_broken(self) -> None:
        """Raise if the group can no longer communicate."""
        if self.broken:
            raise CollectiveError(f"this process group cannot be used any more: {self.broken}")

    def record(self, error: BaseException) -> None:
        """Post an error in the store. It counts once, however many calls it passes through."""
        recorded = vars(error).setdefault("shardplug_recorded", set())
        if id(self) in recorded:
            return
        recorded.add(id(self))
        if self._peers and not self.broken:
            self.faults += 1
            fault = [self.faults, self.turn, f"{type(error).__name__}: {error}"[:500]]
            self._ask(self._store.set, f"fault/{self._rank}", json.dumps(fault))

    def poll(self, waited: float, absent: Sequence[int] = ()) -> None:
        """Raise if there is no point in waiting longer for the current collective."""
        if reason := self._read("broken"):
            self.give_up(reason)
        for peer in self._peers:
            count, turn, message = self._fault_of(peer)
            if count > self.faults and turn < self.turn:
                self.give_up(
                    f"rank {peer} failed alone with {message}. The ranks are now out of step, so "
                    "an error cannot be caught and skipped unless every rank has it"
                )
        overdue = waited > settings.timeout()
        warn = self._warned != self.turn and waited > min(_LONG_WAIT, settings.timeout() / 2)
        absent = absent or self._roll_call(listen=overdue or warn)
        who = ", ".join(f"rank {rank}" for rank in absent) or "another rank"
        if overdue:
            self.give_up(
                f"rank {self._rank} timed out after {settings.timeout():g} s (SHARDPLUG_TIMEOUT) "
                f"waiting for {who}. {_SAME_CALLS}"
            )
        if not absent:
            self._compare_kinds()
        elif warn:
            self._warn_of_wait(who)
        self._warned = self.turn if warn else self._warned

    def silent_peers(self) -> list[int]:
        """After the process group has failed, list the peers that stay silent for a second."""
        silent, deadline = set(self._peers), time.monotonic() + 1
        while silent and time.monotonic() < deadline:
            silent.intersection_update(self._roll_call(listen=True))  # the store may go meanwhile
            time.sleep(0.05)
        return sorted(silent)

    def give_up(self, reason: str) -> NoReturn:
        """Break the group, and raise."""
        raise CollectiveError(self.mark_broken(reason))

    def mark_broken(self, reason: str) -> str:
        """Break the group on every rank. Returns the first reason that any rank gave."""
        if not self.broken:
            self.broken = self._ask(self._store.compare_set, "broken", "", reason) or reason
        return self.broken

    def _wait_for_shared_fault(self) -> None:
        """After an error here, wait until every peer has had one too."""
        # A peer that had none is waiting in a collective, where its `poll` breaks the group.
        start = time.monotonic()
        while absent := [peer for peer in self._peers if self._fault_of(peer)[0] < self.faults]:
            waited = time.monotonic() - start
            if reason := self._read("broken"):
                self.give_up(reason)
            if self._store_lost:
                self.give_up(f"an op failed on rank {self._rank}, and the store's host has exited")
            if waited > settings.timeout():
                message = self._fault_of(self._rank)[2]
                self.give_up(f"rank {self._rank} failed with {message}, but not rank {absent[0]}")
            time.sleep(min(0.05, 0.0002 + waited / 10))
        self._shared_faults = self.faults

    def _roll_call(self, listen: bool) -> list[int]:
        """Post that this rank is waiting. With `listen`, return the peers that have not done so.

        This serves the transports that cannot see who is missing from a collective.
        """
        if not self._asking.is_alive():
            self._ask(self._store.set, f"turn/{self._rank}", f"{self.turn} {self._kind}")
        peers = self._peers if listen else []
        return [peer for peer in peers if self._last_wait(peer)[0] < self.turn]

    def _last_wait(self, rank: int) -> tuple[int, str]:
        """The turn and the kind of the last collective in which a rank had to wait."""
        turn, _, kind = (self._read(f"turn/{rank}") or "0").partition(" ")
        return int(turn), kind

    def _compare_kinds(self) -> None:
        """Raise if the next rank waits in another kind of collective, as neither would ever end."""
        peer = (self._rank + 1) % (len(self._peers) + 1)
        turn, kind = self._last_wait(peer)
        if turn == self.turn and kind != self._kind:
            self.give_up(
                f"the ranks entered different collectives: rank {self._rank} is in {self._kind}; "
                f"rank {peer} is in {kind}. {_SAME_CALLS}"
            )

    def _warn_of_wait(self, who: str) -> None:
        """Say what this rank waits for, long before the timeout does."""
        called = frame = sys._getframe()
        while frame.f_back and _is_library(frame):
            called, frame = frame, frame.f_back
        name = called.f_code.co_qualname.rpartition("<locals>.")[2]
        place = frame.f_code.co_filename, frame.f_lineno
        warning = WaitWarning(
            f"rank {self._rank} is waiting for {who} to join the {self._kind} that "
            f"{name} needs. If only some ranks run this line, as under "
            "`if rank == 0:`, run it on all: reading or saving a sharded tensor takes every rank. "
            f"The wait ends after {settings.timeout():g} s (SHARDPLUG_TIMEOUT)"
        )
        warned = frame.f_globals.setdefault("__warningregistry__", {})
        try:
            warnings.warn_explicit(warning, WaitWarning, *place, registry=warned)
        except WaitWarning:  # a filter made it an error, but the others may only be slow
            warnings.showwarning(warning, WaitWarning, *place)

    def _fault_of(self, rank: int) -> tuple[int, int, str]:
        count, turn, message = json.loads(self._read(f"fault/{rank}") or '[0, 0, ""]')
        return count, turn, message

    def _read(self, key: str) -> str | None:
        if self._asking.is_alive():
            return None
        return self._ask(lambda: self._store.get(key) if self._store.check([key]) else None)

    def _ask(self, request: Callable[..., bytes | None], *args: str) -> str | None:
        """The store's answer, or None if its host has exited or does not reply.

        A stopped host never replies, nor does a dead one whose forked child holds its sockets. So
        the request runs in a thread that can be left behind.
        """
        if self._store_lost:  # each further try would only make torch print another warning
            return None
        answers = []

        def ask() -> None:
            try:
                answers.append(request(*args))
            except RuntimeError:
                self._store_lost = True

        thread = self._asking = threading.Thread(target=ask, daemon=True)
        with contextlib.suppress(RuntimeError):  # no thread starts while Python shuts down
            thread.start()
            thread.join(_STORE_PATIENCE)
        return answers[0].decode() if answers and answers[0] else None


def _is_library(frame: FrameType) -> bool:
    """Whether a frame runs torch, shardplug or any installed package, and so is not the user's."""
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    ours = package in ("torch", "contextlib") or package.partition("_")[0] == "shardplug"
    return ours or "site-packages" in frame.f_code.co_filename


def _break_after_fork() -> None:
    for health in _all:
        health.broken = "this process is a fork of one of its ranks"


_all: weakref.WeakSet[Health] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_break_after_fork)
