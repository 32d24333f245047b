"""CUDA's rules for each ATen op: what it refuses, and what makes the host wait."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from shardplug.rules import tensors_in
from shardplug_testing.sim import _queue

Arguments = Mapping[str, Any]

# These give the host a value, or need one to size their result.
_READ = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "embedding_renorm_"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"),
}
# These read a `value` that is a tensor on the host.
_FILL = {"masked_fill_", "index_fill_"}
_INDEX = {"index", "_index_put_impl_"}
_LENGTHS_ON_HOST = {"_ctc_loss", "_ctc_loss_backward"}
_BLAS = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_", "addmv", "addmv_", "dot", "vdot"}

CHECK_ON_DEVICE = {
    *_INDEX,
    *("_assert_async", "index_select", "gather", "take", "put_", "multinomial"),
    *("index_add", "index_add_", "index_copy", "index_copy_", "index_fill_"),
    *("index_reduce", "index_reduce_", "scatter", "scatter_", "scatter_add", "scatter_add_"),
    *("scatter_reduce", "scatter_reduce_", "_embedding_bag", "_embedding_bag_forward_only"),
    *("nll_loss_forward", "nll_loss_backward", "nll_loss2d_forward", "nll_loss2d_backward"),
    *("embedding_dense_backward", "binary_cross_entropy"),
}
"""Ops that find a bad value, such as an index out of range, by a device-side assertion."""
# Unlike elementwise kernels, these refuse even a 0-dim tensor from the host.
_TAKE_NO_NUMBER = {*_BLAS, *CHECK_ON_DEVICE, "masked_scatter_", "masked_select"}
_TAKE_NO_NUMBER -= {*_INDEX, *_FILL, "binary_cross_entropy"}


def apply(name: str, arguments: Arguments, written: list[Tensor]) -> None:
    """Raise if CUDA would refuse this call, and count the wait if it would make one."""
    if name in ("copy_", "_to_copy"):
        _copy(name, arguments)
        return
    checked = dict(arguments)
    if name in _INDEX:
        del checked["indices"]
    if name not in _LENGTHS_ON_HOST:
        _refuse_mixed(name, [*tensors_in(checked)], written)
    if arguments.get("generator") is not None:
        raise RuntimeError("Expected a 'sim' device type for generator but found 'cpu'")
    if name in _BLAS and not ((x := arguments["self"]).is_floating_point() or x.is_complex()):
        raise NotImplementedError(f"{name} is not implemented for {x.dtype} on an accelerator")
    if name in _INDEX:
        _index(arguments)
    elif (
        name in _READ
        or (name == "repeat_interleave" and arguments.get("output_size") is None)
        or (name in _FILL and any(not x.is_cpu for x in tensors_in(arguments["value"])))
    ):
        _queue.wait("item" if name == "_local_scalar_dense" else name)


def _refuse_mixed(name: str, tensors: list[Tensor], written: list[Tensor]) -> None:
    """A CPU tensor may only be a 0-dim input, which a kernel takes as a number."""
    on_host = [x for x in tensors if x.is_cpu and (x.ndim or name in _TAKE_NO_NUMBER)]
    if on_host or any(x.is_cpu for x in written):
        found = ", ".join(f"{list(x.shape)} on {x.device}" for x in tensors)
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {found}")


def _copy(name: str, arguments: Arguments) -> None:
    if name == "copy_":
        source, target = arguments["src"], arguments["self"].device
    else:
        source, target = arguments["self"], arguments.get("device") or arguments["self"].device
    if not isinstance(source, Tensor) or not source.numel():
        return
    if {source.device.type, target.type} == {"cpu", "sim"}:
        what = "copy to the device" if source.is_cpu else "copy to the host"
        # A graph would go on using the host's memory after it was freed.
        _queue.refuse_in_capture(f"a {what}")
        if not arguments.get("non_blocking"):
            _queue.wait(what)


def _index(arguments: Arguments) -> None:
    indices, values = [*tensors_in(arguments["indices"])], arguments.get("values")
    if arguments["self"].is_cpu:
        raise RuntimeError(
            "indices should be either on cpu or on the same device as the indexed tensor (cpu)"
        )
    masks = [x for x in indices if x.dtype in (torch.bool, torch.uint8) and not x.is_cpu]
    is_number = values is not None and not values.ndim
    if any(x.is_cpu for x in indices):
        _queue.wait("index on the host")
    elif masks and len(indices) == 1 and is_number and not arguments.get("accumulate"):
        pass  # torch turns `x[mask] = 0` into masked_fill_
    elif masks:
        _queue.wait("index by a mask")
    elif values is not None and values.is_cpu:
        _queue.wait("copy to the device")
