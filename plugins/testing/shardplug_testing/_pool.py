"""A reusable set of rank processes."""

import contextlib
import os
import pickle
import shutil
import signal
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Self, TypeVar

from shardplug_testing import _report
from shardplug_testing._devices import backend_for
from shardplug_testing._pickling import dumps
from shardplug_testing._report import Outcome, RankError, in_step
from shardplug_testing._server import shared_server

T = TypeVar("T")

_STARTUP = 120  # seconds for the ranks to find each other
_GRACE = 1  # seconds for the other ranks to finish once one has failed
# The files that carry a call to a rank. Their frames tell the user nothing.
_CARRIERS = [str(Path(__file__).with_name(name)) for name in ("_rank.py", "_remote.py")]


class RankPool:
    """`world_size` processes, joined in a default group, that run functions together.

    The ranks start on first use, and again after a call that failed or left them out of step.
    `env` is added to their environment, with each rank's number in place of "{rank}". `timeout`
    limits each call, in seconds. With a `device` of "sim" or "cuda", the group has that device's
    backend, and gloo too if `cpu_backend`. The modules in `preload` are imported once, before the
    ranks are forked.
    """

    def __init__(
        self,
        world_size: int,
        *,
        env: Mapping[str, str] | None = None,
        timeout: float = 120,
        device: str = "cpu",
        cpu_backend: bool = True,
        preload: Sequence[str] = (),
    ) -> None:
        if type(world_size) is not int or world_size < 1:
            raise ValueError(f"the number of ranks must be a positive int, not {world_size!r}")
        if not all(isinstance(text, str) for item in (env or {}).items() for text in item):
            raise TypeError(f"env must map strings to strings, but it is {env!r}")
        self.world_size = world_size
        self.timeout = timeout
        self.device = device
        self._env = dict(env or {})
        self._backend = backend_for(device, cpu_backend)
        self._pids: list[int] = []
        self._connections: list[Connection] = []
        self._preload = (preload,) if isinstance(preload, str) else tuple(preload)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @staticmethod
    def warm_up() -> None:
        """Start importing torch in the background, so that the first `run` of a pool waits less."""
        shared_server()

    def run(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> list[T]:
        """Call `function(*args, **kwargs)` on every rank, and return the results in rank order.

        Everything travels by cloudpickle. What the ranks print or warn is repeated here. Raises
        `RankError` if any rank raises, dies or runs out of time.
        """
        call = dumps((function, args, kwargs))
        filters = [dumps(entry) for entry in warnings.filters]
        request = (os.getcwd(), sys.path, filters, call)
        try:
            if not self._pids or wait(self._connections, 0):  # a rank may have died while idle
                self._start()
            outcomes = self._ask([(env, *request) for env in self._environments()], self.timeout)
        except BaseException:
            self.close()
            raise
        if not in_step(outcomes):
            self.close()
        for warning in dict.fromkeys(entry for each in outcomes for entry in each.warnings):
            _repeat_warning(*warning)
        return [pickle.loads(outcome.value) for outcome in outcomes]

    def close(self) -> None:
        """End the ranks. A later `run` starts new ones."""
        if self._pids:
            for pid, connection in zip(self._pids, self._connections, strict=True):
                if not connection.closed:
                    self._server.end(pid)
                    connection.close()
            shutil.rmtree(self._folder, ignore_errors=True)
        self._pids, self._connections = [], []

    def _start(self) -> None:
        self.close()
        self._server = shared_server(self._preload)
        self._folder = Path(tempfile.mkdtemp(dir=self._server.folder))
        for _ in range(self.world_size):
            pid, connection = self._server.fork()
            self._pids.append(pid)
            self._connections.append(connection)
        shared = (self.world_size, self.device, self._backend, self._folder, sys.path)
        self._ask([(*own, *shared) for own in enumerate(self._environments())], _STARTUP)

    def _environments(self) -> list[dict[str, str]]:
        return [
            {**os.environ, **{k: v.replace("{rank}", str(rank)) for k, v in self._env.items()}}
            for rank in range(self.world_size)
        ]

    def _ask(self, requests: list[Any], timeout: float) -> list[Outcome]:
        """Send each rank its request and collect the answers. Raises unless all succeed in time."""
        for connection, request in zip(self._connections, requests, strict=True):
            with contextlib.suppress(OSError):  # a dead rank shows when its answer is due
                connection.send(request)
        outcomes: dict[int, Outcome] = {}
        pending = {connection: rank for rank, connection in enumerate(self._connections)}
        deadline = time.monotonic() + timeout
        while pending and (ready := wait(list(pending), max(0, deadline - time.monotonic()))):
            for rank in [pending.pop(each) for each in list(pending) if each in ready]:
                outcomes[rank] = self._receive(rank)
                if outcomes[rank].failure:
                    deadline = min(deadline, time.monotonic() + _GRACE)
        printed = {rank: self._drain(f"{rank}.out") for rank in range(self.world_size)}
        for who, text in _report.fold(printed):
            sys.stdout.writelines(f"[{who}] {line}\n" for line in text.splitlines())
        if any(outcome.failure for outcome in outcomes.values()):
            raise RankError(_report.describe_failures(outcomes, self.world_size))
        if pending:
            stacks = {rank: self._request_stack(rank) for rank in pending.values()}
            raise RankError(_report.describe_hang(stacks, self.world_size, timeout))
        return [outcomes[rank] for rank in range(self.world_size)]

    def _receive(self, rank: int) -> Outcome:
        try:
            return self._connections[rank].recv()
        except (EOFError, OSError):
            self._connections[rank].close()
            death = _report.describe_death(self._server.end(self._pids[rank]))
            # The time of death is unknown, but it is the likely cause of any other failure.
            return Outcome(0, failure=f"{death}\n{self._read_stack(rank)}".strip())

    def _request_stack(self, rank: int) -> str:
        """Have a stuck rank's fault handler write its stack, and wait until that stops growing."""
        os.kill(self._pids[rank], signal.SIGUSR1)
        path, size = self._folder / f"{rank}.stack", 0
        for _ in range(100):
            time.sleep(0.05)
            size, before = path.stat().st_size if path.exists() else 0, size
            if size and size == before:
                break
        return self._read_stack(rank) or "  (it does not answer)"

    def _read_stack(self, rank: int) -> str:
        """The frames that the rank's fault handler wrote, down to the kit's own."""
        frames = []
        for line in self._drain(f"{rank}.stack").splitlines():
            if any(file in line for file in _CARRIERS):
                break
            if line.startswith("  File"):
                frames.append(line)
        return "\n".join(frames)

    def _drain(self, name: str) -> str:
        """Read and empty a file that a rank appends to."""
        path = self._folder / name
        if not path.exists() or not (text := path.read_text(errors="replace")):
            return ""
        os.truncate(path, 0)
        return text


def _repeat_warning(text: str, pickled_category: bytes, filename: str, line: int) -> None:
    category = pickle.loads(pickled_category)
    message = text
    with contextlib.suppress(TypeError):  # its constructor may take other arguments
        message = category(text)
    # The rank's filters have already let it through, so this process's filters are not applied.
    warnings.showwarning(message, category, filename, line)
