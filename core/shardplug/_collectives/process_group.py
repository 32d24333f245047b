"""The transport that any process group provides, through gloo, NCCL or another backend.

On an accelerator each collective is one call of the backend, in the tensor's own dtype. NCCL
gathers and scatters only equal runs, so unequal ones are padded. On the host, where the backend is
most often gloo, only calls that every backend has are used, and narrow floats sum in float32.
"""

import itertools
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardplug import settings
from shardplug._collectives.transport import Transport, Wait

_POLL_INTERVAL = timedelta(milliseconds=100)
# What each dtype is summed as, if the backends cannot sum it.
_WIDER = {
    torch.float8_e4m3fn: torch.float32,
    torch.float8_e5m2: torch.float32,
    torch.int16: torch.int32,
    torch.uint16: torch.int32,
    torch.uint32: torch.int64,
    torch.uint64: torch.int64,
    torch.bool: torch.int32,
}
_HALVES = (torch.float16, torch.bfloat16)
# The dtypes that NCCL has on every card. Others are moved as bytes.
_NCCL_DTYPES = {*_HALVES, torch.float32, torch.float64, torch.int8, torch.int32, torch.int64}
_SMALL_BYTES = 2**20  # a collective of less takes about as long with padding as without

# Torch 2.13 renamed these two, and warns of the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

# Freeing a process group waits for its collectives. So an abandoned collective keeps it alive.
_waiting: dict[dist.Work, dist.ProcessGroup] = {}

_Send = Callable[..., None]
"""Calls a collective of `torch.distributed` on this group."""
_Steps = Iterator[None]
"""A collective. It sends, yields until the data has arrived, and then puts that in its place."""


