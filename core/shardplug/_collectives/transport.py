"""What a transport must do, and the one that any process group provides."""

import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Wait = Callable[[], None]

_POLL_INTERVAL = timedelta(milliseconds=100)
# Narrow floats are summed in float32. The backends cannot sum the integer types listed here.
_WIDER = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float8_e4m3fn: torch.float32,
    torch.float8_e5m2: torch.float32,
    torch.int16: torch.int32,
    torch.uint16: torch.int32,
    torch.uint32: torch.int64,
    torch.uint64: torch.int64,
    torch.bool: torch.int32,
}
# Freeing a process group waits for its collectives. So an abandoned collective keeps it alive.
_waiting: dict[dist.Work, dist.ProcessGroup] = {}


class Transport(ABC):
    """Carries one group's data.

    Tensors are contiguous and detached, and may be empty. Sizes count elements and are listed by
    rank. While a call waits for a peer, it calls `Group.poll` about ten times a second.
    """

    name: str
    overlaps: bool = True
    """False if a started collective would only take cores from the work that goes on beside it."""

    @abstractmethod
    def accepts(self, tensor: Tensor) -> bool:
        """Whether to carry tensors of this device type and dtype. All ranks must answer alike."""

    @abstractmethod
    def all_reduce(self, tensor: Tensor) -> None:
        """Sum over the ranks, in place, leaving identical bits on each."""

    @abstractmethod
    def reduce_scatter(self, out: Tensor, tensor: Tensor, sizes: Sequence[int]) -> None:
        """Sum over the ranks, and put this rank's run of the sum in `out`."""

    @abstractmethod
    def all_gather(self, out: Tensor, tensor: Tensor, sizes: Sequence[int]) -> None:
        """Put every rank's elements in `out`, in rank order."""

    @abstractmethod
    def all_to_all(
        self, out: Tensor, tensor: Tensor, out_sizes: Sequence[int], sizes: Sequence[int]
    ) -> None:
        """Send the i-th run to rank i, and put those that arrive in `out`."""

    def start_collective(self, kind: str, *args: Any) -> Wait:
        """Start the method named `kind` on `args`, and return a function that waits for its end.

        Override this to overlap collectives with work: by default it runs the method at once.
        Several may be in flight. Each function is called at most once, oldest first, and all have
        returned before one of the four methods is called. A peer may meet a started collective
        with the method itself.
        """
        getattr(self, kind)(*args)
        return lambda: None

    def close(self) -> None:  # noqa: B027 (optional)
        """Release what the transport holds. It does not communicate."""


