"""Collectives through shared memory, for CPU ranks on one host."""

import warnings

import torch.distributed as dist

import shardplug
from shardplug.errors import TransportWarning
from shardplug_shm import _host, _setup


@shardplug.hookimpl
def shardplug_transport(group: shardplug.Group) -> shardplug.Transport | None:
    backends = dist.get_backend_config(group.process_group)
    if "cpu:" not in backends or "cpu:fake" in backends:
        return None
    try:
        return _setup.connect(group)
    except _setup.UnavailableError as reason:
        message = (
            f"the shared-memory transport is off, so the slower process group is used: {reason}. "
            "SHARDPLUG_DISABLE=shm silences this"
        )
    warnings.warn(message, TransportWarning, stacklevel=1)
    return None


@shardplug.hookimpl
def shardplug_status() -> str | None:
    problem = _host.extension_problem()
    return f"off: {problem}" if problem else "serves groups of CPU ranks that are all on one host"
