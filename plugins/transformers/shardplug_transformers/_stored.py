"""Tensors in files of weights, of which any box can be read without the rest."""

import itertools
import json
import math
import os
import pickle
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

import shardplug

_BUFFER_BYTES = 2**21
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


@dataclass(frozen=True)
class Stored:
    """A tensor that has not been read. Joining, cutting or transposing it reads nothing either."""

    shape: torch.Size
    dtype: torch.dtype
    where: str
    fill: Callable[[Tensor, Sequence[int]], None]
    """Fills a tensor with the box of its shape that starts at the given offsets."""

    def read(self) -> Tensor:
        """The whole tensor, on the CPU."""
        out = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.read_into(out)
        return out

    def read_into(self, local: Tensor, layout: shardplug.Layout | None = None) -> None:
        """Fill a local tensor with this rank's part under a layout, or else with the whole."""
        if layout is None:
            return self.fill(local, [0] * local.ndim)
        for box, piece in layout.pieces(local).items():
            self.fill(piece, box.offsets)

    def equals(self, other: "Stored") -> bool:
        """Whether another of this shape has the same values. A few rows are read at a time."""
        if not self.shape:
            return torch.equal(self.read(), other.read())
        row_bytes = self.shape[1:].numel() * self.dtype.itemsize
        count = max(1, -(-self.shape[0] * row_bytes // _BUFFER_BYTES))
        pairs = zip(_chunk(self, count), _chunk(other, count), strict=True)
        return all(torch.equal(ours.read(), theirs.read()) for ours, theirs in pairs)

    def contiguous(self) -> "Stored":
        """transformers' conversions call this on their results."""
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _LAZY[func](*args, **(kwargs or {})) if func in _LAZY else NotImplemented


def read_header(path: Path) -> dict[str, Stored]:
    """The tensors in a safetensors file, by name."""
    try:
        # The library checks the whole layout, but it does not give out the offsets.
        with safetensors.safe_open(path, "pt"), path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except (safetensors.SafetensorError, OSError) as error:
        raise OSError(f"cannot read {path}, which may be cut short or damaged: {error}") from error
    tensors = {}
    for key, entry in header.items():
        if key == "__metadata__":
            continue
        shape, start = torch.Size(entry["shape"]), 8 + length + entry["data_offsets"][0]
        where = f"{key!r} in {path}"
        if dtype := _DTYPES.get(entry["dtype"]):
            tensors[key] = Stored(
                shape, dtype, where, partial(_read_box, path, start, shape, dtype)
            )
        else:  # an unknown type is an error only if the model reads this tensor
            tensors[key] = Stored(
                shape, torch.uint8, where, partial(_refuse, where, entry["dtype"])
            )
    return tensors


def _refuse(where: str, kind: str, out: Tensor, at: Sequence[int]) -> None:
    raise ValueError(
        f"cannot read {where}: its type is {kind}, whose values are smaller than a byte. Only "
        "unquantized weights can be split"
    )


def read_pickle(path: Path, weights_only: bool) -> dict[str, Stored]:
    """The tensors in a `.bin` file, by name. One from before torch 1.6 cannot be mapped."""
    try:
        state = torch.load(path, "cpu", weights_only=weights_only, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # a damaged pickle raises what it likes
        if isinstance(error, pickle.UnpicklingError) and "Unsupported global" in str(error):
            raise ValueError(
                f"{path} holds more than tensors, and reading it would run code. If you trust it, "
                "pass weights_only=False"
            ) from error
        raise OSError(f"cannot read {path}, which may be cut short or damaged: {error}") from error
    if not isinstance(state, dict):
        raise ValueError(f"{path} holds a {type(state).__name__}, and not a state dict")
    return {
        key: Stored(x.shape, x.dtype, f"{key!r} in {path}", partial(copy_box, x.detach()))
        for key, x in state.items()
        if isinstance(x, Tensor)
    }


def copy_box(whole: Tensor, out: Tensor, at: Sequence[int]) -> None:
    """Fill `out` with the box of `whole` that starts at these offsets."""
    out.copy_(shardplug.Box(tuple(at), tuple(out.shape)).of(whole))


def _read_box(
    path: Path, start: int, shape: torch.Size, dtype: torch.dtype, out: Tensor, at: Sequence[int]
) -> None:
    """Fill `out` through a small buffer. With mmap, every page touched would count as memory."""
    if not out.numel():
        return
    if not shape:
        shape, out, at = torch.Size([1]), out.view(1), [0]
    steps = [shape[dim + 1 :].numel() * dtype.itemsize for dim in range(len(shape))]
    # From this dim on, the box is one run of bytes.
    last = max((dim for dim, size in enumerate(shape) if out.shape[dim] != size), default=0)
    rows = max(1, _BUFFER_BYTES // (out[0].numel() * dtype.itemsize))
    start += sum(map(math.prod, zip(at, steps, strict=True)))
    with path.open("rb", buffering=0) as file:
        for index, part in enumerate(out.split(rows)):
            direct = part.is_cpu and part.dtype is dtype and part.is_contiguous()
            buffer = part if direct else torch.empty(part.shape, dtype=dtype, device="cpu")
            view = buffer.view(-1).view(torch.uint8).numpy().data
            run = part.shape[last] * steps[last]
            strides = (range(0, part.shape[d] * steps[d], steps[d]) for d in range(last))
            for number, offsets in enumerate(itertools.product(*strides)):
                position = start + index * rows * steps[0] + sum(offsets)
                if os.preadv(file.fileno(), [view[number * run :][:run]], position) != run:
                    raise OSError(f"cannot read {path}: it ends before byte {position + run}")
            if not direct:
                part.copy_(buffer)


def _replaced(values: Sequence[int], dim: int, value: int) -> list[int]:
    changed = list(values)
    changed[dim] = value
    return changed


def _cat(parts: Sequence[Stored], dim: int = 0) -> Stored:
    for part in parts:
        if _replaced(part.shape, dim, 0) != _replaced(parts[0].shape, dim, 0):
            raise ValueError(f"the shapes of {parts[0].where} and {part.where} do not fit together")
    starts = [0, *itertools.accumulate(part.shape[dim] for part in parts)]

    def fill(out: Tensor, at: Sequence[int]) -> None:
        for part, start, stop in zip(parts, starts, starts[1:], strict=False):
            low, high = max(start, at[dim]), min(stop, at[dim] + out.shape[dim])
            if low < high:
                part.fill(
                    out.narrow(dim, low - at[dim], high - low), _replaced(at, dim, low - start)
                )

    return replace(
        parts[0], shape=torch.Size(_replaced(parts[0].shape, dim, starts[-1])), fill=fill
    )


def _stack(parts: Sequence[Stored], dim: int = 0) -> Stored:
    dim %= len(parts[0].shape) + 1

    def lifted(x: Stored) -> Stored:
        def fill(out: Tensor, at: Sequence[int]) -> None:
            x.fill(out.squeeze(dim), [*at[:dim], *at[dim + 1 :]])

        return replace(x, shape=torch.Size([*x.shape[:dim], 1, *x.shape[dim:]]), fill=fill)

    return _cat([lifted(part) for part in parts], dim)


def _chunk(x: Stored, chunks: int, dim: int = 0) -> list[Stored]:
    length = x.shape[dim]
    step = max(1, -(-length // chunks))

    def piece(start: int) -> Stored:
        def fill(out: Tensor, at: Sequence[int]) -> None:
            x.fill(out, _replaced(at, dim, at[dim] + start))

        shape = _replaced(x.shape, dim, min(step, length - start))
        return replace(x, shape=torch.Size(shape), fill=fill)

    return [piece(start) for start in range(0, length, step)]


def _transpose(x: Stored, dim0: int, dim1: int) -> Stored:
    def swapped(values: Sequence[int]) -> list[int]:
        return _replaced(_replaced(values, dim0, values[dim1]), dim1, values[dim0])

    def fill(out: Tensor, at: Sequence[int]) -> None:
        x.fill(out.transpose(dim0, dim1), swapped(at))

    return replace(x, shape=torch.Size(swapped(x.shape)), fill=fill)


_LAZY: dict[Any, Callable[..., Any]] = {
    torch.cat: _cat,
    torch.stack: _stack,
    torch.chunk: _chunk,
    torch.transpose: _transpose,
}
