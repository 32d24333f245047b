"""Keys under which a decision about a call is remembered.

An implementation that decides from metadata alone may have an attribute `replay(args, kwargs)`,
which returns a Runner or None. Dispatch then sends later calls with the same key straight to the
Runner, with dispatch off. The rules do this; hand-written implementations always run in full.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardplug import _torch
from shardplug._tensor.sharded import ShardedTensor

Runner = Callable[[tuple[Any, ...], dict[str, Any]], Any]

MAX_KEYS = 4096
_dtype = _torch.TensorBase.dtype.__get__
_AS_THEY_ARE = frozenset({int, str, type(None), type(...), torch.dtype, torch.memory_format})
_PLAIN = frozenset({Tensor, torch.nn.Parameter})
_STRIDED = torch.strided
_NUMBERS = frozenset({int, float, bool, complex})


def call_key(values: Any, numbers: bool = True) -> tuple[Any, ...]:
    """All that a decision may depend on, and no tensor's data. Dispatch must be off.

    Without `numbers`, calls that differ only in Python numbers have one key.
    """
    key: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is ShardedTensor:
            key += value._layout, _dtype(value)
        elif kind in _AS_THEY_ARE and (numbers or kind is not int):
            key.append(value)
        elif kind in _NUMBERS:
            # True equals 1, yet `std(x, True)` and `std(x, 1)` are different calls.
            key += kind, numbers and value
        elif kind in _PLAIN and value.layout is _STRIDED:
            key += value.shape, value.stride(), value.dtype
        elif kind is slice:
            key += kind, call_key((value.start, value.stop, value.step))
        elif isinstance(value, (list, tuple)):
            key += kind, call_key(value, numbers)
        elif isinstance(value, dict):
            key += kind, call_key(value.items(), numbers)
        elif isinstance(value, Tensor):
            strides = value.stride() if value.layout is _STRIDED else value.layout
            key += kind, vars(value).get("_layout"), value.shape, strides, value.dtype
        else:
            key += kind, value if kind.__hash__ else object()
    return tuple(key)
