"""The ranks all get the transport, or all do without."""

import errno
import os
import resource
import socket
import stat
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import shardplug
import shardplug_shm
from shardplug.errors import TransportWarning
from shardplug_shm import _host, _native, _segment, _transport


def held():
    """This process's descriptors for segments, and how many of them it has mapped."""
    links = [path for path in Path("/proc/self/fd").iterdir() if path.exists()]
    segments = {path for path in links if os.readlink(path).startswith(_segment.DIRECTORY)}
    return segments, Path("/proc/self/maps").read_text().count(_segment.DIRECTORY)


def assert_falls_back(reason):
    process_group, before = dist.new_group(), held()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        group = shardplug.group_of(process_group)
    assert [warning.category for warning in caught] == [TransportWarning] * bool(reason)
    assert all(reason in str(warning.message) for warning in caught), caught[0].message
    assert group.transport.name == "gloo"
    assert group.all_reduce(torch.tensor(group.rank + 1)).item() == 6
    assert held() == before


@pytest.mark.ranks(2)
def test_the_segment_is_private_nameless_reserved_and_released():
    process_group, before = dist.new_group(), held()
    group = shardplug.group_of(process_group)
    (link,) = held()[0] - before[0]
    status = link.stat()
    assert (stat.S_IMODE(status.st_mode), status.st_nlink) == (0o600, 0)
    assert status.st_size <= min(status.st_blocks * 512, 3 << 20)
    assert not os.get_inheritable(int(link.name))
    group.transport.close()
    assert held() == before


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"host": "another"}, None),
        ({"host": "another", "problem": "no compiler"}, None),
        ({"memory": "another"}, "rank 0 and rank 2 do not share /dev/shm"),
        ({"network": "another"}, "different network namespaces"),
    ],
)
def test_ranks_in_different_places(change, reason, monkeypatch):
    if dist.get_rank() == 2:
        here = _host.describe()
        monkeypatch.setattr(_host, "describe", lambda: here | change)
    assert_falls_back(reason)


@pytest.mark.ranks(3)
def test_another_system(monkeypatch):
    if dist.get_rank() == 0:
        monkeypatch.setattr(_host, "sys", type("sys", (), {"platform": "darwin"}))
        assert shardplug_shm.shardplug_status() == "off: it needs Linux"
    assert_falls_back(None)


@pytest.mark.ranks(3)
def test_one_rank_lacks_the_extension(monkeypatch):
    if dist.get_rank() == 1:
        monkeypatch.setitem(sys.modules, "shardplug_shm._native", None)
    assert_falls_back("on rank 1, its C extension was not built")


@pytest.mark.ranks(3)
def test_different_builds(monkeypatch):
    monkeypatch.setattr(_native, "PROTOCOL", dist.get_rank() // 2)
    assert_falls_back("rank 0 and rank 2 have different builds")


@pytest.mark.ranks(3)
def test_groups_that_it_cannot_serve(monkeypatch):
    monkeypatch.setattr(_native, "MAX_RANKS", 2)
    assert_falls_back("at most 2 ranks, not 3")
    here = _host.describe()
    monkeypatch.setattr(_host, "describe", lambda: here | {"process": "the same"})
    assert_falls_back("threads of one process")


@pytest.mark.ranks(3)
def test_no_room():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2 << 20, limits[1]))
    try:
        assert_falls_back("cannot reserve")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("rank", "stage"),
    [(0, "listen"), (1, "connect"), (0, "send"), (2, "receive"), (0, "map"), (1, "map")],
)
def test_a_stage_fails_on_one_rank(rank, stage, monkeypatch):
    def fail(*args):
        raise OSError(errno.EMFILE, "the stage failed")

    if dist.get_rank() == rank:
        target = (_transport, "ShmTransport") if stage == "map" else (_segment, stage)
        monkeypatch.setattr(*target, fail)
    assert_falls_back(f"on rank {rank}, [Errno {errno.EMFILE}] the stage failed")


def test_another_user_neither_gets_nor_gives_a_segment(monkeypatch, tmp_path):
    me, address = os.geteuid(), _segment.new_address()
    monkeypatch.setattr(os, "geteuid", lambda: me + 1)
    with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
        _segment.listen(server, address)
        with pytest.raises(PermissionError, match="another user"):
            _segment.connect(client, address)
        with open(tmp_path / "segment", "w") as file:
            _segment.send(server, file.fileno())
        with pytest.raises(OSError, match="did not arrive"):
            _segment.receive(client)


@pytest.mark.parametrize(
    ("cores", "quota", "crowded"),
    [
        ([[0, 1], [0, 1]], None, False),
        ([[0], [1]], None, False),
        ([[0], [0]], None, True),
        ([[0, 1]] * 3, None, True),
        ([range(64)] * 2, 1.5, True),
    ],
)
def test_crowding(cores, quota, crowded):
    assert _host.is_crowded([{"cores": own, "quota": quota} for own in cores]) == crowded
