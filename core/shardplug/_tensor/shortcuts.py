"""Methods that models call all the time, answered without going through `__torch_function__`.

Torch's way there costs as much as a small op, which adds up in decoding: see docs/benchmarks.md.
Each shortcut gives what dispatch would, and steps aside if a mode or an observer must hear it.
"""

import functools
from typing import Any

from torch import Tensor

from shardplug import _torch
from shardplug._tensor import autograd, cache
from shardplug._tensor.partial import PartialTensor
from shardplug._tensor.sharded import ShardedTensor

# Each method, and the name under which torch would pass it to dispatch.
_REPEATED = {name: name for name in ("view", "reshape", "transpose", "contiguous", "__getitem__")}
_REPEATED |= {f"__{name}__": name for name in ("add", "mul", "neg")}
_GRAD = _torch.TensorBase.grad


def _repeating(method: Any, func: Any) -> Any:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = cache.repeat(func, args, kwargs)
        return method(*args, **kwargs) if result is NotImplemented else result

    return call


def _residual_add(method: Any, reflected: bool) -> Any:
    """Nearly every pending sum ends by being added to a plain tensor, in a residual connection."""

    @functools.wraps(method)
    def call(x: PartialTensor, other: Any) -> Any:
        if type(other) is not Tensor:
            return method(x, other)
        first, second = (other, x) if reflected else (x, other)
        if not cache.may_skip_dispatch():
            return Tensor.__add__(first, second)
        with _torch.as_local():
            x._sum.reduce()
            return Tensor.add(first, second)

    return call


def _grad(x: ShardedTensor) -> Tensor | None:
    """Optimizers read `x.grad` several times for each parameter."""
    return autograd.get_grad(x) if cache.may_skip_dispatch() else _GRAD.__get__(x)


def install() -> None:
    """Put the shortcuts on the tensor classes."""
    for name, op in _REPEATED.items():
        setattr(ShardedTensor, name, _repeating(getattr(Tensor, name), getattr(Tensor, op)))
    ShardedTensor.grad = property(_grad, _GRAD.__set__, _GRAD.__delete__)  # type: ignore[assignment]
    for name in ("__add__", "__radd__"):
        setattr(PartialTensor, name, _residual_add(getattr(Tensor, name), name == "__radd__"))
