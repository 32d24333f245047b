"""Notices when the ranks of a group are out of step, so that they raise instead of hanging.

An error that every rank raised is harmless. After one that only some ranks raised, the collectives
no longer pair up, so the group is broken for good. To tell the two apart, each rank counts its
collectives and its errors, and posts the counts in the process group's store. The store is used
only after an error or during a long wait.
"""

import ctypes
import os
import sys
import time
import warnings
import weakref
from collections.abc import Sequence
from types import FrameType
from typing import NoReturn

import torch.distributed as dist

from shardplug import settings
from shardplug._collectives.board import Board, Fault
from shardplug._text import format_ranks
from shardplug.errors import CollectiveError, WaitWarning

_LONG_WAIT = 4.0  # seconds, after which a rank says what it is waiting for
_SAME_CALLS = "Every rank must make the same calls on sharded tensors, in the same order"


class Health:
    """One rank's view of whether its group is still in step."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self._board = Board(store, rank, size)
        self._rank, self._size = rank, size
        self.faults = 0  # errors on this rank
        self._last_error = ""
        self._shared_faults = 0  # how many of them all ranks are known to have had
        self._turn = ctypes.c_int64()  # compiled code counts its collectives here too
        self.turn_address = ctypes.addressof(self._turn)
        self._kind = ""  # of the current collective
        self._warned = 0  # the last turn that gave a WaitWarning
        self.broken: str | None = None
        _all.add(self)

    @property
    def turn(self) -> int:
        """The number of the current collective."""
        return self._turn.value

    def begin(self, kind: str, count: int = 1) -> None:
        """Start a collective, unless a fault has put the ranks out of step."""
        if self.broken:  # tested here too, to spare a small all-reduce the call
            self.refuse_if_broken()
        self._turn.value += count
        self._kind = kind
        if self._shared_faults != self.faults:
            self._wait_for_shared_fault()

    def refuse_if_broken(self) -> None:
        """Raise if the group can no longer communicate."""
        if self.broken:
            raise CollectiveError(f"this process group cannot be used any more: {self.broken}")

    def record(self, error: BaseException) -> None:
        """Post an error in the store."""
        if self._size > 1 and not self.broken:
            self.faults += 1
            self._last_error = f"{type(error).__name__}: {error}"[:500]
            self._board.post_fault(self.faults, Fault(self._rank, self.turn, self._last_error))

    def poll(self, waited: float, absent: Sequence[int] = ()) -> None:
        """Raise if there is no point in waiting longer for the current collective."""
        if reason := self._board.broken():
            self.give_up(reason)
        if (fault := self._board.fault(self.faults + 1)) and fault.turn < self.turn:
            self.give_up(
                f"rank {fault.rank} failed alone with {fault.message}. The ranks are now out of "
                "step, so an error cannot be caught and skipped unless every rank has it"
            )
        overdue = waited > settings.timeout()
        warn = self._warned != self.turn and waited > min(_LONG_WAIT, settings.timeout() / 2)
        absent = absent or self._roll_call(listen=overdue or warn)
        who = format_ranks(absent) or "another rank"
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
        silent, start = set(self._roll_call(listen=True)), time.monotonic()
        while silent and (waited := time.monotonic() - start) < 1:
            time.sleep(0.05 + waited / 4)
            silent.intersection_update(self._roll_call(listen=True))  # the store may go meanwhile
        return sorted(silent)

    def give_up(self, reason: str) -> NoReturn:
        """Break the group, and raise."""
        raise CollectiveError(self.mark_broken(reason))

    def mark_broken(self, reason: str) -> str:
        """Break the group on every rank. Returns the first reason that any rank gave."""
        if not self.broken:
            self.broken = self._board.post_broken(reason)
        return self.broken

    def _wait_for_shared_fault(self) -> None:
        """After an error here, wait until every peer has had one too."""
        # A peer that had none is waiting in a collective, where its `poll` breaks the group.
        start = time.monotonic()
        while not self._board.all_have_failed(self.faults):
            waited = time.monotonic() - start
            if reason := self._board.broken():
                self.give_up(reason)
            if self._board.is_lost:
                self.give_up(f"an op failed on rank {self._rank}, and the store's host has exited")
            if waited > settings.timeout():
                peers = self._board.peers().items()
                who = format_ranks(
                    [peer for peer, its in peers if its.faults < self.faults], " or "
                )
                if who:
                    self.give_up(f"rank {self._rank} failed with {self._last_error}, but not {who}")
                break
            time.sleep(min(0.05, 0.0002 + waited / 10))
        self._shared_faults = self.faults

    def _roll_call(self, listen: bool) -> list[int]:
        """Post that this rank is waiting. With `listen`, return the peers that have not done so.

        This serves the transports that cannot see who is missing from a collective.
        """
        self._board.post_wait(self.turn, self._kind)
        peers = self._board.peers() if listen else {}
        return [peer for peer, status in peers.items() if status.turn < self.turn]

    def _compare_kinds(self) -> None:
        """Raise if the next rank waits in another kind of collective, as neither would ever end."""
        peer = (self._rank + 1) % self._size
        turn, kind, _ = self._board.status(peer)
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
