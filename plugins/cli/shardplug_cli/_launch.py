"""Starts ranks with torch's launcher, says which failed first, and clears up after them."""

import contextlib
import ctypes
import json
import logging
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch.distributed import TCPStore
from torch.distributed import run as torchrun
from torch.distributed.elastic.agent.server import RunResult, WorkerGroup, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher import api as launcher

_PR_SET_CHILD_SUBREAPER = 36

#: A rank and its exit status, where -N means signal N. A rank that can do so leaves a record
#: with more keys: see `_rank._record`. `knock_on` means that it only heard of another's failure.
_Failure = dict[str, Any]


def launch(
    script: Sequence[str],
    *,
    ranks: int,
    threads: int | None,
    max_restarts: int,
    node_options: Mapping[str, str],
    verbose: bool,
    verify: Mapping[str, Any] | None = None,
) -> int:
    """Run `["--", path, *args]` or `["-m", module, *args]`, and return the exit status.

    Unless `verify` is None, the script runs under `shardplug.verify(**verify)`.
    """
    _set_threads(threads, ranks)
    if not verbose:
        logging.disable(logging.ERROR)  # the launcher logs every signal that it sends
    if sys.platform == "linux":
        # Processes that a rank leaves behind become this one's children, so that it can end them.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with tempfile.TemporaryDirectory(prefix="shardplug-run-") as folder:
        options = {"nproc-per-node": str(ranks), "log-dir": folder, **node_options}
        options["max-restarts"] = str(max_restarts)
        if _is_local(node_options):
            store = _loopback_store()  # serves until this function returns
            options |= {"master-addr": store.host, "master-port": str(store.port)}
        flags = [f"--{name}={value}" for name, value in options.items()]
        arguments = torchrun.parse_args([*flags, "--no-python", sys.executable])
        rank = ["-P", "-m", "shardplug_cli._rank", folder, str(os.getpid())]
        arguments.training_script_args = [*rank, json.dumps(verify), *script]
        _Agent.folder, _Agent.verbose = Path(folder), verbose
        vars(launcher)["LocalElasticAgent"] = _Agent  # torchrun takes no agent as an argument
        try:
            torchrun.run(arguments)
        except ChildFailedError:
            return _report(_Agent.causes, verbose)
        except SignalException as error:
            _say(f"stopped by {error.sigval.name}")
            return 128 + error.sigval
        except Exception as error:
            if verbose:
                raise
            _say(f"cannot launch: {type(error).__name__}: {error}")
            return 1
        finally:
            _clear_up(Path(folder))
    return 0


class _Agent(LocalElasticAgent):
    """torch's agent, which also notes why an attempt failed and announces the next one."""

    folder: ClassVar[Path]
    verbose: ClassVar[bool]
    causes: ClassVar[list[_Failure]] = []
    restarts = 0

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        # Look before torch does. It stops the other ranks, and then counts them as failed too.
        handlers = self._pcontext.subprocess_handlers  # type: ignore[union-attr]
        processes = {w.global_rank: handlers[w.local_rank].proc for w in worker_group.workers}
        statuses = {rank: process.poll() for rank, process in processes.items()}
        if None in statuses.values() and not any(statuses.values()):
            return RunResult(WorkerState.HEALTHY)
        self.causes[:] = _causes(self.folder, statuses)
        if _reader_has_left(self.causes):
            self._remaining_restarts = 0
        for process in processes.values():
            process.send_signal(signal.SIGCONT)  # a stopped rank would not act on SIGTERM
        return super()._monitor_workers(worker_group)

    def _stop_workers(self, worker_group: WorkerGroup) -> None:
        super()._stop_workers(worker_group)
        _clear_up(self.folder)

    def _restart_workers(self, worker_group: WorkerGroup) -> None:
        if self.causes:
            if self.verbose:
                _report(self.causes, verbose=True)
            self.restarts += 1
            why = _describe(self.causes[0], self.causes[0].get("summary", ""))
            _say(f"restarting ({self.restarts} of {worker_group.spec.max_restarts}) because {why}")
        else:
            _say("restarting because another machine has joined the job, or has restarted")
        self.causes.clear()
        super()._restart_workers(worker_group)