class ProcessGroupTransport(Transport):
    """Collectives by gloo, NCCL or whatever else backs the process group."""

    def __init__(self, group: dist.ProcessGroup, poll: Callable[[float], None]) -> None:
        self._weak_group = weakref.ref(group)
        self._rank, self._poll = group.rank(), poll
        pairs = (item.split(":") for item in dist.get_backend_config(group).split(","))
        self._backends = {device: backend for device, backend in pairs}  # noqa: C416
        self.name = "+".join(sorted(set(self._backends.values())))
        self.float32_sums = settings.float32_sums()
        self._card: torch.device | None = group.bound_device_id

    def accepts(self, tensor: Tensor) -> bool:
        return True

    def all_reduce(self, tensor: Tensor) -> None:
        self._start(self._all_reduce, True, tensor)()

    def reduce_scatter(self, out: Tensor, tensor: Tensor, sizes: Sequence[int]) -> None:
        self._start(self._reduce_scatter, True, out, tensor, sizes)()

    def all_gather(self, out: Tensor, tensor: Tensor, sizes: Sequence[int]) -> None:
        self._start(self._all_gather, True, out, tensor, sizes)()

    def all_to_all(
        self, out: Tensor, tensor: Tensor, out_sizes: Sequence[int], sizes: Sequence[int]
    ) -> None:
        self._start(self._all_to_all, True, out, tensor, out_sizes, sizes)()

    def start_collective(self, kind: str, *args: Any) -> Wait:
        return self._start(getattr(self, f"_{kind}"), False, *args)

    def room(self, tensor: Tensor, sizes: Sequence[int]) -> int:
        """How long an all-gather's `out` had best be. It may be longer than the result.

        Where only the last runs are short, as `torch.chunk` cuts them, the padding all follows the
        result. With room for it, the result needs no second buffer.
        """
        total, longest = sum(sizes), max(sizes)
        padded = longest * len(sizes)
        if padded == total or padded >= 2 * total or self._device(tensor).type == "cpu":
            return total
        full, rest = divmod(total, longest)
        return padded if list(sizes[: full + 1]) == [*[longest] * full, rest] else total

    def _start(self, steps: Callable[..., _Steps], blocks: bool, out: Tensor, *args: Any) -> Wait:
        """Run a collective until it has sent, and return a function that runs the rest."""
        device, works = self._device(out), list[dist.Work]()
        is_polled = self._backends[device.type] == "gloo"
        # A call that NCCL is told to finish runs on the caller's stream, and needs no events.
        is_async = not blocks or device.type == "cpu"

        def send(collective: Callable[..., Any], *args: Any, **options: Any) -> None:
            group = self._weak_group()
            assert group is not None  # a Group whose process group has gone starts no collective
            if work := collective(*args, group=group, async_op=is_async, **options):
                works.append(work)
                _waiting[work] = group

        next(running := steps(send, device, out, *args), None)

        def wait() -> None:
            for work in works:
                self._wait(work, is_polled)
                _waiting.pop(work, None)
            next(running, None)

        return wait

    def _all_reduce(self, send: _Send, device: torch.device, tensor: Tensor) -> _Steps:
        tensor = _real(tensor)
        staged = tensor.to(device, self._sum_dtype(tensor, device))
        send(dist.all_reduce, staged)
        yield
        if staged is not tensor:
            tensor.copy_(staged)

    def _reduce_scatter(
        self, send: _Send, device: torch.device, out: Tensor, tensor: Tensor, sizes: Sequence[int]
    ) -> _Steps:
        if out.is_complex():
            out, tensor, sizes = _real(out), _real(tensor), [2 * n for n in sizes]
        out, tensor, dtype = out.view(-1), tensor.view(-1), self._sum_dtype(out, device)
        if device.type == "cpu":
            # gloo's own reduce-scatter is an all-reduce, and cannot be polled.
            terms, rooms = out.new_empty(len(sizes), len(out)), [len(out)] * len(sizes)
            yield from self._all_to_all(send, device, terms, tensor, rooms, sizes)
            out.copy_(terms.to(dtype).sum(0))
        elif _is_lopsided(sizes, dtype.itemsize):
            send(dist.all_reduce, total := tensor.to(device, dtype, copy=True))
            yield
            out.copy_(total.narrow(0, sum(sizes[: self._rank]), len(out)))
        elif longest := max(sizes):
            if len(tensor) == longest * len(sizes):
                terms = tensor.to(device, dtype)
            else:
                terms = torch.zeros(longest * len(sizes), dtype=dtype, device=device)
                for runs, slots in _runs_and_slots(tensor, terms, sizes):
                    slots.copy_(runs)
            fits = (out.device, out.dtype, len(out)) == (terms.device, dtype, longest)
            send(_reduce_scatter, total := out if fits else terms.new_empty(longest), terms)
            yield
            if not fits:
                out.copy_(total[: len(out)])

    def _all_gather(
        self, send: _Send, device: torch.device, out: Tensor, tensor: Tensor, sizes: Sequence[int]
    ) -> _Steps:
        out, tensor, sizes = _movable(device, out, tensor, sizes)
        longest, total = max(sizes), sum(sizes)
        is_equal = longest * len(sizes) == total
        if device.type == "cpu" and is_equal:
            staged = _like(out, device)
            send(dist.all_gather, list(staged.split(sizes)), tensor)
        elif device.type == "cpu" or longest == total:  # the second is a plain broadcast
            runs = (staged := _like(out, device)).split(sizes)
            runs[self._rank].copy_(tensor)
            for rank in (rank for rank, size in enumerate(sizes) if size):
                send(dist.broadcast, runs[rank], group_src=rank)
        elif _is_lopsided(sizes, out.itemsize):
            # Each byte is zero on all ranks but one, so the sum is exact.
            (staged := _like(out, device).zero_()).split(sizes)[self._rank].copy_(tensor)
            send(dist.all_reduce, staged.view(torch.uint8))
        else:
            has_room = len(out) == longest * len(sizes)
            staged = _like(out, device) if has_room else tensor.new_empty(longest * len(sizes))
            if len(tensor) < longest:  # NCCL can send from this rank's own part of the result
                slot = staged.narrow(0, self._rank * longest, longest).zero_()
                slot[: len(tensor)].copy_(tensor)
                tensor = slot
            send(_all_gather, staged, tensor)
        yield
        if len(staged) > len(out):
            for runs_out, slots in _runs_and_slots(out, staged, sizes):
                runs_out.copy_(slots)
        elif staged is not out:
            out.copy_(staged)

    def _all_to_all(
        self,
        send: _Send,
        device: torch.device,
        out: Tensor,
        tensor: Tensor,
        out_sizes: Sequence[int],
        sizes: Sequence[int],
    ) -> _Steps:
        if self.name == "fake" and not tensor.numel():  # it makes up what arrives from what is sent
            out.zero_()
            return
        out, tensor, out_sizes, sizes = _movable(device, out, tensor, out_sizes, sizes)
        send(dist.all_to_all_single, staged := _like(out, device), tensor, out_sizes, sizes)
        yield
        if staged is not out:
            out.copy_(staged)

    def _sum_dtype(self, tensor: Tensor, device: torch.device) -> torch.dtype:
        """The dtype in which a real tensor is summed, if the backend gets it on `device`."""
        if tensor.dtype in _HALVES and (self.float32_sums or tensor.is_cpu or device.type == "cpu"):
            return torch.float32
        return _WIDER.get(tensor.dtype, tensor.dtype)

    def _device(self, tensor: Tensor) -> torch.device:
        """Where the backend needs the data: gloo on the host, NCCL on its accelerator."""
        if self._backends.get(tensor.device.type) not in (None, "gloo"):
            return tensor.device
        if "cpu" in self._backends:
            return torch.device("cpu")
        if self._card is None:  # it is kept, since each new thread starts out on card 0
            self._card = torch.empty(0, device=next(iter(self._backends))).device
        return self._card

    def _wait(self, work: dist.Work, is_polled: bool) -> None:
        start = time.monotonic()
        # On an accelerator a wait only orders streams, and a timed one would abort the group.
        while is_polled:
            try:
                work.wait(_POLL_INTERVAL)
                return
            except RuntimeError:
                if work.is_completed():
                    break
            self._poll(time.monotonic() - start)
        work.wait()


