"""The names of torch's ops, and which of its callables are one op spelt in different ways."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardplug import _torch

Call = Callable[[Any, tuple[Any, ...], dict[str, Any], Any], Any]

# Each op that has an operator and an in-place one: "add" stands for `__add__` and `__iadd__`.
_ARITHMETIC = {
    **{name: [name] for name in ("add", "sub", "mul", "pow")},
    **{"div": ["truediv", "div"], "floor_divide": ["floordiv"], "remainder": ["mod"]},
    **{f"bitwise_{name}": [name] for name in ("and", "or", "xor")},
    **{f"bitwise_{side}_shift": [f"{side[0]}shift"] for side in ("left", "right")},
}
IN_PLACE_OPERATORS = {f"{op}_": [f"__i{x}__" for x in names] for op, names in _ARITHMETIC.items()}
_OPERATORS = {
    **{op: [f"__{name}__" for name in names] for op, names in _ARITHMETIC.items()},
    **{name: [f"__{name}__"] for name in ("eq", "ne", "lt", "le", "gt", "ge", "matmul")},
    **IN_PLACE_OPERATORS,
    "bitwise_not": ["__invert__"],
}
# Torch turns these reflected operators into the op itself. The others, such as `__rsub__`, swap
# their arguments, and so are ops of their own.
for _op in ("add", "mul", "bitwise_and", "bitwise_or", "bitwise_xor"):
    _OPERATORS[_op].append(f"__r{_ARITHMETIC[_op][0]}__")
_OPERATOR_OPS = {operator: name for name, operators in _OPERATORS.items() for operator in operators}
# `x.where(condition, y)` is `torch.where(condition, x, y)`.
_DIFFERENT_METHODS = ("where", "polygamma")
# Methods that take a list of integers as separate arguments, with the fewest that count as a list.
_VARARGS = {
    **dict.fromkeys(("broadcast_to", "flip", "permute", "reshape", "tile"), 1),
    **dict.fromkeys(("count_nonzero", "squeeze", "dsplit", "hsplit", "vsplit"), 2),
}
# A callable that is in two of these namespaces takes its name from the first.
_NAMESPACES = {
    "torch.nn.functional": torch.nn.functional,
    "torch": torch,
    "torch.Tensor": Tensor,
    "torch.fft": torch.fft,
    "torch.linalg": torch.linalg,
    "torch.special": torch.special,
    "torch.sparse": torch.sparse,
    "torch.nn.init": torch.nn.init,
    "torch.autograd": torch.autograd,
}
_CALLABLES = (
    types.BuiltinFunctionType,
    types.FunctionType,
    types.GetSetDescriptorType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    property,
)
# These compare equal to `mm`, `hspmm` and `sspaddmm`, so they would take those functions' names.
_OLD_NAMES = ("spmm", "dsmm", "hsmm", "saddmm")


def op_name(func: Any) -> str:
    """The name that a user knows a torch callable by, such as "torch.nn.functional.linear"."""
    if _is_accessor(func):
        descriptor = func.__self__
        return op_name(descriptor) + ("" if func.__name__ == "__get__" else f".{func.__name__}")
    if home := _home(func):
        return ".".join(home)
    if _torch.custom_op_spellings(func):
        first, *others = _torch.schemas(func)
        overload = f".{first.overload_name}" if first.overload_name and not others else ""
        return f"torch.ops.{first.name.replace('::', '.')}{overload}"
    return qualified_name(func)


def qualified_name(value: Any) -> str:
    """A function's or class's module and name. Unlike a repr, it is the same in every process."""
    while isinstance(value, functools.partial):
        value = value.func
    named = value if hasattr(value, "__qualname__") else type(value)
    return ".".join(filter(None, [getattr(named, "__module__", None), named.__qualname__]))


def spellings(op: Any) -> tuple[Any, ...]:
    """Every callable that `__torch_function__` may see for `op`. The first is the main form."""
    if is_property(op):
        return (op.__get__,)
    home = _home(op)
    if home is None:
        return tuple(_torch.custom_op_spellings(op)) or (op,)
    name = _OPERATOR_OPS.get(home[1], home[1])
    function, method = vars(torch).get(name), getattr(Tensor, name, None)
    family = [function] if isinstance(function, _CALLABLES) else []
    if callable(method) and name not in _DIFFERENT_METHODS:
        family += [method, *(getattr(Tensor, operator) for operator in _OPERATORS.get(name, ()))]
    return tuple(dict.fromkeys(family)) if op in family else (op,)


def packer(spelling: Any) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """A function that turns a method's arguments into those of `torch.X`, which takes a list.

    For example, implementations see `x.permute(1, 0)` as `torch.permute(x, (1, 0))`.
    """
    namespace, name = _home(spelling) or ("", "")
    fewest = _VARARGS.get(name) if namespace == "torch.Tensor" else None

    def pack(args: tuple[Any, ...]) -> tuple[Any, ...]:
        loose = fewest and len(args) > fewest and not isinstance(args[1], tuple | list)
        return (args[0], args[1:]) if loose else args

    return pack


def is_property(op: Any) -> bool:
    return inspect.isgetsetdescriptor(op) or isinstance(op, property)


def _is_accessor(func: Any) -> bool:
    """Whether this is a property's `__get__` or `__set__`, which is what dispatch sees of it."""
    return inspect.ismethodwrapper(func) and is_property(func.__self__)


def _home(func: Any) -> tuple[str, str] | None:
    """The namespace and name of one of torch's own callables."""
    try:
        return _index().get(func)
    except TypeError:  # unhashable, so not one of torch's
        return None


@functools.cache
def _index() -> dict[Any, tuple[str, str]]:
    index: dict[Any, tuple[str, str]] = {}
    for prefix, namespace in _NAMESPACES.items():
        # Not getattr: torch imports submodules, and warns, when asked for some names.
        owners = (Tensor, _torch.TensorBase) if namespace is Tensor else (namespace,)
        for name, value in (item for owner in owners for item in vars(owner).items()):
            if not isinstance(value, _CALLABLES) or name in _OLD_NAMES:
                continue
            # An alias such as `__neg__` is the very same object as `neg`, and gives way to it.
            if value not in index or index[value][1] != name == getattr(value, "__name__", None):
                index[value] = (prefix, name)
    return index
