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
from typing import Any

import torch
from torch.distributed import TCPStore
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from shardplug.testing._report import name_signal

_PR_SET_CHILD_SUBREAPER = 36


def launch(
    script: Sequence[str],
    *,
    ranks: int,
    threads: int | None,
    node_options: Mapping[str, str],
    verbose: bool,
) -> int:
    """Run `["--", path, *args]` or `["-m", module, *args]`, and return the exit status."""
    _set_threads(threads, ranks)
    if not verbose:
        logging.disable(logging.ERROR)  # the launcher logs every signal that it sends
    if sys.platform == "linux":
        # Processes that a rank leaves behind become this one's children, so that it can end them.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with tempfile.TemporaryDirectory(prefix="shardplug-run-") as folder:
        options = {"nproc-per-node": str(ranks), "log-dir": folder, **node_options}
        if _is_local(node_options):
            store = _loopback_store()  # serves until this function returns
            options |= {"master-addr": store.host, "master-port": str(store.port)}
        flags = [f"--{name}={value}" for name, value in options.items()]
        arguments = torchrun.parse_args([*flags, "--no-python", sys.executable])
        rank = ["-P", "-m", "shardplug.cli._rank", folder, str(os.getpid())]
        arguments.training_script_args = [*rank, *script]
        try:
            torchrun.run(arguments)
        except ChildFailedError as error:
            statuses = {rank: failure.exitcode for rank, failure in error.failures.items()}
            return _report(Path(folder), statuses, verbose)
        except SignalException as error:
            print(f"shardplug run: stopped by {error.sigval.name}", file=sys.stderr)
            return 128 + error.sigval
        except Exception as error:
            if verbose:
                raise
            print(f"shardplug run: cannot launch: {type(error).__name__}: {error}", file=sys.stderr)
            return 1
        finally:
            for started in Path(folder).glob("*.pid"):
                _end_group(int(started.stem))
    return 0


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
    """torch's own choice, cut down to this process's affinity and its container's quota."""
    limits = [torch.get_num_threads()]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    with contextlib.suppress(OSError, ValueError):  # "max" where there is no quota
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        limits.append(quota // period)
    return min(limits)


def _loopback_store() -> TCPStore:
    """The rendezvous, on a free port that only this machine reaches. torch's listens everywhere."""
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


def _report(folder: Path, statuses: Mapping[int, int], verbose: bool) -> int:
    """Print why the job failed, and return its exit status. A status of -N means signal N."""
    if -signal.SIGPIPE in statuses.values():  # the reader of the output has left
        return 128 + signal.SIGPIPE
    recorded = [json.loads(path.read_text()) for path in folder.glob("*.failed")]
    recorded.sort(key=lambda failure: failure["time"])
    raised = [failure for failure in recorded if not failure["knock_on"]]
    knock_ons = [failure for failure in recorded if failure["knock_on"]]
    ended = [{"rank": rank, "status": status} for rank, status in sorted(statuses.items())]
    heard = {failure["rank"] for failure in recorded}
    silent = [failure for failure in ended if failure["rank"] not in heard]
    # The launcher ends the other ranks with SIGTERM, so that is the cause only if nothing else is.
    died = [failure for failure in silent if failure["status"] != -signal.SIGTERM]
    if not died and not raised and len(silent) == 1:
        died = silent
    causes = [*raised, *died, *knock_ons] or ended[:1]
    for failure in causes:
        if verbose or failure is causes[0] or failure in died:
            print(failure.get("traceback", ""), end="", file=sys.stderr)
            print(f"shardplug run: rank {failure['rank']} {_fate(failure)}", file=sys.stderr)
    status: int = causes[0]["status"]
    return 128 - status if status < 0 else status


def _fate(failure: Mapping[str, Any]) -> str:
    status = failure["status"]
    if status < 0:
        return f"was killed by signal {name_signal(-status)}"
    return "raised the error above" if failure.get("traceback") else f"exited with status {status}"