def _causes(folder: Path, statuses: Mapping[int, int | None]) -> list[_Failure]:
    """The failures so far. Those that may only follow from another rank's come last."""
    recorded = [json.loads(path.read_text()) for path in folder.glob("*.failed")]
    recorded.sort(key=lambda failure: failure["time"])
    heard = {failure["rank"] for failure in recorded}
    return [
        *(failure for failure in recorded if not failure["knock_on"]),
        *({"rank": rank, "status": n} for rank, n in statuses.items() if n and rank not in heard),
        *(failure for failure in recorded if failure["knock_on"]),
    ]


def _clear_up(folder: Path) -> None:
    """End what an attempt's ranks left running, and forget their failures."""
    for started in folder.glob("*.pid"):
        _end_group(int(started.stem))
    for path in [*folder.glob("*.pid"), *folder.glob("*.failed")]:
        path.unlink()


def _is_local(node_options: Mapping[str, str]) -> bool:
    """Whether the job is on this machine alone, and does not say where its ranks are to meet."""
    no_address = node_options.keys() <= {"nnodes", "node-rank"}
    return no_address and node_options.get("nnodes", "1") == "1"


def _set_threads(threads: int | None, ranks: int) -> None:
    if threads is not None:
        os.environ.update(OMP_NUM_THREADS=str(threads), MKL_NUM_THREADS=str(threads))
    elif not os.environ.get("OMP_NUM_THREADS"):
        os.environ["OMP_NUM_THREADS"] = str(max(1, _cores() // ranks))


def _cores() -> int:
    """torch's default thread count, limited by this process's affinity and container quota."""
    limits = [torch.get_num_threads()]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    with contextlib.suppress(OSError, ValueError):  # "max" where there is no quota
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        limits.append(quota // period)
    return min(limits)


def _loopback_store() -> TCPStore:
    """A rendezvous store on a free loopback port. torch's own would listen on every address."""
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    # The launcher's store is multi-tenant too, so it joins this server and starts none.
    return TCPStore(
        host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )


def _end_group(leader: int) -> None:
    """Kill what is left of a rank and the processes that it started."""
    if not hasattr(os, "waitid"):
        return
    with contextlib.suppress(ChildProcessError, ProcessLookupError):
        # This raises if no child of ours is in the group, whose id may by now be a stranger's.
        os.waitid(os.P_PGID, leader, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        os.killpg(leader, signal.SIGKILL)
        while True:
            os.waitid(os.P_PGID, leader, os.WEXITED)


def _report(causes: Sequence[_Failure], verbose: bool) -> int:
    """Print why the job failed, and return its exit status."""
    if _reader_has_left(causes):
        return 128 + signal.SIGPIPE
    for failure in causes:
        # Only a rank that left a record can have failed because of another.
        if verbose or failure is causes[0] or "knock_on" not in failure:
            print(failure.get("traceback", ""), end="", file=sys.stderr)
            _say(_describe(failure, "the error above"))
    status: int = causes[0]["status"]
    return 128 - status if status < 0 else status


def _reader_has_left(causes: Sequence[_Failure]) -> bool:
    """Whether the job ended because its output went to a pipe that closed, as under `head`."""
    return any(failure["status"] == -signal.SIGPIPE for failure in causes)


def _describe(failure: _Failure, error: str) -> str:
    """Say how a rank ended. `error` is what to call its exception, if it raised one."""
    rank, status = failure["rank"], failure["status"]
    if status < 0:
        names = {known.value: known.name for known in signal.Signals}  # real-time ones have none
        return f"rank {rank} was killed by signal {names.get(-status, f'SIG{-status}')}"
    how = f"raised {error}" if failure.get("traceback") else f"exited with status {status}"
    return f"rank {rank} {how}"


def _say(message: str) -> None:
    print(f"shardplug run: {message}", file=sys.stderr)
