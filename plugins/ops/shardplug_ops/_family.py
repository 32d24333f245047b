"""A family of ops: a few rules, each with a table of names."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from shardplug import op_name, rules, sharded_op

Op = Callable[..., Any]
_F = TypeVar("_F", bound=Op)

# Below the default, so that any other plugin can take an op over.
PRIORITY = -100
_NAMESPACES = {
    "F": torch.nn.functional,
    "Tensor": torch.Tensor,
    "fft": torch.fft,
    "init": torch.nn.init,
    "linalg": torch.linalg,
    "nn": torch._C._nn,  # the kernels that torch.nn.functional calls
    "special": torch.special,
    "VF": torch._C._VariableFunctions,  # and those that torch.functional calls
    "aten": torch.ops.aten,
}


class Family:
    """Collects implementations.

    Names are separated by spaces: "abs F.gelu linalg.det". A bare name is `torch.X`, or else the
    method, and covers the op's other spellings. "abs[_]" is both `abs` and `abs_`. Names that
    this release of torch lacks are skipped. The functions that it `serves` must take tensors that
    several axes cut.
    """

    def __init__(self) -> None:
        self.implementations: list[Op] = []

    def rule(self, rule: Op, names: str, *args: Any, **options: Any) -> None:
        """Apply one of `shardplug.rules` to each op."""
        self.implementations += [
            rule(op, *args, priority=PRIORITY, **options) for op in _find(names)
        ]

    def describes(self, names: str, dims: Any = None, **options: Any) -> Callable[[_F], _F]:
        """Register the decorated function as the ops' `describe` for `rules.labelled`.

        Planning reads it too, unless there are other `dims`.
        """

        def register(describe: _F) -> _F:
            start = len(self.implementations)
            self.rule(rules.labelled, names, _declining(describe, None), **options)
            for each in self.implementations[start:] if dims else ():
                vars(each)["dims"] = dims
            return describe

        return register

    def serves(
        self, names: str, otherwise: Op | None = None, dims: Any = None
    ) -> Callable[[_F], _F]:
        """Make the function the ops' implementation. It takes the op, then the op's arguments.

        `otherwise` is a rule for the calls that the function declines. Planning reads that rule,
        or else `dims`, which is as in `Implementation.dims` but also takes the op first.
        """

        def register(function: _F) -> _F:
            self.implementations += [
                _implementation(op, function, otherwise and otherwise(op), dims)
                for op in _find(names)
            ]
            return function

        return register


def is_in_place(op: Op) -> bool:
    """Whether this is the form of an op that writes its first argument, such as `tril_`."""
    return op_name(op).endswith("_")


def is_autocast(x: Tensor) -> bool:
    """Whether autocast is on for the device of `x`."""
    return torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(
        x.device.type
    )


def written_back(op: Op, input: Tensor, result: Tensor) -> Tensor:
    """Return a result that was computed out of place, or copy it to `input` if `op` is in place."""
    return input.copy_(result) if is_in_place(op) else result


def _find(names: str) -> list[Op]:
    words = re.sub(r"(\S+)\[_\]", r"\1 \1_", names).split()
    return [op for op in dict.fromkeys(map(_look_up, words)) if op is not None]


def _look_up(name: str) -> Any:
    prefix, _, name = name.rpartition(".")
    if prefix:
        return getattr(_NAMESPACES[prefix], name, None)
    function = vars(torch).get(name)
    return function if inspect.isroutine(function) else getattr(torch.Tensor, name, None)


def _implementation(op: Op, function: Op, otherwise: Op | None, dims: Any) -> Op:
    attempt = _declining(functools.partial(function, op), NotImplemented)

    def call(types: Any, args: Any, kwargs: Any, process_group: Any) -> Any:
        result = attempt(*args, **kwargs)
        if result is NotImplemented and otherwise:
            return otherwise(types, args, kwargs, process_group)
        return result

    call.__qualname__, call.__module__ = function.__qualname__, function.__module__
    dims = functools.partial(dims, op) if callable(dims) else dims
    vars(call)["dims"] = dims or getattr(otherwise, "dims", None)
    return sharded_op(op, priority=PRIORITY, mesh=True)(call)


def _declining(function: Op, refusal: Any) -> Op:
    """Wrap `function` to return `refusal` for a call that does not fit its parameters."""

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except TypeError:
            if _binds(function, args, kwargs):
                raise
            return refusal

    return call


def _binds(function: Op, args: Any, kwargs: Any) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True
