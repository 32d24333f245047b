"""Whether dispatch can ever see a callable, so that an implementation of it could run."""

import contextlib
import dis
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardplug import _torch
from shardplug._plugins.schemas import overloads
from shardplug._plugins.spellings import is_property

# ShardedTensor answers these itself, ahead of dispatch.
NEVER_DISPATCHED = ("device", "dim", "dtype", "is_sparse", "ndim", "requires_grad", "shape", "size")
_REMEDY = "Make it an op with torch.library.custom_op, or with torch.overrides.wrap_torch_function"


def is_op(op: Any) -> bool:
    """Whether this is the kind of object that can be an op."""
    kind_is_wrong = inspect.isclass(op) or isinstance(op, nn.Module) or type(op).__hash__ is None
    return (callable(op) and not kind_is_wrong) or is_property(op)


def why_unreachable(op: Any) -> str | None:
    """Why no call of `op` would ever reach an implementation, or None if one may."""
    if not is_op(op):
        return "the op must be a torch function, a Tensor method or property, or a custom op"
    owner, name = getattr(op, "__self__", None), getattr(op, "__name__", "")
    is_tensors_own = op is getattr(Tensor, name, None)
    if is_tensors_own and name in NEVER_DISPATCHED:
        return "a sharded tensor answers this itself, so no implementation would ever run"
    if inspect.isclass(owner) and issubclass(owner, torch.autograd.Function):
        return (
            "torch does not dispatch an autograd.Function, so no implementation would ever run. "
            f"Its forward and backward get the sharded tensors as they are. {_REMEDY}"
        )
    if isinstance(owner, Tensor):
        return f"this method is bound to one tensor. Give torch.Tensor.{name}"
    if is_property(op) or is_property(owner) or is_tensors_own or _is_tensor_method(op):
        return None
    if _torch.is_library_op(op) or (inspect.isbuiltin(op) and _is_in_torch(op)):
        return (
            "it takes no tensor, so no implementation would ever run" if _is_factory(op) else None
        )
    if _may_dispatch_itself(op) or _was_removed(op):
        return None
    return f"it never calls __torch_function__, so no implementation would ever run. {_REMEDY}"


def _is_tensor_method(op: Any) -> bool:
    return getattr(op, "__objclass__", None) is _torch.TensorBase


def _is_in_torch(op: Any) -> bool:
    # The functions of `torch._C._VariableFunctions` have no module of their own.
    return (op.__module__ or "torch").partition(".")[0] == "torch"


def _was_removed(op: Any) -> bool:
    """Whether torch has left a function that only raises. A plugin may serve older releases too."""
    if not (inspect.isfunction(op) and _is_in_torch(op)):
        return False
    return not any(step.opname.startswith("RETURN") for step in dis.get_instructions(op))


def _is_factory(op: Any) -> bool:
    """Whether the op's schemas show that it takes no tensor, other than as `out`."""
    # A builtin may take more in Python than its schemas say, unless torch lists it as ignored.
    if not (_torch.is_library_op(op) or op in torch.overrides.get_ignored_functions()):
        return False
    inputs = [p for each in overloads(op) for p in each if not p.is_out]
    return bool(overloads(op)) and not any("Tensor" in p.type for p in inputs)


def _may_dispatch_itself(op: Any) -> bool:
    """Whether Python code may hand `op` to `__torch_function__`. It answers yes when in doubt."""
    body = getattr(op, "__func__", op) if inspect.isroutine(op) else type(op).__call__
    if not inspect.isfunction(body):
        return False
    if any("torch_function" in name for name in _names(body.__code__)):
        return True
    if body is not op:  # an object can pass itself to any helper
        return bool(body.__code__.co_names)
    bound = getattr(sys.modules.get(op.__module__), op.__qualname__, op)
    if getattr(bound, "__wrapped__", None) is op:  # its decorator may dispatch for it
        return True
    # To dispatch for it, a helper has to be given the function, or to look it up by name.
    seen, waiting = {op}, [op]
    for function in waiting:
        names, captured = set(_names(function.__code__)), list(_captured(function))
        if op.__name__ in names or any(value is op for value in captured):
            return True
        for value in (*captured, *map(function.__globals__.get, names)):
            if inspect.isfunction(value) and value not in seen:
                seen.add(value)
                waiting.append(value)
    return False


def _names(code: Any) -> Iterator[str]:
    """The globals and attributes that code reads, along with the functions defined inside it."""
    yield from code.co_names + code.co_freevars
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names(inner)


def _captured(function: Any) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the variable has no value yet
            yield cell.cell_contents
