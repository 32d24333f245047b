"""Whatever stops a save, the folder holds one whole checkpoint, and others' files are kept."""

import errno
import fcntl
import itertools
import json
import os
import resource
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from tests.checkpoint.helpers import barrier, cut, flip, same, shard_files, strays

import shardplug
from shardplug.errors import CheckpointError
from shardplug_checkpoint import _folder, _team, _tensors


def test_a_kill_at_any_point_leaves_the_old_checkpoint_or_the_new(tmp_path):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    run = subprocess.run(
        [sys.executable, "-m", "tests.checkpoint.kills", tmp_path],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert run.returncode == 0, run.stderr
    by_victim = json.loads(run.stdout)
    assert sum(map(len, by_victim)) >= 50
    for steps in by_victim:
        assert steps == sorted(steps)
        assert set(steps) == {1, 2}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("victim", [0, 1])
def test_a_disk_that_fills_at_any_point(victim, tmp_path, monkeypatch):
    def save(step):
        shardplug.save({"step": step, "x": cut(torch.full((4,), step))}, tmp_path)

    def filling(call):
        def wrapper(*args):
            if dist.get_rank() == victim and next(calls) >= 0:
                raise OSError(errno.ENOSPC, "No space left on device")
            return call(*args)

        return wrapper

    for point in itertools.count():
        save(1)
        calls = itertools.count(-point)
        with monkeypatch.context() as patch:
            for name in ("write", "fsync", "replace"):
                patch.setattr(os, name, filling(getattr(os, name)))
            try:
                save(2)
            except OSError as error:
                assert error.errno == errno.ENOSPC
            else:
                break
        state = shardplug.load({}, tmp_path)
        assert same(state["x"], torch.full((4,), state["step"]))
    assert point >= (3 if victim else 9)
    assert shardplug.load({}, tmp_path)["step"] == 2
    save(3)
    assert strays(tmp_path) == []


@pytest.mark.ranks(2)
def test_a_write_that_the_system_cuts_short_names_the_file_and_frees_the_space(tmp_path):
    shardplug.save({"step": 1}, tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    x = cut(torch.ones(2**19))
    try:
        if dist.get_rank():
            resource.setrlimit(resource.RLIMIT_FSIZE, (2**19, limits[1]))
        with pytest.raises(OSError, match=r"too large.*-00001\.safetensors"):
            shardplug.save({"step": 2, "x": x}, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert shardplug.load({}, tmp_path) == {"step": 1}
    assert strays(tmp_path) == []


def test_each_step_is_on_the_disk_before_the_next_depends_on_it(tmp_path, monkeypatch):
    folder, events, paths = tmp_path / "a" / "b", [], {}

    def spy(name, note):
        call = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *args: note(call(*args), *args))

    def kind(path):
        return os.path.basename(path).rpartition(".")[2]

    spy("open", lambda fd, path, *_: paths.update({fd: kind(path)}) or fd)
    spy("fsync", lambda _, fd: events.append(paths[fd]))
    spy("replace", lambda *_: events.append("commit"))
    spy("unlink", lambda *_: events.append("delete"))
    shardplug.save({"x": torch.ones(1)}, folder)
    assert events[:2] == [tmp_path.name, "a"]
    events.clear()
    shardplug.save({"x": torch.ones(1)}, folder)
    assert " ".join(events) == "b shardplug-lock safetensors tmp b commit b b delete"


def test_files_of_others_are_never_deleted_or_replaced(tmp_path):
    folder, other = tmp_path / "folder", tmp_path / "other"
    for path in (folder, other):
        shardplug.save({"x": torch.ones(1)}, path)
    kept = ["config.json", "model.safetensors", f"{shard_files(folder)[0].name}.bak"]
    for name in kept:
        (folder / name).write_text("{}")
    (folder / "sub").mkdir()
    # Named just as its own are, but from another folder's save.
    kept += ["sub", Path(shutil.copy(shard_files(other)[0], folder)).name]
    shardplug.save({"x": torch.ones(1)}, folder)
    assert strays(folder) == sorted(kept)

    (folder / "sub" / "manifest.json").write_text('{"name": "a web app"}')
    with pytest.raises(FileExistsError, match=r"manifest\.json"):
        shardplug.save({}, folder / "sub")
    assert os.listdir(folder / "sub") == ["manifest.json"]
    with pytest.raises(NotADirectoryError, match=r"config\.json"):
        shardplug.save({}, folder / "config.json")


@pytest.mark.parametrize(
    "damage", [lambda path: flip(path, 200), lambda path: os.truncate(path, 0)]
)
def test_a_save_replaces_a_damaged_checkpoint(damage, tmp_path):
    shardplug.save({"x": torch.ones(1)}, tmp_path)
    damage(tmp_path / "manifest.json")
    shardplug.save({"x": torch.zeros(1)}, tmp_path)
    assert same(shardplug.load({}, tmp_path)["x"], torch.zeros(1))
    assert strays(tmp_path) == []


@pytest.mark.parametrize("locks", [True, False])
def test_saves_and_loads_at_once(locks, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "this file system has no locks")

    def load():
        state = shardplug.load({}, tmp_path)
        assert same(state["x"], torch.full((9,), state["step"]))

    def work(step):
        shardplug.save({"step": step, "x": torch.full((9,), step)}, tmp_path)
        if locks:
            load()

    if not locks:
        monkeypatch.setattr(fcntl, "flock", refuse)
    work(0)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(16)))
    load()
    assert not locks or strays(tmp_path) == []


def test_a_lock_is_not_waited_for_for_ever(tmp_path, monkeypatch):
    shardplug.save({"step": 1}, tmp_path)
    monkeypatch.setenv("SHARDPLUG_TIMEOUT", "0.05")
    with open(tmp_path / _folder.LOCK) as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        with pytest.raises(TimeoutError, match="another save or load"):
            shardplug.save({"step": 2}, tmp_path)
        assert shardplug.load({}, tmp_path) == {"step": 1}


@pytest.mark.ranks(2)
def test_a_folder_that_ranks_do_not_share(tmp_path, monkeypatch):
    folder, real = tmp_path / "folder", os.open
    if dist.get_rank():
        monkeypatch.setattr(os, "open", lambda path, *a: real(path.replace("folder/", ""), *a))
    with pytest.raises(CheckpointError, match="file system that all ranks share"):
        shardplug.save({"x": cut(torch.ones(2))}, folder)
    assert not (folder / "manifest.json").exists()


@pytest.mark.ranks(2)
def test_a_rank_that_has_finished_keeps_meeting_a_slow_one(tmp_path, monkeypatch):
    """So that SHARDPLUG_TIMEOUT limits one step, and not the whole save."""
    state = {index: cut(torch.ones(2)) for index in range(5)}
    memory, shown = _tensors.memory, []
    monkeypatch.setattr(_team, "_ROUND", 0.005)
    monkeypatch.setattr(_team._Progress, "show", lambda _, done, *rest: shown.append(done))
    if dist.get_rank():
        monkeypatch.setattr(_tensors, "memory", lambda x: time.sleep(0.01) or memory(x))
    barrier()
    shardplug.save(state, tmp_path)
    assert len(set(shown)) >= 6
    assert shown[-1] == 40
