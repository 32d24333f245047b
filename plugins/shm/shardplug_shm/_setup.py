"""Sets the transport up on all ranks of a group, or on none."""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from shardplug import Group, Transport
from shardplug_shm import _host, _segment

SLOT_BYTES = 512 * 1024
SEGMENT_BYTES = 8 * 1024 * 1024
"""Slots shrink so that a large group's add up to no more than this."""
SPIN_SECONDS = 0.001


class UnavailableError(Exception):
    """Raised on every rank, with the same reason, for ranks that could have shared memory."""


def connect(group: Group) -> Transport | None:
    """None if the ranks are not on one Linux host."""
    ranks = group.exchange({**_host.describe(), "address": _segment.new_address()})
    if any("host" not in rank or rank["host"] != ranks[0]["host"] for rank in ranks):
        return None
    for index, rank in enumerate(ranks):
        if rank["problem"]:
            raise UnavailableError(f"on rank {index}, {rank['problem']}")
        if rank["memory"] != ranks[0]["memory"]:
            raise UnavailableError(f"rank 0 and rank {index} do not share {_segment.DIRECTORY}")
        if rank["network"] != ranks[0]["network"]:
            raise UnavailableError(f"rank 0 and rank {index} are in different network namespaces")
    if len({rank["process"] for rank in ranks}) < group.size:
        raise UnavailableError("some ranks are threads of one process")
    return _share_segment(group, ranks)


def _share_segment(group: Group, ranks: list[dict[str, Any]]) -> Transport:
    from shardplug_shm import _native  # known by now to load
    from shardplug_shm._transport import ShmTransport

    if group.size > _native.MAX_RANKS:
        raise UnavailableError(f"it serves at most {_native.MAX_RANKS} ranks, not {group.size}")
    capacity = min(SLOT_BYTES, SEGMENT_BYTES // (2 * group.size) // 4096 * 4096)
    spin = 0 if _host.is_crowded(ranks) else SPIN_SECONDS
    address, first = ranks[0]["address"], group.rank == 0

    with ExitStack() as always, ExitStack() as undo:
        with _together(group, _native.PROTOCOL):
            link = always.enter_context(socket.socket(socket.AF_UNIX))
            if first:
                fd = _segment.create(_native.mapping_size(group.size, capacity))
                undo.callback(os.close, fd)
                _segment.listen(link, address)
        with _together(group, _native.PROTOCOL):
            if not first:
                _segment.connect(link, address)
        with _together(group, _native.PROTOCOL):
            if first:
                with link:  # closed at once, or after a failure the peers would wait on it
                    _segment.send(link, fd)
            else:
                fd = _segment.receive(link)
                undo.callback(os.close, fd)
            transport = ShmTransport(group, fd, capacity, spin)
            undo.pop_all()
            undo.callback(transport.close)
            transport.overlaps = not _host.is_crowded(ranks, torch.get_num_threads() + 1)
        undo.pop_all()
    return transport


@contextmanager
def _together(group: Group, protocol: int) -> Iterator[None]:
    """Finish a stage on every rank, or fail on all with the first rank's reason."""
    problem = None
    try:
        yield
    except OSError as error:
        problem = str(error)
    for rank, (theirs, version) in enumerate(reports := group.exchange([problem, protocol])):
        if theirs:
            raise UnavailableError(f"on rank {rank}, {theirs}")
        if version != reports[0][1]:
            raise UnavailableError(f"rank 0 and rank {rank} have different builds of shardplug")
