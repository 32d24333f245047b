"""Calls of torch's foreach and fused ops whose lists mix process groups or tensor subclasses.

Torch puts all of a model's gradients or parameters in one such list, although the entries have
nothing to do with each other. So a mixed list is served one entry at a time.
"""

from typing import Any

from torch import Tensor
from torch.nn import Parameter

from shardplug import _torch
from shardplug._tensor.calls import Args, Kwargs
from shardplug._tensor.sharded import owning_group


def is_list_op(func: Any) -> bool:
    return _torch.is_builtin(func) and func.__name__.startswith(("_foreach_", "_fused_"))


def is_mixed(args: Args) -> bool:
    """Whether the first list holds tensors of more than one group or subclass."""
    tensors = args[0] if args and isinstance(args[0], list | tuple) else ()
    return len({owning_group(x) or type(x) for x in tensors} - {Tensor, Parameter}) > 1


def one_at_a_time(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Call the op on each entry of its lists alone, and join the results."""

    def entry(value: Any, index: int) -> Any:
        whole_list = isinstance(value, list | tuple) and len(value) == len(args[0])
        return [value[index]] if whole_list else value

    results = [
        func(*(entry(x, i) for x in args), **{name: entry(x, i) for name, x in kwargs.items()})
        for i in range(len(args[0]))
    ]
    if func.__name__.endswith("_"):
        return results[0] and args[0]  # the op returns either None or its first list
    return tuple(result for (result,) in results)
