"""Closes the paths on which a plain tensor takes in a value without asking the value's class.

Torch dispatches these on the plain tensor alone, which would then get a shard or one term of a sum.
It gets the whole value, as it does from `copy_`.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from shardplug import _torch
from shardplug._tensor import attributes
from shardplug._tensor.partial import PartialTensor
from shardplug._tensor.sharded import ShardedTensor, full_tensor

_OURS = ShardedTensor, PartialTensor
_register_hook = Tensor.register_hook


def _whole(value: Any) -> Any:
    return full_tensor(value) if isinstance(value, _OURS) and _torch.dispatching() else value


class _Assigned:
    """`Tensor.data` or `Tensor.grad`. Read from the class, it is still torch's own descriptor."""

    def __init__(self, descriptor: Any) -> None:
        self._descriptor, self._read = descriptor, descriptor.__get__

    def __get__(self, x: Tensor | None, cls: type | None = None) -> Any:
        return self._read(x, cls)

    def __set__(self, x: Tensor, value: Any) -> None:
        self._descriptor.__set__(x, value if isinstance(x, _OURS) else _whole(value))

    def __delete__(self, x: Tensor) -> None:
        self._descriptor.__delete__(x)


@functools.wraps(_register_hook)
def _hook(self: Tensor, hook: Callable[[Tensor], Any]) -> Any:
    if isinstance(self, _OURS):
        return _register_hook(self, hook)
    return _register_hook(self, functools.wraps(hook)(lambda grad: _whole(hook(grad))))


def install() -> None:
    """Wrap torch's methods."""
    for name in _torch.ASSIGNED:
        setattr(Tensor, name, _Assigned(getattr(Tensor, name)))
    Tensor.register_hook = _hook  # type: ignore[method-assign]
    attributes.answer_alike(_hook, _register_hook)
    _torch.wrap_seeds(_whole)
