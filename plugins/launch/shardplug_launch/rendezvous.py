"""Where the ranks of a job first meet: a store, of which each attempt at the job has its own part.

torchrun keeps one store across restarts. Without a prefix, the new ranks would read the addresses
that the backend posted for the old ones. `TORCHELASTIC_RESTART_COUNT` cannot be that prefix,
because each machine counts only the restarts that its own ranks caused.
"""

import hashlib
import os
import secrets
import socket
import sys
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from shardplug import format_ranks
from shardplug.errors import CollectiveError
from shardplug_launch.launchers import Job, export

# A server lasts as long as its process, so that the ranks can meet there again.
_servers: list[dist.Store] = []


def meet(job: Job, timeout: timedelta) -> dist.Store:
    """Wait for all ranks of the job, and return an empty store that they share."""
    if job.size == 1:
        return dist.HashStore()
    if job.launcher in ("torchrun", "env"):
        return next(rendezvous("env://", timeout=timeout))[0]
    # srun and mpirun keep no store, so rank 0 does.
    if job.address is None or job.port is None:
        missing = "" if job.address else "MASTER_ADDR to rank 0's host, and "
        raise ValueError(
            f"cannot join the job: {job.launcher} started {job.size} ranks, but does not say where "
            f"they are to meet. On every rank, set {missing}MASTER_PORT to a free port"
        )
    if job.local_size == job.size and "MASTER_ADDR" not in os.environ and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    try:
        if job.rank == 0:
            _servers.append(_serve(job.address, job.port))
        store = dist.TCPStore(job.address, job.port, timeout=timeout)
    except (OSError, dist.DistError) as error:
        action = "reach rank 0" if job.rank else "listen for the other ranks"
        raise CollectiveError(
            f"rank {job.rank} of {job.launcher}'s {job.size} cannot {action} at "
            f"{job.address}:{job.port} ({error}). On every rank, set MASTER_ADDR to rank 0's host, "
            "and MASTER_PORT to a port that is free there"
        ) from error
    # If another job has this port, its ranks must not take ours for their own.
    own_part = dist.PrefixStore(job.name or "", store)
    fresh = fresh_store(own_part, job.rank, job.size, timeout.total_seconds())
    export(job)
    return fresh


def confirm_joined(job: Job, store: dist.Store) -> None:
    """Keep rank 0 until all ranks have their group, since the store may end with its process."""
    if store.add("joining", 1) == job.size:
        store.set("joined", "")
    if job.rank == 0:
        store.wait(["joined"])


def _serve(address: str, port: int) -> dist.Store:
    """Start the store's server. At a loopback address, no other host can reach it."""
    listener = None
    if address == "localhost" or address.startswith("127."):
        listener = socket.create_server((address, port)).detach()
    elif not os.environ.get("MASTER_ADDR"):
        family, *_, here = socket.getaddrinfo(address, 0)[0]
        with socket.socket(family) as probe:
            probe.bind(here)  # this raises if the launcher put rank 0 on another host
    return dist.TCPStore(
        address, port, is_master=True, multi_tenant=True, master_listen_fd=listener
    )


def rendezvous(
    *args: Any, timeout: timedelta, **kwargs: Any
) -> Iterator[tuple[dist.Store, int, int]]:
    """Like `torch.distributed.rendezvous`, but the store that it yields is empty."""
    for store, rank, size in dist.rendezvous(*args, timeout=timeout, **kwargs):
        store.set_timeout(timeout)
        yield fresh_store(store, rank, size, timeout.total_seconds()), rank, size


def fresh_store(store: dist.Store, rank: int, size: int, timeout: float) -> dist.Store:
    """Wait for all ranks, and return the store under a prefix that is new and the same for all.

    Each rank posts a random token. The prefix is a digest of all the tokens, and each rank "signs"
    it by setting a key under it. A token from an earlier attempt may still be in the store, but the
    rank that posted it is dead, and so cannot sign a digest that includes a newer token.
    """
    posts = [f"shardplug/token/{each}" for each in range(size)]
    store.set(posts[rank], secrets.token_hex(8))
    prefix, signatures, start = "", list[str](), time.monotonic()
    while True:
        # Read first, since a peer that has all the signatures may go on and post its next token.
        tokens = store.multi_get(posts) if store.check(posts) else []
        if signatures and store.check(signatures):
            return dist.PrefixStore(prefix, store)
        digest = hashlib.blake2b(b"".join(tokens), digest_size=8).hexdigest()
        if tokens and prefix != f"shardplug/{digest}":
            prefix = f"shardplug/{digest}"
            signatures = [f"{prefix}/signed/{each}" for each in range(size)]
            store.set(signatures[rank], "")
        elif (waited := time.monotonic() - start) < timeout:
            time.sleep(min(0.5, 0.001 + waited / 20))
        elif absent := [n for n, key in enumerate(signatures or posts) if not store.check([key])]:
            raise CollectiveError(
                f"rank {rank} timed out after {timeout:g} s waiting for "
                f"{format_ranks(absent)} to join the job. Every rank must "
                "start it in the same way, such as with shardplug.init(). If they are only slow, "
                "raise SHARDPLUG_TIMEOUT"
            )
