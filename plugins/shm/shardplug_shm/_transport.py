"""Hands tensors to the C extension, and puts its failures into words."""

import fcntl
import os
import threading
import weakref
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from shardplug import Group, Transport
from shardplug.errors import CollectiveError
from shardplug_shm import _native
from shardplug_shm._background import Background

_KINDS = ("all_reduce", "reduce_scatter", "all_gather", "all_to_all")
_DTYPES = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}


def _sum_for(dtype: torch.dtype) -> str:
    """The name that the C sum for `dtype` would have."""
    real = dtype.to_real() if dtype.is_complex else dtype
    return str(real).removeprefix("torch.").replace("uint", "int")


def _code(dtype: torch.dtype) -> int:
    which = _native.SUMS.index(_sum_for(dtype)) if dtype in _SUMMABLE else 0
    return dtype.itemsize | which << 8 | zlib.crc32(str(dtype).encode()) & 0xFFFF0000


_SUMMABLE = {dtype for dtype in _DTYPES if _sum_for(dtype) in _native.SUMS}
_CODES = {dtype: _code(dtype) for dtype in _DTYPES}


class ShmTransport(Transport):
    """Collectives over the segment that `fd` refers to. It takes over `fd` if it can be built."""

    name = "shm"

    def __init__(self, group: Group, fd: int, capacity: int, spin: float) -> None:
        self._group = group
        self._endpoint = _native.Endpoint(fd, group.rank, group.size, capacity, spin)
        # The sign of life. The kernel drops a record lock when its process ends, even as a zombie.
        # A forked child does not inherit it, and it needs no process id.
        fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, group.rank)
        self._watch = partial(_watch, group, self._endpoint, fd)
        self._latest: Background | None = None  # of the started collectives
        self._close_fd = weakref.finalize(self, os.close, fd)
        self._close_fd.atexit = False  # exit handlers may still communicate
        _open.add(self)

    def accepts(self, tensor: Tensor) -> bool:
        return tensor.is_cpu

    def all_reduce(self, tensor: Tensor) -> None:
        dtype = tensor.dtype
        if dtype not in _SUMMABLE:  # the 8-bit floats
            self.all_reduce(wide := tensor.float())
            tensor.copy_(wide)
        elif not self._endpoint.all_reduce(
            self._watch, _CODES[dtype], tensor.data_ptr(), tensor.nbytes
        ):
            self._mismatch()

    def native_all_reduce(self, dtype: torch.dtype) -> tuple[int, int, int] | None:
        if dtype not in _SUMMABLE:
            return None
        return *self._endpoint.native_all_reduce(self._watch), _CODES[dtype]

    def raise_native_error(self) -> NoReturn:
        self._endpoint.failure()
        self._mismatch()

    def reduce_scatter(self, out: Tensor, tensor: Tensor, sizes: Sequence[int]) -> None:
        if out.dtype not in _SUMMABLE:
            self.reduce_scatter(wide := out.float(), tensor.float(), sizes)
            out.copy_(wide)
        elif not self._endpoint.reduce_scatter(self._watch, *_buffers(out, tensor), sizes):
            self._mismatch()

    def all_gather(self, out: Tensor, tensor: Tensor, sizes: Sequence[int]) -> None:
        if not self._endpoint.all_gather(self._watch, *_buffers(out, tensor), sizes):
            self._mismatch()

    def all_to_all(
        self, out: Tensor, tensor: Tensor, out_sizes: Sequence[int], sizes: Sequence[int]
    ) -> None:
        if not self._endpoint.all_to_all(self._watch, *_buffers(out, tensor), sizes, out_sizes):
            self._mismatch()

    def start_collective(self, kind: str, *args: Any) -> Callable[[], None]:
        thread = Background(partial(getattr(self, kind), *args), self._latest)
        try:
            thread.start()
        except RuntimeError:  # no thread starts while Python shuts down
            if self._latest:
                self._wait(self._latest)
            return super().start_collective(kind, *args)
        self._latest = thread
        return partial(self._wait, thread)

    def _wait(self, thread: Background) -> None:
        try:
            thread.wait(self._group.poll)
        except BaseException as error:  # this stops the thread too
            self._endpoint.abandon(str(error) if isinstance(error, CollectiveError) else "")
            raise

    def close(self) -> None:
        if self._latest and self._latest.is_alive():  # it must let go of the segment first
            self._endpoint.abandon(f"rank {self._group.rank} left in the middle of a collective")
            self._latest.join()
        self._endpoint.close()
        self._close_fd()

    def _mismatch(self) -> NoReturn:
        calls = ((rank, self._endpoint.entered(rank)) for rank in range(self._group.size))
        found = "; ".join(f"rank {rank} is in {_describe(*call)}" for rank, call in calls if call)
        self._group.give_up(
            f"the ranks entered different collectives: {found}. "
            "Every rank must make the same calls on sharded tensors, in the same order"
        )


def _buffers(out: Tensor, tensor: Tensor) -> tuple[int, int, int, int, int]:
    return _CODES[out.dtype], out.data_ptr(), out.nbytes, tensor.data_ptr(), tensor.nbytes


def _describe(kind: int, code: int, nbytes: list[int]) -> str:
    dtype = next((dtype for dtype in _DTYPES if _CODES[dtype] == code), "an unknown dtype")
    call, sizes = f"{_KINDS[kind]} of {dtype}", [n // (code & 0xFF) for n in nbytes]
    if _KINDS[kind] == "all_to_all":
        half = len(sizes) // 2
        return f"{call} that sends {sizes[:half]} and expects {sizes[half:]}"
    return f"{call} with sizes {sizes}" if sizes[1:] else f"{call} with size {sizes[0]}"


def _watch(group: Group, endpoint: _native.Endpoint, fd: int, waited: float) -> None:
    """Raise if the ranks that a collective waits for will never come."""
    absent = [rank for rank in range(group.size) if not endpoint.entered(rank)]
    # Look again afterwards: a rank may have arrived, finished and exited in the meantime.
    dead = [rank for rank in absent if not _is_alive(fd, rank) and not endpoint.entered(rank)]
    try:
        if quitter := endpoint.quitter():
            group.give_up(quitter[1] or f"rank {quitter[0]} was interrupted in a collective")
        if dead:
            group.poll(0)  # it may have posted an error before it went
            who = " and ".join(f"rank {rank}" for rank in dead)
            group.give_up(f"{who} died, or exited without joining a collective")
        if absent and isinstance(thread := threading.current_thread(), Background):
            thread.stalled = waited, absent
        elif absent:
            group.poll(waited, absent)
    except CollectiveError as error:
        # The store may have died with a rank, so the peers get the reason this way too.
        endpoint.abandon(str(error))
        raise


def _is_alive(fd: int, rank: int) -> bool:
    try:
        fcntl.lockf(fd, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, rank)
    except (BlockingIOError, PermissionError):
        return True
    return False


def _close_all() -> None:
    for transport in list(_open):
        transport.close()


# A forked child must neither act as its parent's rank nor keep the segment alive.
_open: weakref.WeakSet[ShmTransport] = weakref.WeakSet()
os.register_at_fork(after_in_child=_close_all)
