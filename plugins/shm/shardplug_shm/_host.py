"""What a rank can tell of where it runs."""

import contextlib
import os
import socket
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from shardplug_shm import _segment


def extension_problem() -> str | None:
    """Why the C extension cannot be used, if it cannot."""
    if sys.platform != "linux":
        return "it needs Linux"
    try:
        import_module("shardplug_shm._native")
    except ModuleNotFoundError:
        note = Path(__file__).with_name("not_built.txt")
        why = f" ({note.read_text().strip()})" if note.exists() else ""
        return f"its C extension was not built{why}. Install a C compiler, then reinstall shardplug"
    except ImportError as error:
        return f"its C extension does not load ({error}). Reinstall shardplug"
    return None


def describe() -> dict[str, Any]:
    """This rank's surroundings, to compare with its peers'. Empty where they cannot be shared."""
    if sys.platform != "linux":
        return {}
    return {
        "host": _read("/proc/sys/kernel/random/boot_id") or socket.gethostname(),
        "memory": _identity(_segment.DIRECTORY),
        "network": _identity("/proc/self/ns/net"),
        "process": f"{os.getpid()} in {_identity('/proc/self/ns/pid')}",
        "cores": sorted(os.sched_getaffinity(0)),
        "quota": _quota(),
        "problem": extension_problem(),
    }


def is_crowded(ranks: list[dict[str, Any]], threads: int = 1) -> bool:
    """Whether the ranks that `describe` themselves so have too few cores for `threads` each."""
    cores = {core for rank in ranks for core in rank["cores"]}
    quotas = (rank["quota"] for rank in ranks if rank["quota"])
    return len(ranks) * threads > min([len(cores), *quotas])


def _quota() -> float | None:
    """The cores' worth of time that this container may use."""
    with contextlib.suppress(ValueError):
        allowed, period = map(int, _read("/sys/fs/cgroup/cpu.max").split())
        return allowed / period
    return None


def _read(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""


def _identity(path: str) -> str:
    try:
        status = os.stat(path)
    except OSError:
        return ""
    return f"{status.st_dev}:{status.st_ino}"
