"""Writes safetensors files as a stream.

The safetensors library needs every tensor whole, contiguous and on the host at once, which rules
out bounded memory. It reads what is written here.
"""

import json
import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch

CODES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e4m3fnuz: "F8_E4M3FNUZ",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e5m2fnuz: "F8_E5M2FNUZ",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.float4_e2m1fn_x2: "F4",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.complex64: "C64",
}
RESERVED = "__metadata__"


class FileLayout(NamedTuple):
    """A file's first bytes, where each entry starts in the order of writing, and its size."""

    header: bytes
    starts: dict[str, int]
    size: int


def described(dtype: torch.dtype, shape: Sequence[int]) -> tuple[str, list[int]] | None:
    """A tensor's type and shape in a header, or None if safetensors cannot describe it."""
    if dtype is torch.float4_e2m1fn_x2:  # torch counts pairs of values, and safetensors values
        return (CODES[dtype], [*shape[:-1], 2 * shape[-1]]) if shape else None
    return (CODES[dtype], [*shape]) if dtype in CODES else None


def lay_out(entries: Mapping[str, tuple[torch.dtype, Sequence[int]]]) -> FileLayout:
    """Lay out entries of these dtypes and shapes. The widest go first, so that all are aligned."""
    table: dict[str, object] = {RESERVED: {"format": "pt"}}
    starts, at = {}, 0
    for name, (dtype, shape) in sorted(entries.items(), key=lambda item: -item[1][0].itemsize):
        starts[name], at = at, at + torch.Size(shape).numel() * dtype.itemsize
        code, sizes = described(dtype, shape) or ("U8", [*shape, dtype.itemsize])
        table[name] = {"dtype": code, "shape": sizes, "data_offsets": [starts[name], at]}
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = struct.pack("<Q", len(text)) + text
    return FileLayout(
        header, {name: len(header) + at for name, at in starts.items()}, len(header) + at
    )


@contextmanager
def new_file(path: str) -> Iterator[int]:
    """The descriptor of a file that is on the disk after the block, or else is removed."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        try:
            yield descriptor
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except BaseException as error:
        with suppress(OSError):
            os.unlink(path)
        if isinstance(error, OSError) and error.errno and error.filename is None:
            error.filename = path
        raise


def write(descriptor: int, data: bytes | memoryview) -> None:
    """Write all of `data`, of which the system may take only a part at a time."""
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]
