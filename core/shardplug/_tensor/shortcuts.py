"""Methods that models call all the time, answered without the way through torch.

Reaching `__torch_function__` costs as much as a small op. Each shortcut gives what dispatch would,
and leaves to it any call that a mode or a trace must hear.
"""

import functools
from typing import Any

from torch import Tensor

from shardplug import _torch
from shardplug._tensor import autograd, replays
from shardplug._tensor.partial import PartialTensor
from shardplug._tensor.sharded import ShardedTensor

# Each method, and the one as which it reaches dispatch.
_REPLAYED = {name: name for name in ("view", "reshape", "transpose", "contiguous", "__getitem__")}
_REPLAYED |= {f"__{name}__": name for name in ("add", "mul", "neg")}
_GRAD = _torch.TensorBase.grad


def _replayed(method: Any, func: Any) -> Any:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = replays.replay(func, args, kwargs)
        return method(*args, **kwargs) if result is NotImplemented else result

    return call


def _residual(method: Any, reflected: bool) -> Any:
    """Adding a plain tensor, which is how nearly every pending sum ends."""

    @functools.wraps(method)
    def call(x: PartialTensor, other: Any) -> Any:
        if type(other) is not Tensor:
            return method(x, other)
        first, second = (other, x) if reflected else (x, other)
        if (
            vars(PartialTensor)["__torch_function__"].__func__.__name__ == "record"
            or _torch.has_modes()
            or not _torch.dispatching()
        ):
            return Tensor.__add__(first, second)
        with _torch.as_local():
            x._sum.take()
            return Tensor.add(first, second)

    return call


def _grad(x: ShardedTensor) -> Tensor | None:
    """Optimizers read it several times for each parameter."""
    unheard = _torch.dispatching() and not _torch.has_modes()
    return autograd.get_grad(x) if unheard else _GRAD.__get__(x)


def install() -> None:
    """Put the shortcuts on the tensor classes."""
    for name, op in _REPLAYED.items():
        setattr(ShardedTensor, name, _replayed(getattr(Tensor, name), getattr(Tensor, op)))
    ShardedTensor.grad = property(_grad, _GRAD.__set__, _GRAD.__delete__)  # type: ignore[assignment]
    for name in ("__add__", "__radd__"):
        setattr(PartialTensor, name, _residual(getattr(Tensor, name), name == "__radd__"))
