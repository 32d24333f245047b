"""Gives each rank of a job a card, and picks the backend that can serve them all.

No rank can decide alone. One that sees a single card may have it to itself, as under
`srun --gpus-per-task=1`, or share it with all the others, which NCCL refuses. So the ranks post the
identities of the cards that they see, and rank 0 deals them out.
"""

import json
import os
import socket
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from shardplug_launch.launchers import Job


class Seen(NamedTuple):
    """What one rank can use."""

    cards: Sequence[str]
    """By index. Two ranks that see the same card have the same name for it."""
    local_rank: int | None
    has_backend: bool
    """Whether its torch was built with the cards' own backend."""


def take_card(job: Job, store: dist.Store) -> tuple[str, str | None]:
    """Make a card the current device. Returns the backend, and a warning if gloo must stand in."""
    kind = (torch.accelerator.current_accelerator() or torch.device("cuda")).type
    backend = dist.Backend.default_device_backend_map.get(kind, "gloo")
    cards = [] if backend == "gloo" else _identities(kind, job)
    mine = Seen(cards, job.local_rank, dist.is_backend_available(backend))
    store.set(f"cards/{job.rank}", json.dumps(mine))
    if job.rank == 0:
        posts = store.multi_get([f"cards/{rank}" for rank in range(job.size)])
        store.set("cards/dealt", json.dumps(deal([Seen(*json.loads(post)) for post in posts])))
    indices, obstacle = json.loads(store.get("cards/dealt"))
    if not cards:
        return "gloo", None
    # On gloo the job may never use its cards, and choosing the default one would take memory on it.
    if job.launcher and (indices[job.rank] or not obstacle):
        torch.get_device_module(kind).set_device(indices[job.rank])
    if not obstacle:
        return f"cpu:gloo,{kind}:{backend}", None
    return "gloo", (
        f"{kind} tensors will travel through the host on gloo, which is much slower than "
        f"{backend}, because {obstacle}. For a job on the CPU, hide the cards with "
        f"{_visibility(kind)}="
    )


def deal(ranks: Sequence[Seen]) -> tuple[list[int | None], str | None]:
    """Each rank's index of its card, and the reason if the cards' own backend cannot serve."""
    indices: list[int | None] = [None] * len(ranks)
    users, first_user, obstacles = Counter[str](), dict[str, int](), []
    # Ranks with little choice go first. Each takes a least used card, by choice its local rank's.
    for rank in sorted(range(len(ranks)), key=lambda rank: len(ranks[rank].cards)):
        cards, local_rank, has_backend = ranks[rank]
        if not cards:
            obstacles.append(f"rank {rank} sees no card. Give each rank one")
            continue
        if not has_backend:
            obstacles.append(f"the torch of rank {rank} was built without it")
        order = [((local_rank or 0) + step) % len(cards) for step in range(len(cards))]
        index = indices[rank] = min(order, key=lambda index: users[cards[index]])
        users[cards[index]] += 1
        if (other := first_user.setdefault(cards[index], rank)) != rank:
            obstacles.append(f"ranks {other} and {rank} share a card. Start one rank for each card")
    return indices, next(iter(obstacles), None)


def _identities(kind: str, job: Job) -> list[str]:
    """A name for each visible card. Indices do not serve, as each rank's may start from 0."""
    module, host = torch.get_device_module(kind), socket.gethostname()
    indices = range(module.device_count())
    try:
        return [f"{host} {module.get_device_properties(index).uuid}" for index in indices]
    except (AttributeError, AssertionError, RuntimeError):  # not every device has a UUID
        # Then the launcher's word must do. SLURM renumbers the cards that it gives to one task.
        if job.launcher == "srun" and "SLURM_GPUS_PER_TASK" in os.environ:
            return [f"task {job.rank} {index}" for index in indices]
        node = os.environ.get("SLURM_NODEID") or os.environ.get("GROUP_RANK")
        names = os.environ.get(_visibility(kind), "").split(",")
        return [f"{host} {node} {names[i] if names[i:] and names[i] else i}" for i in indices]


def _visibility(kind: str) -> str:
    """The variable that says which cards a process sees."""
    return "ZE_AFFINITY_MASK" if kind == "xpu" else f"{kind.upper()}_VISIBLE_DEVICES"
