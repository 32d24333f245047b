"""Reads any box of a stored tensor, a few checked blocks at a time."""

import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from io import FileIO

import torch
from torch import Tensor

from shardplug import Box
from shardplug.errors import CheckpointError
from shardplug_checkpoint import _boxes, _manifest, _tensors
from shardplug_checkpoint._manifest import Piece, Stored
from shardplug_checkpoint._windows import Window, windows

STEP = 2**22  # bytes read at a time
_MOST_OPEN = 128  # files; half of the lowest usual limit


class Reader:
    """The checkpoint in a folder. Every value that it gives out has passed its checksum."""

    def __init__(self, folder: str) -> None:
        _tensors.check_byte_order()
        self.folder = folder
        self.manifest = _manifest.read(folder)
        room = STEP + 2 * self.manifest.block_size
        self._buffer = torch.empty(room, dtype=torch.uint8, device="cpu")
        self._kept: dict[str, int] = {}

    def keep_open(self, stack: ExitStack) -> bool:
        """Hold every file open, so that a save may delete them, unless there are too many."""
        if len(self.manifest.files) > _MOST_OPEN:
            return False
        for name in self.manifest.files:
            with self._open(name) as file:
                self._kept[name] = os.dup(file.fileno())
            stack.callback(os.close, self._kept[name])
        return True

    def check_file(self, name: str) -> None:
        """Check all of a file but its tensors' data."""
        expected, crc = self.manifest.files[name], 0
        with self._open(name) as file:
            file.seek(0)
            for at in range(0, expected.header_size, STEP):
                crc = zlib.crc32(self._next(file, min(STEP, expected.header_size - at)), crc)
            if f"{crc:08x}" != expected.header_crc32:
                raise self._damaged(name, "its header does not match its checksum")

    def check(self, stored: Stored, wanted: Iterable[Box]) -> Iterator[int]:
        """Read all that `fill` will for these boxes, yielding the number of bytes at each step."""
        for window, _ in self._read_windows(stored, wanted):
            yield sum(part.numel() for part in window.wanted) * stored.dtype.itemsize

    def fill(self, stored: Stored, outs: Mapping[Box, Tensor]) -> Iterator[int]:
        """Copy each box into its tensor, yielding the number of bytes after each step."""
        for window, values in self._read_windows(stored, outs):
            for part, box in window.wanted.items():
                _copy(part, values, window.box, outs[box], box)
                yield part.numel() * stored.dtype.itemsize

    def read(self, stored: Stored, wanted: Box) -> Tensor:
        """A box as a new tensor on the host."""
        out = torch.empty(wanted.sizes, dtype=stored.dtype, device="cpu")
        for _ in self.fill(stored, {wanted: out}):
            pass
        return out

    def _read_windows(
        self, stored: Stored, wanted: Iterable[Box]
    ) -> Iterator[tuple[Window, Tensor]]:
        """Each window with its values, which are valid until this reader is next used."""
        width = stored.dtype.itemsize
        for window in windows(stored, wanted, STEP // width, self.manifest.block_size // width):
            if len(window.pieces) == 1:
                yield window, self._part(stored, window.pieces[0], window.box)
                continue
            values = torch.empty(window.box.sizes, dtype=stored.dtype, device="cpu")
            for piece in window.pieces:
                if shared := window.box.overlap(piece.box):
                    for part in _boxes.parts(shared, piece.box, STEP // width):
                        _copy(part, self._part(stored, piece, part), part, values, window.box)
            yield window, values

    def _part(self, stored: Stored, piece: Piece, box: Box) -> Tensor:
        """A box of a piece, as a view of the buffer, into which its whole blocks are read."""
        block, width = self.manifest.block_size, stored.dtype.itemsize
        span = _boxes.span(box, piece.box)
        start = span.start * width // block * block
        stop = min(-(-span.stop * width // block) * block, piece.box.numel() * width)
        with self._open(piece.file) as file:
            file.seek(piece.start + start)
            data = self._next(file, stop - start)
        for at in range(0, len(data), block):
            index = 8 * ((start + at) // block)
            if f"{zlib.crc32(data[at : at + block]):08x}" != piece.crc32[index : index + 8]:
                raise self._damaged(piece.file, f"{stored.name!r} does not match its checksum")
        values = self._buffer[: len(data)].view(stored.dtype)
        return values.as_strided(box.sizes, _boxes.strides(piece.box), span.start - start // width)

    def _next(self, file: FileIO, size: int) -> memoryview:
        """The file's next `size` bytes, in the buffer."""
        data = rest = self._buffer[:size].numpy().data
        while rest:
            if not (count := file.readinto(rest)):
                raise EOFError
            rest = rest[count:]
        return data

    @contextmanager
    def _open(self, name: str) -> Iterator[FileIO]:
        """A file whose size is right. Errors in the block are made to name it."""
        path, expected = os.path.join(self.folder, name), self.manifest.files[name].size
        kept = self._kept.get(name)
        try:
            with FileIO(_manifest.open_regular(path) if kept is None else os.dup(kept)) as file:
                if (size := os.fstat(file.fileno()).st_size) != expected:
                    raise self._damaged(name, f"it has {size} bytes instead of {expected}")
                yield file
        except FileNotFoundError:
            # Not a FileNotFoundError, which callers take to mean that they should start afresh.
            raise CheckpointError(f"{path} is missing") from None
        except EOFError:
            raise self._damaged(name, "it was cut short while it was being read") from None
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from None

    def _damaged(self, name: str, how: str) -> CheckpointError:
        return CheckpointError(f"{os.path.join(self.folder, name)} is damaged: {how}")


def _copy(part: Box, values: Tensor, values_box: Box, out: Tensor, out_box: Box) -> None:
    """Copy a part between two tensors, each of which holds a box around it."""
    with torch.inference_mode(out.is_inference()):
        source, view = part.of(values, values_box.offsets), part.of(out, out_box.offsets)
        if out.dtype == values.dtype and not (out.is_conj() or out.is_neg()):
            _tensors.bits(view).copy_(_tensors.bits(source))
        else:
            view.copy_(source)