def _is_lopsided(sizes: Sequence[int], itemsize: int) -> bool:
    """Whether padding the runs to one length would move more than an all-reduce of them does."""
    padded = max(sizes) * len(sizes)
    return padded > 2 * sum(sizes) and padded * itemsize > _SMALL_BYTES


def _runs_and_slots(
    packed: Tensor, padded: Tensor, sizes: Sequence[int]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Views of the same runs in both buffers. Neighbours of one size share a view, and a copy."""
    slots, rank, start = padded.view(len(sizes), -1), 0, 0
    for size, neighbours in itertools.groupby(sizes):
        count = len(list(neighbours))
        if size:
            runs = packed.narrow(0, start, count * size).view(count, size)
            yield runs, slots[rank : rank + count, :size]
        rank, start = rank + count, start + count * size


def _movable(device: torch.device, out: Tensor, tensor: Tensor, *sizes: Sequence[int]) -> Any:
    """The arguments of a move, flat and in a dtype that the backend has, with `tensor` staged."""
    dtype = out.dtype if device.type != "cpu" and out.dtype in _NCCL_DTYPES else torch.uint8
    scale = out.itemsize // dtype.itemsize
    # A dimension of size 0 or 1 may have any stride, which a change of dtype refuses.
    out, tensor = (x.as_strided((x.numel(),), (1,)).view(dtype) for x in (out, tensor))
    return out, tensor.to(device), *([n * scale for n in each] for each in sizes)


def _like(out: Tensor, device: torch.device) -> Tensor:
    """`out` if it is on the device, and otherwise a buffer there that stands in for it."""
    return out if out.device == device else torch.empty_like(out, device=device)


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
