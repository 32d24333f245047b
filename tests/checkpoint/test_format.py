"""The files: version 1 stays readable, as documented, and damage never loads."""

import json
import os
import re
import shutil
import zlib
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors import safe_open
from tests.checkpoint.helpers import cut, flip, forge, manifest_of, on_first_rank, same, shard_files
from tests.sharding.helpers import chunks

import shardplug
from shardplug.errors import CheckpointError

# Two ranks saved this. It is never to be made again: it stands for users' checkpoints.
VERSION_1 = Path(__file__).with_name("version_1")
WEIGHT = torch.arange(15.0).view(5, 3)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "checkpoint")


def test_version_1_loads():
    before = sorted(os.listdir(VERSION_1))
    state = shardplug.load({}, VERSION_1)
    tensors = {
        "rows": WEIGHT,
        "tied": WEIGHT,
        "columns": WEIGHT.bfloat16(),
        "plain": torch.tensor([True, False]),
        "scalar": torch.tensor(7),
        "empty": torch.zeros(0, 2),
    }
    torch.testing.assert_close(state.pop("model"), tensors, rtol=0, atol=0)
    assert same(state.pop("wide"), torch.tensor([1 + 2j], dtype=torch.complex128))
    assert repr(state) == (
        "{'step': 3, 'values': {0: (0.9, None), 'best': -inf, 'more': [b'\\xff', 1j, {2}, "
        "torch.int8, array([1, 2], dtype=uint32)]}}"
    )
    assert sorted(os.listdir(VERSION_1)) == before


@pytest.mark.ranks(2)
def test_the_docs_suffice_to_read_a_checkpoint(tmp_path):
    x = torch.randn(300, 500)
    shardplug.save({"x": cut(x, chunks(1))}, tmp_path)
    manifest, whole = manifest_of(tmp_path), torch.zeros(300, 500)
    for piece in manifest["tensors"]["x"]["pieces"]:
        with safe_open(tmp_path / piece["file"], "pt") as file:
            values = file.get_tensor(piece["entry"])
        box = zip(piece["offsets"], piece["sizes"], strict=True)
        whole[tuple(slice(at, at + size) for at, size in box)] = values
        data = (tmp_path / piece["file"]).read_bytes()[piece["start"] :][: values.nbytes]
        step = manifest["block_size"]
        sums = [f"{zlib.crc32(data[at : at + step]):08x}" for at in range(0, len(data), step)]
        assert (len(sums), "".join(sums)) == (2, piece["crc32"])
    assert torch.equal(whole, x)


def test_a_flipped_bit_anywhere_names_its_file(folder):
    for path in (folder / "manifest.json", *shard_files(folder)):
        size = path.stat().st_size
        for position in range(0, size, 11 if path.suffix == ".json" else 3):
            flip(path, position, position % 8)
            with pytest.raises(CheckpointError, match=re.escape(path.name)):
                shardplug.load({}, folder)
            flip(path, position, position % 8)


DAMAGE = {
    "flipped": lambda path: flip(path, -1),
    "header": lambda path: flip(path, 20),
    "cut": lambda path: os.truncate(path, path.stat().st_size - 1),
    "grown": lambda path: os.truncate(path, path.stat().st_size + 1),
    "missing": os.unlink,
    "swapped": lambda path: shutil.copy(shard_files(path.parent)[0], path),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_that_one_rank_meets_stops_all_before_anything_changes(kind, tmp_path):
    shardplug.save({"step": 1, "a": cut(torch.ones(4)), "b": cut(torch.full((4,), 2.0))}, tmp_path)
    path = shard_files(tmp_path)[1]
    on_first_rank(lambda: DAMAGE[kind](path))
    state = {"step": 0, "a": shardplug.zeros(chunks(), 4), "b": shardplug.zeros(chunks(), 4)}
    with pytest.raises(CheckpointError, match=re.escape(path.name)):
        shardplug.load(state, tmp_path)
    assert state["step"] == 0
    assert not state["a"].local_tensor().any()
    assert not state["b"].local_tensor().any()
    assert shardplug.group_of().exchange(dist.get_rank()) == [0, 1]


@pytest.mark.parametrize("form", ["../{name}", "{outside}", "sub/../../{name}"])
def test_a_manifest_cannot_point_outside_its_folder(form, folder):
    name = shard_files(folder)[0].name
    outside = shutil.move(folder / name, folder.parent)
    (folder / "sub").mkdir()
    forge(folder, lambda text: text.replace(name, form.format(name=name, outside=outside)))
    with pytest.raises(CheckpointError, match="inside its folder"):
        shardplug.load({}, folder)
    shardplug.save({}, folder)
    assert os.path.exists(outside)


def test_links_and_pipes_are_not_read(folder):
    path = shard_files(folder)[0]
    path.symlink_to(shutil.move(path, folder.parent))
    with pytest.raises(CheckpointError, match="symbolic link"):
        shardplug.load({}, folder)
    path.unlink()
    os.mkfifo(path)
    with pytest.raises(CheckpointError, match="not a regular file"):
        shardplug.load({}, folder)


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        (["version"], 2, "version 2.*Upgrade"),
        (["format"], "other", "not a shardplug"),
        (["block_size"], 0, "block size"),
        (["files"], [], "invalid"),
        (["state"], {"pickle": "x"}, "unknown kind"),
        (["state"], {"numpy": ["O", [1], "AAAAAAAAAAA="]}, "unknown kind"),
        (["state"], {"tensor": "absent"}, "lacks 'absent'"),
        (["tensors", "model.rows", "dtype"], "load", "no dtype 'load'"),
        (["tensors", "model.rows", "shape"], [6, 3], "do not cover"),
        (["tensors", "model.rows", "pieces"], [], "do not cover"),
        (["tensors", "model.rows", "pieces", 1, "offsets"], [2, 0], "overlap"),
        (["tensors", "model.rows", "pieces", 0, "start"], 10**6, "outside the data"),
        (["tensors", "model.rows", "pieces", 0, "crc32"], "", "lacks checksums"),
        (["tensors", "model.rows", "pieces", 0, "file"], "../x", "own files"),
    ],
)
def test_a_manifest_with_the_right_checksum_is_still_checked(keys, value, message, folder):
    fields = node = manifest_of(folder)
    for key in keys[:-1]:
        node = node[key]
    node[keys[-1]] = value
    forge(folder, lambda _: json.dumps(fields))
    with pytest.raises(CheckpointError, match=rf"manifest\.json.*{message}"):
        shardplug.load({}, folder)
