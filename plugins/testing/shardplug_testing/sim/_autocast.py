"""Autocast for the device. It covers the ops that CUDA's does."""

import functools
from typing import Any

import torch
from torch import Tensor

from shardplug.rules import tensors_in
from shardplug_testing.sim._kernels import aten_op, register, register_fallback
from shardplug_testing.sim._memory import is_on_device, mapped

_KEY = torch._C.DispatchKey.AutocastPrivateUse1  # type: ignore[attr-defined]
_KEYS = torch._C.DispatchKeySet(_KEY)
# CUDA runs the ops that are in neither set in float32.
_IN_HALF = {
    *("linear", "matmul", "einsum", "mm", "bmm", "mv", "addmm", "addbmm", "baddbmm", "addmv"),
    *("addr", "linalg_multi_dot", "linalg_vecdot", "chain_matmul", "prelu", "convolution"),
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    *("conv_tbc", "_convolution", "scaled_dot_product_attention"),
    *("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"),
}
_IN_THE_WIDEST = {
    *("addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "vdot", "grid_sampler"),
    *("index_put", "scatter_add", "tensordot"),
}


def _is_eligible(x: Any) -> bool:
    is_float = isinstance(x, Tensor) and x.is_floating_point()
    return is_float and is_on_device(x) and x.dtype is not torch.float64


def _run(name: str, /, *args: Any, **kwargs: Any) -> Any:
    op = aten_op(name)
    with torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(_KEYS):
        has_wide = any(x.dtype is torch.float32 for x in filter(_is_eligible, tensors_in(args)))
        in_half = op._opname in _IN_HALF or (op._opname in _IN_THE_WIDEST and not has_wide)
        dtype = torch.get_autocast_dtype("sim") if in_half else torch.float32
        return op(*mapped(lambda x: x.to(dtype) if _is_eligible(x) else x, args), **kwargs)


def install() -> None:
    names = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
    own = (name.removeprefix("aten::") for name in names if name.startswith("aten::"))
    kernels = {name: functools.partial(_run, name) for name in own}
    register("aten", kernels, _KEY.name)
    register_fallback(torch.library.fallthrough_kernel, _KEY.name)
