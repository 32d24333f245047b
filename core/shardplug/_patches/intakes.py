"""Wraps the calls that hand data to a plain tensor without dispatch, such as `plain.data = x`.

Torch does not call the `__torch_function__` of `x` in these, so they would get this rank's shard,
or its term of a sum. A call that copies now gets the whole value, as `copy_` does. One that shares
memory gives a sharded alias, or raises.

`torch.tensor`, `as_tensor` and `asarray` are left alone. Function modes, `torch.device` among them,
and the compilers know these by identity, so a wrapper would change plain programs.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.variable import VariableMeta
from torch.compiler import is_compiling
from torch.utils import dlpack

from shardplug import _torch
from shardplug._patches.wrapping import wrap
from shardplug._tensor import attributes, memory
from shardplug._tensor.calls import map_tensors, tensors_in
from shardplug._tensor.guards import GuardedTensor, guard_views
from shardplug._tensor.partial import PartialTensor, reduced
from shardplug._tensor.sharded import ShardedTensor, full_tensor

_OURS = ShardedTensor, PartialTensor
_Base = _torch.TensorBase


def _is_ours(value: Any) -> bool:
    return isinstance(value, _OURS) and _torch.dispatching()


def _whole(value: Any) -> Any:
    return full_tensor(value) if _is_ours(value) else value


def _aliasing(make: Callable[[Tensor], Tensor], x: Any) -> Tensor:
    """Call `make`, which returns an alias of the local tensor, and give that the class of `x`."""
    alias = attributes.aliasing(make)(x)
    return guard_views(alias, x) if isinstance(x, GuardedTensor) else alias


class _Descriptor(staticmethod):  # type: ignore[type-arg]
    """Replaces one of `Tensor`'s built-in attributes, but only as it is read from an instance.

    `Tensor.name` is still torch's own object, because function modes know it by identity. The
    compiler looks into the class's dict, and takes anything unequal to torch's own for an override.
    So this compares equal to the original, and is a staticmethod, which the compiler unwraps.
    """

    def __init__(self, name: str, wrapper: Callable[..., Any]) -> None:
        self._own, self._wrapper = getattr(_Base, name), wrapper
        self._read = self._own.__get__
        super().__init__(self._own)
        self.__qualname__ = f"Tensor.{name}"  # by which a pickled graph finds it

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._own

    def __hash__(self) -> int:
        return hash(self._own)


class _Method(_Descriptor):
    def __get__(self, x: Any, cls: Any = None) -> Any:
        if not isinstance(x, Tensor):  # torch 2.11's compiler passes the class
            return self._own
        # That compiler also knows a method only if it is torch's own.
        return self._read(x) if is_compiling() else types.MethodType(self._wrapper, x)


class _UnboundToo(_Method):
    """A method that never reaches function modes, so `Tensor.method(x)` can be wrapped too."""

    def __get__(self, x: Any, cls: Any = None) -> Any:
        return self if x is None else super().__get__(x)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(*args, **kwargs)

    def __reduce__(self) -> Any:
        return getattr, (Tensor, self._own.__name__)


class _Assigned(_Descriptor):
    """A property whose setter is wrapped."""

    def __get__(self, x: Any, cls: Any = None) -> Any:
        return self._read(x, cls) if isinstance(x, Tensor) else self._own

    def __set__(self, x: Tensor, value: Any) -> None:
        self._wrapper(self._own, x, value)

    def __delete__(self, x: Tensor) -> None:
        self._own.__delete__(x)


def _assign(own: Any, x: Tensor, value: Any) -> None:
    own.__set__(x, value if isinstance(x, _OURS) else _whole(value))


def _assign_part(own: Any, x: Tensor, value: Any) -> None:
    """Write the real or imaginary part, which torch does without asking either class."""
    if _is_ours(x):
        part = own.__get__(x)
        part.copy_(value if isinstance(value, Tensor) else part.new_tensor(value))
    else:
        own.__set__(x, _whole(value))


@functools.wraps(_Base.new)
def _new(self: Tensor, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and _is_ours(args[0]):
        return _aliasing(functools.partial(_Base.new, self, **kwargs), args[0])
    return _Base.new(self, *args, **kwargs)


@functools.wraps(_Base.new_tensor)
def _new_tensor(self: Tensor, data: Any, *args: Any, **kwargs: Any) -> Any:
    return _Base.new_tensor(self, _whole(data), *args, **kwargs)


@functools.wraps(_Base.set_)
def _set(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if _is_ours(self) or any(map(_is_ours, (*args, *kwargs.values()))):
        return memory.set_(self, *args, **kwargs)
    return _Base.set_(self, *args, **kwargs)


def _register_hook(register: Any, self: Tensor, hook: Callable[[Tensor], Any]) -> Any:
    """A hook on a plain tensor may return a sharded gradient, which is then gathered."""
    if isinstance(self, _OURS):
        return register(self, hook)
    return register(self, functools.wraps(hook)(lambda grad: _whole(hook(grad))))


def _make_grads(make: Any, outputs: Any, grads: Any, *args: Any, **kwargs: Any) -> Any:
    """Gather the gradients that `backward` and `autograd.grad` are given for plain outputs."""
    return make(outputs, tuple(map(_whole, grads)), *args, **kwargs)


def _variable(cls: type, *args: Any, **kwargs: Any) -> Any:
    """`torch.autograd.Variable(x)`, which is a new leaf in the memory of `x`."""
    make = functools.partial(type.__call__, cls)
    if _is_ours(data := args[0] if args else kwargs.get("data")):
        kwargs.pop("data", None)
        return _aliasing(lambda x: make(x, *args[1:], **kwargs), data)
    return make(*args, **kwargs)


def _nested_tensor(make: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    return make(map_tensors(_whole, tensors), *args, **kwargs)


def _refusing(what: str, remedy: str = "Pass it full_tensor(x)") -> Callable[..., Any]:
    """Make the wrapper of a function that would keep its argument's memory."""

    def refusing(func: Any, /, *args: Any, **kwargs: Any) -> Any:
        ours = list(filter(_is_ours, tensors_in((args, kwargs))))
        if any(isinstance(x, ShardedTensor) for x in ours):
            # Not an UnsupportedOpError, which nested tensors would catch.
            raise TypeError(f"{what} would see only this rank's part of a tensor. {remedy}")
        if ours:  # a partial tensor is plain once it is reduced
            args, kwargs = reduced((args, kwargs))
        return func(*args, **kwargs)

    return refusing


