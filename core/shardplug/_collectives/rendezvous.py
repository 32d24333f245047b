"""Gives each attempt at a job a part of the launcher's store that no other attempt has used.

torchrun keeps one store across restarts. Without a prefix, the new ranks would read the addresses
that the backend posted for the old ones. `TORCHELASTIC_RESTART_COUNT` cannot be that prefix,
because each machine counts only the restarts that its own ranks caused.
"""

import hashlib
import secrets
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from shardplug.errors import CollectiveError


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
                f"{', '.join(f'rank {each}' for each in absent)} to join the job. Every rank must "
                "start it in the same way, such as with shardplug.init(). If they are only slow, "
                "raise SHARDPLUG_TIMEOUT"
            )
