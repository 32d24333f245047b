"""Jobs whose ranks die or live in namespaces, which a reused pool cannot host.

    python tests/shm/jobs.py FOLDER

All of them run at once, forked from one import of torch. Rank 0 hosts each job's store, and no
rank is reaped before the end, so the dead ones are zombies. Ranks report to FOLDER/JOB.RANK.
"""

import contextlib
import ctypes
import json
import os
import signal
import socket
import sys
import time
import traceback
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

import shardplug

NEW_MOUNTS, NEW_PIDS, NEW_NETWORK = 0x20000, 0x20000000, 0x40000000
libc = ctypes.CDLL(None)
starts = []


def unshare(flag):
    if libc.unshare(flag):
        raise NotImplementedError("this user may not make namespaces")


def own_shared_memory(size):
    unshare(NEW_MOUNTS)
    recursively_private = 0x4000 | 0x40000
    if libc.mount(None, b"/", None, recursively_private, None) or libc.mount(
        b"tmpfs", b"/dev/shm", b"tmpfs", 0, f"size={size}".encode()
    ):
        raise NotImplementedError("this user may not mount")


def die():
    os.kill(os.getpid(), signal.SIGKILL)
    os._exit(9)  # the first process of a pid namespace is immune to its own signal


def add(numel=1):
    group = shardplug.group_of()
    starts.append(time.monotonic())
    return group.all_reduce(torch.ones(numel))[-1].item()


def killed(rank):
    add()
    return die() if rank == 1 else add()


def killed_before_a_start(rank):
    add()
    return die() if rank == 1 else shardplug.group_of().start_all_reduce(torch.ones(1)).wait()


def killed_in_a_collective(rank):
    add()
    if rank == 1:
        signal.setitimer(signal.ITIMER_REAL, 0.05)  # with no handler, this kills
    while True:
        add(1 << 22)


def store_host_killed_leaving_a_child(rank):
    add()
    if rank == 0:
        if os.fork() == 0:  # like a DataLoader worker, it holds the store's sockets
            signal.pause()
        die()
    return add()


def exited_early(rank):
    add()
    return None if rank == 1 else add()


def exited_after_its_last_collective(rank):
    """Rank 1 is stopped inside the collective until rank 0 has finished it and gone."""
    pids = shardplug.group_of().exchange(os.getpid())
    if rank == 1:
        return add()
    time.sleep(0.5)
    os.kill(pids[1], signal.SIGSTOP)
    if os.fork() == 0:
        time.sleep(0.5)
        os.kill(pids[1], signal.SIGCONT)
        os._exit(0)
    return add()


def killed_in_a_pid_namespace(rank):
    add()
    time.sleep(0.3 * rank)  # it must be seen to be alive first
    assert add() == 2
    return die() if rank == 1 else add()


def in_two_networks(rank):
    if rank == 1:
        unshare(NEW_NETWORK)  # gloo's connections are made by now, and stay
    return add()


JOBS = {
    "killed": (3, killed),
    "killed_on_gloo": (3, killed),
    "killed_before_a_start": (2, killed_before_a_start),
    "killed_in_a_collective": (2, killed_in_a_collective),
    "store_host_killed_leaving_a_child": (3, store_host_killed_leaving_a_child),
    "exited_early": (2, exited_early),
    "exited_after_its_last_collective": (2, exited_after_its_last_collective),
    "killed_in_a_pid_namespace": (2, killed_in_a_pid_namespace),
    "in_two_networks": (2, in_two_networks),
    "separate_memory": (2, lambda rank: add()),
    "full_memory": (2, lambda rank: add()),
    "small_memory": (2, lambda rank: add(1 << 23)),
}


def run_rank(name, rank, listener):
    size, job = JOBS[name]
    if name == "killed_on_gloo":
        os.environ["SHARDPLUG_DISABLE"] = "shm"
    if name == "separate_memory":
        own_shared_memory("64m")
    if name == "killed_in_a_pid_namespace":
        unshare(NEW_PIDS)
        if child := os.fork():
            os.waitpid(child, 0)
            os._exit(0)
    port, fd = listener.getsockname()[1], listener.detach()
    if rank:
        os.close(fd)
    options = {} if rank else {"is_master": True, "master_listen_fd": fd}
    store = dist.TCPStore("127.0.0.1", port, size, **options)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    with warnings.catch_warnings(record=True) as caught:
        try:
            report = {"result": job(rank)}
        except shardplug.errors.CollectiveError as error:
            report = {"error": str(error), "waited": time.monotonic() - starts[-1]}
    transport = shardplug.group_of().transport.name
    return report | {"transport": transport, "warnings": [str(w.message) for w in caught]}


@contextlib.contextmanager
def reporting(path):
    """The rest of a forked process's life."""
    report = {}
    try:
        yield report
    except NotImplementedError as reason:
        report["skip"] = str(reason)
    except BaseException:
        report["crash"] = traceback.format_exc()
    path.write_text(json.dumps(report))
    os._exit(0)


def run_job(name, folder):
    if name in ("full_memory", "small_memory"):
        own_shared_memory("64k" if name == "full_memory" else "4m")
    if "namespace" in name or "networks" in name:
        unshare(NEW_MOUNTS)  # so that all ranks skip, or none
    ranks = []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for rank in range(JOBS[name][0]):
            ranks.append(os.fork())
            if not ranks[-1]:
                with reporting(folder / f"{name}.{rank}") as report:
                    report.update(run_rank(name, rank, listener))
    for pid in ranks:
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)


def main(folder):
    torch.set_num_threads(1)
    shardplug.group_of  # noqa: B018 (imported once, before the forks)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", SHARDPLUG_TIMEOUT="30")
    jobs = []
    for name in JOBS:
        jobs.append(os.fork())
        if not jobs[-1]:
            with reporting(folder / name):
                run_job(name, folder)
    for pid in jobs:
        os.waitpid(pid, 0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
