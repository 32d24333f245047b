"""A copy of a model that has no weights, and a way to run it that computes little.

The copy's activations are real CPU tensors, so code that branches on a mask or picks an expert
runs as it is. On the meta device it would raise. Its weights are one zero each, expanded, and of
a large result only the shape is worked out.
"""

import copy
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from shardplug.rules import map_tensors, replace_tensors, tensors_in
from shardplug_planner.calls import on_meta

# An op on more elements than this gets only its result's shape.
_LARGE = 2**18
# The meta kernels of these are slow or refuse zeros' strides. With each: its first factor's place.
_PRODUCTS = {"mm": 0, "bmm": 0, "_grouped_mm": 0, "addmm": 1, "baddbmm": 1}


def hollow_copy(model: nn.Module) -> nn.Module:
    """A copy with none of the user's hooks, as a forward pass may change a module."""
    memo: dict[int, Any] = {}
    for module in model.modules():
        for name, value in vars(module).items():
            if name.endswith("_hooks"):
                memo[id(value)] = OrderedDict()
        attributes = [value for value in vars(module).values() if isinstance(value, Tensor)]
        for x in (*module.parameters(False), *module.buffers(False), *attributes):
            # Buffers too are zeros, so that a model on the meta device gets the same plan.
            data = _hollow(x.shape, _dtype(x))
            if isinstance(x, nn.Parameter):
                data = nn.Parameter(data, requires_grad=False)
            elif x.numel() <= _LARGE:
                data = data.clone()
            memo.setdefault(id(x), data)
    return copy.deepcopy(model, memo).eval()


def hollow_inputs(inputs: Any) -> Any:
    """A copy of a call's arguments for such a model. Integers, such as sizes, keep their values."""

    def stand_in(x: Tensor) -> Tensor:
        if x.is_meta or type(x) not in (Tensor, nn.Parameter):
            return torch.zeros(x.shape, dtype=_dtype(x))
        return x.detach().to("cpu", _dtype(x), copy=True)

    return replace_tensors(inputs, stand_in)


def _dtype(x: Tensor) -> torch.dtype:
    return torch.float32 if x.is_floating_point() else x.dtype


def _hollow(shape: Any, dtype: torch.dtype) -> Tensor:
    """Make zeros of this shape that take the memory of one element."""
    return torch.zeros((), dtype=dtype).expand(shape)


def _zeros(shape: Any, dtype: torch.dtype) -> Tensor:
    large = torch.Size(shape).numel() > _LARGE
    return _hollow(shape, dtype) if large else torch.zeros(shape, dtype=dtype)


class Cheaply(TorchDispatchMode):
    """Gives an op's result if that is cheap, or else zeros of the result's shape."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing here is compiled, and the guard would be paid on every op

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        if name in _PRODUCTS:
            left, right = args[_PRODUCTS[name] :][:2]
            return _zeros((*left.shape[:-1], right.shape[-1]), left.dtype)
        if name == "embedding":
            return _zeros((*args[1].shape, args[0].shape[1]), args[0].dtype)
        inputs = list(tensors_in((args, kwargs)))
        large = name == "convolution" or any(x.numel() > _LARGE for x in inputs)
        if name.endswith("_") and not op.is_view and (large or 0 in args[0].stride()):
            return args[0]
        if not large or name == "_unsafe_view" or op.is_view:
            return op(*args, **kwargs)
        try:
            options = {**kwargs, "device": "meta"} if "device" in kwargs else kwargs
            shapes = op(*map_tensors(on_meta, args), **map_tensors(on_meta, options))
        except RuntimeError:  # it has no meta kernel, or its result's shape depends on values
            return op(*args, **kwargs)
        return map_tensors(lambda x: _zeros(x.shape, x.dtype), shapes)
