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
_SEQUENCES = frozenset({tuple, list, torch.Size})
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
        elif not numbers and kind in _NUMBERS:
            key.append(kind)
        elif kind in _AS_THEY_ARE:
            key.append(value)
        elif kind in _SEQUENCES:
            key += kind, call_key(value, numbers)
        elif kind is slice:
            key += kind, call_key((value.start, value.stop, value.step))
        elif isinstance(value, Tensor):
            strides = value.stride() if value.layout is torch.strided else value.layout
            key += kind, value.shape, strides, value.dtype
            if kind is not Tensor:
                key.append(vars(value).get("_layout"))
        elif isinstance(value, (list, tuple, dict)):
            key += kind, call_key(value.items() if isinstance(value, dict) else value, numbers)
        else:
            # True equals 1, yet `std(x, True)` and `std(x, 1)` are different calls.
            key += kind, value if kind.__hash__ else object()
    return tuple(key)
