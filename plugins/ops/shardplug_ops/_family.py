"""A family of ops: a few rules, each with a table of names."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from shardplug import rules, sharded_op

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
    method, and covers the op's other spellings. "abs[_]" is both `abs` and `abs_`.
    """

    def __init__(self) -> None:
        self.implementations: list[Op] = []
        self.missing: list[str] = []
        """Names that this release of torch lacks."""

    def rule(self, rule: Op, names: str, *args: Any, **options: Any) -> None:
        """Apply one of `shardplug.rules` to each op."""
        self.implementations += [
            rule(op, *args, priority=PRIORITY, **options) for op in self._find(names)
        ]

    def describes(self, names: str, **options: Any) -> Callable[[_F], _F]:
        """Make the function the ops' description, as `rules.labelled` takes it."""

        def register(describe: _F) -> _F:
            self.rule(rules.labelled, names, _declining(describe), **options)
            return describe

        return register

    def serves(self, names: str, otherwise: Op | None = None) -> Callable[[_F], _F]:
        """Make the function the ops' implementation. It takes the op, then the op's arguments.

        `otherwise` is a rule for the calls that the function declines.
        """

        def register(function: _F) -> _F:
            self.implementations += [
                _implementation(op, function, otherwise and otherwise(op))
                for op in self._find(names)
            ]
            return function

        return register

    def _find(self, names: str) -> list[Op]:
        ops = []
        for word in names.split():
            stem = word.removesuffix("[_]")
            for name in (word,) if stem == word else (stem, f"{stem}_"):
                if (op := _look_up(name)) is None:
                    self.missing.append(name)
                else:
                    ops.append(op)
        return list(dict.fromkeys(ops))


def _look_up(name: str) -> Any:
    prefix, _, name = name.rpartition(".")
    if prefix:
        return getattr(_NAMESPACES[prefix], name, None)
    function = vars(torch).get(name)
    return function if inspect.isroutine(function) else getattr(torch.Tensor, name, None)


def _implementation(op: Op, function: Op, otherwise: Op | None) -> Op:
    def call(types: Any, args: Any, kwargs: Any, process_group: Any) -> Any:
        try:
            result = function(op, *args, **kwargs)
        except TypeError:
            if _binds(function, (op, *args), kwargs):
                raise
            result = NotImplemented
        if result is NotImplemented and otherwise:
            return otherwise(types, args, kwargs, process_group)
        return result

    call.__qualname__, call.__module__ = function.__qualname__, function.__module__
    return sharded_op(op, priority=PRIORITY)(call)


def _declining(describe: Op) -> Op:
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return describe(*args, **kwargs)
        except TypeError:
            if _binds(describe, args, kwargs):
                raise
            return None

    return call


def _binds(function: Op, args: Any, kwargs: Any) -> bool:
    """False for an overload that the function does not cover, which is left to the fallback."""
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True
