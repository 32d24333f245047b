"""Joins the job that torchrun, srun or mpirun started, unless the script makes its own group.

`import shardplug` loads this in a job that may restart, so it must not load the rest of the core.
"""

import warnings
from datetime import timedelta

import torch.distributed as dist

from shardplug.errors import LaunchWarning, TransportWarning
from shardplug_launch.cards import take_card
from shardplug_launch.launchers import Job, find_job
from shardplug_launch.rendezvous import confirm_joined, meet

__all__ = ["Job", "find_job"]


def join(timeout: timedelta) -> None:
    """Pick this rank's card, and make torch's default process group. `shardplug.init` calls it."""
    job = find_job()
    if job.doubt:
        warnings.warn(
            f"this process runs alone, as a job of one rank: {job.doubt}. For one job of several "
            "ranks, start them all with torchrun, srun or mpirun, and leave RANK and WORLD_SIZE to "
            "the launcher",
            LaunchWarning,
            stacklevel=3,
        )
    store = meet(job, timeout)
    backend, slow_because = take_card(job, store)
    dist.init_process_group(
        backend, timeout=timeout, store=store, rank=job.rank, world_size=job.size
    )
    confirm_joined(job, store)
    if slow_because:
        warnings.warn(slow_because, TransportWarning, stacklevel=3)
