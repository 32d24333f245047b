"""The manifest: what a checkpoint holds, where each piece lies, and the checksums."""

import errno
import hashlib
import json
import os
import re
import stat
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from shardplug import Box
from shardplug.errors import CheckpointError
from shardplug_checkpoint import _values
from shardplug_checkpoint._boxes import check_tiling

NAME = "manifest.json"
FORMAT = "shardplug checkpoint"
VERSION = 1
BLOCK_SIZE = 2**18
SAVE_ID = "[0-9a-f]{16}"

_DIGEST = re.compile(rb'"sha256": "([0-9a-f]{64})"')
_BLANK = "0" * 64


def file_name(save_id: str, rank: int) -> str:
    return f"shards-{save_id}-{rank:05}.safetensors"


class File(NamedTuple):
    """What one rank wrote. The header is all that precedes the data."""

    size: int
    header_size: int
    header_crc32: str


class Piece(NamedTuple):
    """A box of a tensor, in row-major order from the byte `start` of a file."""

    box: Box
    file: str
    entry: str
    start: int
    crc32: str
    """Eight hex digits for each block."""


@dataclass(frozen=True, eq=False)
class Stored:
    """A tensor in a checkpoint."""

    name: str
    dtype: torch.dtype
    shape: torch.Size
    sharded: bool
    pieces: list[Piece]


@dataclass(frozen=True)
class Manifest:
    save_id: str
    digest: str
    block_size: int
    files: dict[str, File]
    state: Any
    """As it was saved, with a `Stored` for each tensor."""


def dumps(save_id: str, files: dict[str, File], tensors: list[Stored], state: Any) -> bytes:
    """The manifest's bytes, with a line for each file and tensor. `state` is already encoded."""

    def table(rows: dict[str, Any]) -> str:
        lines = (f"\n  {json.dumps(name)}: {json.dumps(row)}" for name, row in rows.items())
        return "{" + ",".join(lines) + "\n }"

    def describe(piece: Piece) -> dict[str, Any]:
        fields = piece._asdict()
        box = fields.pop("box")
        return {"offsets": box.offsets, "sizes": box.sizes, **fields}

    head = {"format": FORMAT, "version": VERSION, "sha256": _BLANK, "id": save_id}
    fields = {key: json.dumps(value) for key, value in head.items()}
    fields["block_size"] = str(BLOCK_SIZE)
    fields["files"] = table({name: file._asdict() for name, file in files.items()})
    fields["tensors"] = table(
        {
            x.name: {
                "dtype": _values.dtype_name(x.dtype),
                "shape": x.shape,
                "sharded": x.sharded,
                "pieces": list(map(describe, x.pieces)),
            }
            for x in tensors
        }
    )
    fields["state"] = json.dumps(state, allow_nan=False)
    text = "{" + ",".join(f'\n "{key}": {value}' for key, value in fields.items()) + "\n}\n"
    return text.replace(_BLANK, hashlib.sha256(text.encode()).hexdigest(), 1).encode()


def open_regular(path: str) -> int:
    """A descriptor for reading. A link, which may lead out of the folder, is refused."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        if error.errno != errno.ELOOP:
            raise
        raise CheckpointError(
            f"{path} is a symbolic link, and a checkpoint is read only from its own folder. "
            "If you trust it, make a copy with `cp -rL`"
        ) from None
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise CheckpointError(f"{path} is not a regular file")
    return descriptor


def read_bytes(folder: str) -> bytes:
    """The folder's manifest, unchecked."""
    path = os.path.join(folder, NAME)
    try:
        with open(open_regular(path), "rb") as file:
            return file.read()
    except FileNotFoundError:
        foreign = os.path.exists(os.path.join(folder, ".metadata"))
        hint = ". This folder is for torch.distributed.checkpoint.load" * foreign
        raise FileNotFoundError(errno.ENOENT, f"there is no checkpoint{hint}", path) from None


def is_intact(data: bytes) -> bool:
    """Whether the digest in a manifest is that of its bytes, with zeros in the digest's place."""
    if not (match := _DIGEST.search(data)):
        return False
    blanked = data.replace(match[1], _BLANK.encode(), 1)
    return hashlib.sha256(blanked).hexdigest().encode() == match[1]


def read(folder: str) -> Manifest:
    """The folder's manifest, of which nothing is trusted before it is checked."""
    data, path = read_bytes(folder), os.path.join(folder, NAME)
    try:
        fields = json.loads(data)
        _require(fields["format"] == FORMAT, "it is not a shardplug checkpoint's")
        _require(is_intact(data), "it does not match its checksum")
        if fields["version"] != VERSION:
            raise CheckpointError(
                f"{path} is of version {fields['version']!r}, and this shardplug reads version "
                f"{VERSION}. Upgrade shardplug"
            )
        return _parse(fields)
    except RecursionError:
        raise CheckpointError(f"{path} is invalid: its state is nested too deeply") from None
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        if isinstance(error, CheckpointError):
            raise
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise CheckpointError(f"{path} is damaged or invalid: {reason}") from None


def _parse(fields: dict[str, Any]) -> Manifest:
    save_id, block_size = fields["id"], fields["block_size"]
    _require(re.fullmatch(SAVE_ID, save_id), f"{save_id!r} is not the id of a save")
    _require(_are_sizes(block_size) and 0 < block_size <= 2**26, "its block size is out of range")
    _require(block_size % 16 == 0, "its block size is not a multiple of 16")
    files = {}
    for name, row in fields["files"].items():
        own = re.fullmatch(rf"shards-{save_id}-[0-9]{{5,}}\.safetensors", name)
        _require(own, f"{name!r} is not the name of one of its own files, inside its folder")
        file = files[name] = File(*(row[field] for field in File._fields))
        _require(_are_sizes(*file[:2]) and file.header_size <= file.size, f"{name} has bad sizes")
    rows = fields["tensors"].items()
    tensors = {name: _stored(name, row, files, block_size) for name, row in rows}
    state = _values.decode(fields["state"], tensors.__getitem__)
    return Manifest(save_id, fields["sha256"], block_size, files, state)


def _stored(name: str, row: dict[str, Any], files: dict[str, File], block_size: int) -> Stored:
    dtype, shape, pieces = _values.dtype_named(row["dtype"]), row["shape"], []
    _require(_are_sizes(*shape), f"{name!r} has a bad shape")
    for fields in row["pieces"]:
        box = Box(tuple(fields["offsets"]), tuple(fields["sizes"]))
        piece = Piece(box, *(fields[field] for field in Piece._fields[1:]))
        _require(piece.file in files, f"{name!r} is in {piece.file!r}, not in one of its own files")
        _require(_are_sizes(*box.offsets, *box.sizes, piece.start), f"{name!r} has a bad piece")
        size, file = box.numel() * dtype.itemsize, files[piece.file]
        inside = file.header_size <= piece.start < piece.start + size <= file.size
        _require(inside, f"{name!r} lies outside the data of {piece.file}")
        blocks = len(bytes.fromhex(piece.crc32)) / 4
        _require(blocks == -(-size // block_size), f"{name!r} lacks checksums")
        pieces.append(piece)
    try:
        check_tiling((piece.box for piece in pieces), shape)
    except ValueError as error:
        raise ValueError(f"the pieces of {name!r} do not cover it once: {error}") from None
    return Stored(name, dtype, torch.Size(shape), bool(row["sharded"]), pieces)


def _are_sizes(*values: object) -> bool:
    """Whether all are whole numbers that torch can take as sizes."""
    return all(type(value) is int and 0 <= value < 2**63 for value in values)


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)
