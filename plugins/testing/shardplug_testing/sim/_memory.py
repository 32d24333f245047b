"""Device tensors over host memory.

A device storage has a host storage's address, and keeps that storage as its attribute `host`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from shardplug_testing.sim import _queue

CPU = torch.device("cpu")
CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_set = torch.ops.aten.set_.source_Storage_storage_offset


def device() -> torch.device:
    return torch.device("sim", 0)


def is_on_device(tensor: Tensor) -> bool:
    return tensor.device.type == "sim"


def on_host(tensor: Tensor) -> Tensor:
    """A CPU tensor over a device tensor's memory."""
    storage = getattr(tensor.untyped_storage(), "host", None)
    if storage is None:  # torch makes some empty tensors without asking a kernel
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=CPU)
    host = torch.empty(0, dtype=tensor.dtype, device=CPU)
    # Not `Tensor.set_`, which shardplug wraps.
    torch._C.TensorBase.set_(host, storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return _like(host, tensor)


def on_device(host: Tensor) -> Tensor:
    """A device tensor that takes over a new CPU tensor's memory."""
    if host.layout is not torch.strided:
        raise NotImplementedError(f"the simulated accelerator has no tensors of {host.layout}")
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    point(tensor, host)
    return _like(tensor, host)


def point(tensor: Tensor, host: Tensor) -> None:
    """Give a device tensor the memory and the shape of a CPU tensor."""
    storage, memory = tensor.untyped_storage(), host.untyped_storage()
    if (storage.data_ptr(), storage.nbytes()) != (memory.data_ptr(), memory.nbytes()) or (
        not hasattr(storage, "host")
    ):
        storage = _storage_over(memory)
    _set.redispatch(CPU_KEY, tensor, storage, host.storage_offset(), host.shape, host.stride())


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """An op's argument or result, with `function` applied to each item that is no list or tuple."""
    if type(value) in (list, tuple):
        return type(value)([mapped(function, item) for item in value])
    return function(value)


def _like(tensor: Tensor, other: Tensor) -> Tensor:
    torch._C._set_conj(tensor, other.is_conj())
    torch._C._set_neg(tensor, other.is_neg())
    return tensor


def _storage_over(host: UntypedStorage) -> UntypedStorage:
    storage: Any = torch._C._construct_storage_from_data_pointer(
        host.data_ptr(), device(), host.nbytes()
    )
    storage.host = host
    for activity in _queue.records:
        activity.largest = max(activity.largest, host.nbytes())
    return storage


def install() -> None:
    """Let `deepcopy` and `torch.load` allocate storages, as a Python device has no allocator."""
    allocate = UntypedStorage.__new__

    def new(kind: type[UntypedStorage], *args: Any, **kwargs: Any) -> UntypedStorage:
        if torch.device(kwargs.get("device") or CPU).type == "sim":
            return _storage_over(allocate(kind, *args))
        return allocate(kind, *args, **kwargs)

    UntypedStorage.__new__ = staticmethod(new)  # type: ignore[method-assign, assignment]