def _wrap_dtensor(api: Any) -> None:
    """Wrap the first step of `DTensor.from_local`."""
    remedy = "Convert it with shardplug.to_dtensor(x), or pass full_tensor(x)"
    wrap(api._FromTorchTensor, "forward", _refusing("DTensor", remedy))


def _wrap_jagged(ops: Any) -> None:
    wrap(ops, "jagged_torch_function", _refusing("a jagged nested tensor"))


def _hide_from_compiler(dynamo: Any) -> None:
    """Show the compiler torch's own descriptors, since it traces no others."""

    def build(original: Any, self: Any, value: Any) -> Any:
        return original(self, value._own if type(value) in (_Method, _UnboundToo) else value)

    def is_descriptor(original: Any, name: str) -> bool:
        # Assigning these writes to memory, which the compiler must not take for storing a value.
        return name in ("real", "imag") or original(name)

    variables = dynamo.variables
    wrap(variables.builder.VariableBuilder, "__call__", build)
    wrap(variables.builtin, "is_tensor_getset_descriptor", is_descriptor)
    variables.tensor.all_tensor_attrs.update({name: getattr(_Base, name) for name in _WRAPPED})


_WRAPPED = {
    **{name: _Assigned(name, _assign) for name in ("data", "grad", "_grad")},
    **{name: _Assigned(name, _assign_part) for name in ("real", "imag")},
    "new": _Method("new", _new),
    "new_tensor": _Method("new_tensor", _new_tensor),
    "set_": _UnboundToo("set_", _set),
}


def install() -> None:
    """Wrap torch's methods."""
    memory.install()
    for name, descriptor in _WRAPPED.items():
        setattr(Tensor, name, descriptor)
    register_hook = wrap(Tensor, "register_hook", _register_hook)
    attributes.answer_alike(register_hook, register_hook.__wrapped__)
    VariableMeta.__call__ = _variable  # type: ignore[assignment, method-assign]
    wrap(torch.autograd, "_make_grads", _make_grads)
    wrap(vars(torch.nested)["_nested"], "nested_tensor", _nested_tensor)
    vars(torch)["to_dlpack"] = wrapper = wrap(dlpack, "to_dlpack", _refusing("to_dlpack"))
    wrapper.__module__, wrapper.__qualname__ = dlpack.__name__, "to_dlpack"  # where pickle looks
    _torch.when_imported("torch.nested._internal.ops", _wrap_jagged)
    _torch.when_imported("torch.distributed.tensor._api", _wrap_dtensor)
    _torch.when_imported("torch._dynamo", _hide_from_compiler)
