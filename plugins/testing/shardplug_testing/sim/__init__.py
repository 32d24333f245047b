"""A simulated accelerator, "sim", for testing device code with no card. See docs/testing.md.

It is written in Python on torch's PrivateUse1 key. Its tensors are ordinary tensors over host
memory and the CPU's kernels compute their values, but it keeps CUDA's rules.
"""

import functools

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from shardplug_testing.sim import _autocast, _collectives, _kernels, _memory, _module
from shardplug_testing.sim._queue import Activity, Collective, Graph, Wait, capture, record

__all__ = ["Activity", "Collective", "Graph", "Wait", "capture", "install", "record"]


@functools.cache
def install() -> None:
    """Make "sim" this process's accelerator, and "simccl" its backend. It cannot be undone.

    Call it before the first backward pass, which is when autograd starts its device threads.
    """
    if (taken := torch._C._get_privateuse1_backend_name()) != "privateuseone":
        raise RuntimeError(
            f"cannot simulate an accelerator, because torch has room for one added device and "
            f"{taken!r} has taken it. Run without the package that adds {taken!r}"
        )
    _setup_privateuseone_for_python_backend("sim", _module.DeviceModule())
    _module.install()
    _memory.install()
    _kernels.install()
    _autocast.install()
    _collectives.install()
