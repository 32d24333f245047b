"""Work with an accelerator's queue of kernels that does not make the host wait for it to empty."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shardplug import _torch


def is_asynchronous(device: torch.device) -> bool:
    """Whether the host queues this device's work, and goes on before it is done."""
    return device.type not in ("cpu", "meta")


def is_readable(x: Tensor) -> bool:
    """Whether an implementation may look at the values of `x`, as with `item` or `nonzero`.

    On an accelerator the host would have to wait. In a graph that is being recorded, what it saw
    would hold for this call alone.
    """
    return x.is_cpu and not _torch.is_recording()


def upload(x: Tensor, device: torch.device) -> Tensor:
    """Move a host tensor to `device`. Only a copy from pinned memory can be left in the queue."""
    return (x.pin_memory() if is_asynchronous(device) else x).to(device, non_blocking=True)


def integers(values: Sequence[int], like: Tensor) -> Tensor:
    """A vector of these values, with the dtype and the device of `like`."""
    if is_capturing(like.device):  # a graph must not depend on the host's memory
        return torch.stack([like.new_full((), value) for value in values])
    return upload(torch.tensor(values, dtype=like.dtype, device="cpu"), like.device)


def queued(device: torch.device) -> Callable[[], None]:
    """A function that waits for the work that an accelerator has been given so far."""
    return torch.accelerator.current_stream(device).record_event().synchronize


def is_capturing(device: torch.device) -> bool:
    """Whether the device's work is being recorded in a graph, such as a CUDA graph."""
    if _torch.is_recording():
        return True
    if not is_asynchronous(device):
        return False
    ask = getattr(torch.get_device_module(device.type), "is_current_stream_capturing", None)
    return ask is not None and ask()
