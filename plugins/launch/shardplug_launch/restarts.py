"""Lets a script's own `init_process_group` survive restarts, as `shardplug.init` does."""

import torch.distributed as dist

from shardplug_launch.rendezvous import rendezvous


def install() -> None:
    """`import shardplug` calls this in a job that may restart, before the rest is loaded."""
    dist.distributed_c10d.rendezvous = rendezvous  # type: ignore[assignment]
