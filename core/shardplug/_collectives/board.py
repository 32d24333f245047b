"""What the ranks of a group post in its store, to tell each other of faults and long waits.

One server answers every rank of a job, so each method takes a fixed number of requests, however
many ranks there are. The keys are:

    broken      the first reason that any rank gave for breaking the group
    fault/N     the earliest among the ranks' Nth errors
    faults/N    how many ranks have had an Nth error
    rank/RANK   that rank's latest `Status`
    ranks       the ranks that have posted a status, so that all can be read in one request
"""

import contextlib
import json
import threading
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch.distributed as dist

_T = TypeVar("_T")
_STORE_PATIENCE = 1.0  # seconds


class Fault(NamedTuple):
    """An error on one rank."""

    rank: int
    turn: int
    """The number of the last collective that the rank had entered."""
    message: str


class Status(NamedTuple):
    """What a rank last said of itself."""

    turn: int = 0
    """The number of the last collective in which it had to wait."""
    kind: str = ""
    """The kind of that collective."""
    faults: int = 0
    """How many errors it has had."""


class Board:
    """One rank's access to the store. If the store does not answer, it reads as empty."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self._store = dist.PrefixStore("shardplug", store)
        self._rank, self._size = rank, size
        self._status = Status()
        self._is_listed = False
        self._asking = threading.Thread()  # the latest request, which may hang
        self.is_lost = False
        """Whether the store's host has exited."""

    def post_broken(self, reason: str) -> str:
        """Post why the group is broken, unless a rank has. Returns the reason that stands."""
        first = self._ask(lambda: self._store.compare_set("broken", "", reason))
        return first.decode() if first else reason

    def post_fault(self, number: int, fault: Fault) -> None:
        """Post this rank's error, which is its `number`th."""
        self._status = self._status._replace(faults=number)

        def post() -> None:
            key, mine = f"fault/{number}", json.dumps(fault)
            posted = self._store.compare_set(key, "", mine).decode()
            while Fault(*json.loads(posted)).turn > fault.turn:
                posted = self._store.compare_set(key, posted, mine).decode()
            self._post_status()
            if self._store.add(f"faults/{number}", 1) == self._size and number > 1:
                # All ranks are past the error before this one, so none will ask for it again.
                self._store.delete_key(f"fault/{number - 1}")
                self._store.delete_key(f"faults/{number - 1}")

        self._ask(post)

    def post_wait(self, turn: int, kind: str) -> None:
        """Post that this rank is waiting in a collective."""
        if turn != self._status.turn and not self._asking.is_alive():
            self._status = self._status._replace(turn=turn, kind=kind)
            self._ask(self._post_status)

    def broken(self) -> str | None:
        """Why the group is broken, if it is."""
        return self._read("broken")

    def fault(self, number: int) -> Fault | None:
        """The earliest `number`th error of any rank."""
        text = self._read(f"fault/{number}")
        return Fault(*json.loads(text)) if text else None

    def all_have_failed(self, number: int) -> bool:
        """Whether every rank has had a `number`th error."""
        return int(self._read(f"faults/{number}") or 0) == self._size

    def status(self, rank: int) -> Status:
        """One rank's status."""
        return Status(*json.loads(self._read(f"rank/{rank}") or "[]"))

    def peers(self) -> dict[int, Status]:
        """The status of every other rank. The reply grows with the group, so it is seldom read."""
        ranks = (self._read("ranks") or "").split()
        keys = [f"rank/{rank}" for rank in ranks]
        texts = self._ask(lambda: self._store.multi_get(keys)) if keys else None
        posted = dict(zip(map(int, ranks), texts or (), strict=False))
        peers = (peer for peer in range(self._size) if peer != self._rank)
        return {peer: Status(*json.loads(posted.get(peer, "[]"))) for peer in peers}

    def _post_status(self) -> None:
        self._store.set(f"rank/{self._rank}", json.dumps(self._status))
        if not self._is_listed:
            self._is_listed = True
            self._store.append("ranks", f"{self._rank} ")  # type: ignore[attr-defined]

    def _read(self, key: str) -> str | None:
        if self._asking.is_alive():
            return None
        value = self._ask(lambda: self._store.get(key) if self._store.check([key]) else None)
        return value.decode() if value else None

    def _ask(self, request: Callable[[], _T]) -> _T | None:
        """The store's answer, or None if its host has exited or does not reply.

        A stopped host never replies, nor does a dead one whose forked child holds its sockets. So
        the request runs in a thread that can be left behind.
        """
        if self.is_lost:  # each further try would only make torch print another warning
            return None
        answers = []

        def ask() -> None:
            try:
                answers.append(request())
            except RuntimeError:
                self.is_lost = True

        thread = self._asking = threading.Thread(target=ask, daemon=True)
        with contextlib.suppress(RuntimeError):  # no thread starts while Python shuts down
            thread.start()
            thread.join(_STORE_PATIENCE)
        return answers[0] if answers else None
