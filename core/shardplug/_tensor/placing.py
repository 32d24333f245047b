"""The checks that all ranks make together before a tensor is sharded by a spec."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from shardplug._collectives.axes import agreeing
from shardplug._collectives.group import Group
from shardplug._layout.layout import Layout
from shardplug._layout.metadata import TensorProperties
from shardplug._layout.specs import ShardingSpec
from shardplug._runtime import plugin_facts

# A subclass may override these methods, and still compute as a plain tensor does.
_HARMLESS = {
    *("__new__", "__init__", "__init_subclass__", "__repr__", "__str__", "__format__", "__hash__"),
    *("__deepcopy__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"),
    *("to", "cpu", "cuda"),
}
CONVERT = "Leave it whole, or convert it first, as by dequantize(), to_dense() or from_dtensor"


def agreed_layout(
    what: str,
    x: Tensor,
    spec: ShardingSpec,
    group: Group,
    device: torch.device | None = None,
    **more: Any,
) -> Layout:
    """Return the layout that `spec` gives `x`. Raise unless all ranks agree on it and on `more`.

    They also compare their plugins, and the shape and dtype of `x`. `what` names the call.
    `device` is where this rank's part will be if the spec names none. Its type must agree too.
    """
    others = (
        (axis for axis in x._layout.groups if axis is not group) if hasattr(x, "_layout") else ()
    )
    # A spec names global ranks, so along the other axes only errors are shared.
    with agreeing(others, what), group.agreeing(what) as facts:
        if not isinstance(x, Tensor):
            raise TypeError(f"{what} needs a tensor, not {type(x).__name__}")
        if x.layout is not torch.strided or x.is_quantized or x.is_nested:
            raise ValueError(f"{what} needs a dense tensor, not a sparse, quantized or nested one")
        if kind := special_kind(x):
            raise ValueError(f"{what} needs a plain tensor, not {kind}. {CONVERT}")
        if more.get("src_rank") is not None:
            group.check_rank("src_rank", more["src_rank"])
        layout = Layout.of(spec, x.shape, group, TensorProperties.create_from_tensor(x))
        placed = layout.local_device(device or x.device)  # raises if the device does not exist
        facts.update(plugin_facts())
        facts["the type of device"] = device and placed.type
        facts.update(shape=list(x.shape), dtype=x.dtype, requires_grad=x.requires_grad, **more)
        facts["the spec"] = f"{type(spec).__name__} with {list(layout.shards)}"
    return layout


def special_kind(x: Tensor) -> str | None:
    """Return a phrase such as "a quantized tensor" if `x` cannot be sharded, and otherwise None.

    Slicing the memory of such a tensor would lose its values, or the ops that its class overrides.
    """
    kinds = [kind for kind in type(x).__mro__ if kind not in nn.Parameter.__mro__]
    if kinds and kinds[0].__module__.partition(".")[0] == "shardplug":
        return None
    for kind in kinds:
        for name, value in vars(kind).items():
            overrides = hasattr(Tensor, name) and value is not getattr(nn.Parameter, name)
            method = inspect.isroutine(value) or isinstance(value, property)
            if overrides and method and name not in _HARMLESS:
                return f"a tensor subclass with ops of its own ({type(x).__name__})"
    if x.is_quantized or x.is_nested:
        return f"a {'quantized' if x.is_quantized else 'nested'} tensor"
    return None if x.layout is torch.strided else f"a {x.layout} tensor"