class ProcessGroupTransport(Transport):
    """Collectives by gloo, NCCL or whatever else backs the process group."""

    def __init__(self, group: dist.ProcessGroup, poll: Callable[[float], None]) -> None:
        self._weak_group = weakref.ref(group)
        self._poll = poll
        pairs = (item.split(":") for item in dist.get_backend_config(group).split(","))
        self._backends = {device: backend for device, backend in pairs}  # noqa: C416
        self.name = "+".join(sorted(set(self._backends.values())))

    @property
    def _group(self) -> dist.ProcessGroup:
        group = self._weak_group()
        assert group is not None  # a Group whose process group has gone starts no collective
        return group

    def accepts(self, tensor: Tensor) -> bool:
        return True

    def all_reduce(self, tensor: Tensor) -> None:
        self._start_all_reduce(tensor)()

    def reduce_scatter(self, out: Tensor, tensor: Tensor, sizes: Sequence[int]) -> None:
        self._start_reduce_scatter(out, tensor, sizes)()

    def all_gather(self, out: Tensor, tensor: Tensor, sizes: Sequence[int]) -> None:
        self._start_all_gather(out, tensor, sizes)()

    def all_to_all(
        self, out: Tensor, tensor: Tensor, out_sizes: Sequence[int], sizes: Sequence[int]
    ) -> None:
        self._start_all_to_all(out, tensor, out_sizes, sizes)()

    def start_collective(self, kind: str, *args: Any) -> Wait:
        return getattr(self, f"_start_{kind}")(*args)

    def _start_all_reduce(self, tensor: Tensor) -> Wait:
        tensor = _real(tensor)
        staged = tensor.to(self._device(tensor), _WIDER.get(tensor.dtype, tensor.dtype))
        work = dist.all_reduce(staged, group=self._group, async_op=True)
        return self._finisher([work], staged, tensor)

    def _start_reduce_scatter(self, out: Tensor, tensor: Tensor, sizes: Sequence[int]) -> Wait:
        # Not every backend scatters unequal runs, but all of them exchange such runs.
        terms = out.new_empty(len(sizes), out.numel())
        wait_for_terms = self._start_all_to_all(terms, tensor, [out.numel()] * len(sizes), sizes)

        def wait() -> None:
            wait_for_terms()
            total = _real(out)
            total.copy_(_real(terms).to(_WIDER.get(total.dtype, total.dtype)).sum(0))

        return wait

    def _start_all_gather(self, out: Tensor, tensor: Tensor, sizes: Sequence[int]) -> Wait:
        device, sizes = self._device(tensor), [n * out.itemsize for n in sizes]
        out, tensor = _as_bytes(out), _as_bytes(tensor).to(device)
        staged = out.to(device)
        runs = staged.split(sizes)
        if len(set(sizes)) == 1:
            works = [dist.all_gather(list(runs), tensor, self._group, async_op=True)]
        else:
            runs[self._group.rank()].copy_(tensor)
            works = [
                dist.broadcast(run, group=self._group, async_op=True, group_src=rank)
                for rank, run in enumerate(runs)
                if len(run)
            ]
        return self._finisher(works, staged, out)

    def _start_all_to_all(
        self, out: Tensor, tensor: Tensor, out_sizes: Sequence[int], sizes: Sequence[int]
    ) -> Wait:
        if self.name == "fake" and not tensor.numel():  # it makes up what arrives from what is sent
            return self._finisher([], torch.zeros_like(out), out)
        device = self._device(tensor)
        runs = [n * out.itemsize for n in out_sizes], [n * out.itemsize for n in sizes]
        out, tensor = _as_bytes(out), _as_bytes(tensor).to(device)
        staged = out.to(device)
        work = dist.all_to_all_single(staged, tensor, *runs, self._group, async_op=True)
        return self._finisher([work], staged, out)

    def _finisher(self, works: list[Any], staged: Tensor, out: Tensor) -> Wait:
        """A function that waits until the backend has filled `staged`, and moves that to `out`."""
        _waiting.update(dict.fromkeys(works, self._group))

        def wait() -> None:
            for work in works:
                self._wait(work, staged)
                _waiting.pop(work, None)
            if staged is not out:
                out.copy_(staged)

        return wait

    def _device(self, tensor: Tensor) -> torch.device:
        """Where the backend needs the data: gloo on the host, NCCL on its accelerator."""
        backend = self._backends.get(tensor.device.type)
        if backend not in (None, "gloo"):
            return tensor.device
        return torch.device("cpu" if "cpu" in self._backends else next(iter(self._backends)))

    def _wait(self, work: dist.Work, data: Tensor) -> None:
        start = time.monotonic()
        # On an accelerator a wait only orders streams, and a timed one would abort the group.
        while self._backends[data.device.type] == "gloo":
            try:
                work.wait(_POLL_INTERVAL)
                return
            except RuntimeError:
                if work.is_completed():
                    break
            self._poll(time.monotonic() - start)
        work.wait()


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _as_bytes(tensor: Tensor) -> Tensor:
    """A contiguous tensor's memory as flat uint8, so that every dtype moves exactly."""
    # A dimension of size 0 or 1 may have any stride, which a change of dtype refuses.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
