"""Closes the paths on which a plain tensor takes in a value without asking the value's class.

Torch dispatches these on the plain tensor alone, or not at all, so they would get a shard or one
term of a sum. A call that copies gets the whole value, as `copy_` does. One that shares memory
gives a sharded alias, or raises.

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
from shardplug._tensor import attributes, memory
from shardplug._tensor.calls import map_tensors, tensors_in
from shardplug._tensor.guards import GuardedTensor, guard_views
from shardplug._tensor.partial import PartialTensor
from shardplug._tensor.sharded import ShardedTensor, full_tensor
from shardplug._tensor.sums import reduced

_OURS = ShardedTensor, PartialTensor
_Base = _torch.TensorBase
_register_hook = Tensor.register_hook


def _is_ours(value: Any) -> bool:
    return isinstance(value, _OURS) and _torch.dispatching()


def _whole(value: Any) -> Any:
    return full_tensor(value) if _is_ours(value) else value


def _aliasing(make: Callable[[Tensor], Tensor], x: Any) -> Tensor:
    """`make(x)` is an alias of the local tensor. Give it the class of `x`."""
    alias = attributes.aliasing(make)(x)
    return guard_views(alias, x) if isinstance(x, GuardedTensor) else alias


class _Descriptor(staticmethod):  # type: ignore[type-arg]
    """An attribute of `Tensor`. Read from the class, it is still torch's own, which modes know.

    The compiler looks into the class's dict. It unwraps a staticmethod, and takes an attribute that
    differs from torch's for a subclass's override.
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


class _Unheard(_Method):
    """A method of which no mode hears, so it can also be wrapped as `Tensor.method(x)`."""

    def __get__(self, x: Any, cls: Any = None) -> Any:
        return self if x is None else super().__get__(x)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(*args, **kwargs)

    def __reduce__(self) -> Any:
        return getattr, (Tensor, self._own.__name__)


class _Assigned(_Descriptor):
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


@functools.wraps(_register_hook)
def _hook(self: Tensor, hook: Callable[[Tensor], Any]) -> Any:
    if isinstance(self, _OURS):
        return _register_hook(self, hook)
    return _register_hook(self, functools.wraps(hook)(lambda grad: _whole(hook(grad))))


def _variable(cls: type, *args: Any, **kwargs: Any) -> Any:
    """`torch.autograd.Variable(x)`, which is a new leaf in the memory of `x`."""
    make = functools.partial(type.__call__, cls)
    if _is_ours(data := args[0] if args else kwargs.get("data")):
        kwargs.pop("data", None)
        return _aliasing(lambda x: make(x, *args[1:], **kwargs), data)
    return make(*args, **kwargs)


def _gathering(func: Any) -> Any:
    def gathering(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        return func(map_tensors(_whole, tensors), *args, **kwargs)

    return functools.wraps(func)(gathering)


def _refusing(what: str, remedy: str = "Pass it full_tensor(x)") -> Callable[[Any], Any]:
    """Wrap a function that would keep its argument's memory. A sum is taken, and then is plain."""

    def wrap(func: Any) -> Any:
        @functools.wraps(func)
        def refusing(*args: Any, **kwargs: Any) -> Any:
            ours = list(filter(_is_ours, tensors_in((args, kwargs))))
            if any(isinstance(x, ShardedTensor) for x in ours):
                # Not an UnsupportedOpError, which nested tensors would catch.
                raise TypeError(f"{what} would see only this rank's part of a tensor. {remedy}")
            if ours:
                args, kwargs = reduced((args, kwargs))
            return func(*args, **kwargs)

        return refusing

    return wrap


def _wrap_dtensor(api: Any) -> None:
    """Wrap the first step of `DTensor.from_local`."""
    wrap = _refusing("DTensor", "Convert it with shardplug.to_dtensor(x), or pass full_tensor(x)")
    api._FromTorchTensor.forward = staticmethod(wrap(api._FromTorchTensor.forward))


def _wrap_jagged(ops: Any) -> None:
    _torch.wrap_function(ops, "jagged_torch_function", _refusing("a jagged nested tensor"))


def _show_torchs_own(builder: Any) -> None:
    """The compiler traces a tensor's attribute only if it finds torch's own descriptor."""
    build = builder.VariableBuilder.__call__

    def unwrapping(self: Any, value: Any) -> Any:
        return build(self, value._own if type(value) in (_Method, _Unheard) else value)

    builder.VariableBuilder.__call__ = unwrapping


def _show_attributes(variables: Any) -> None:
    variables.all_tensor_attrs.update({name: getattr(_Base, name) for name in _WRAPPED})


def _show_setters(builtin: Any) -> None:
    """Assigning these writes to memory, which the compiler must not take for storing a value."""
    is_torchs = builtin.is_tensor_getset_descriptor
    builtin.is_tensor_getset_descriptor = lambda name: name in ("real", "imag") or is_torchs(name)


_WRAPPED = {
    **{name: _Assigned(name, _assign) for name in ("data", "grad", "_grad")},
    **{name: _Assigned(name, _assign_part) for name in ("real", "imag")},
    "new": _Method("new", _new),
    "new_tensor": _Method("new_tensor", _new_tensor),
    "set_": _Unheard("set_", _set),
}


def install() -> None:
    """Wrap torch's methods."""
    memory.install()
    for name, descriptor in _WRAPPED.items():
        setattr(Tensor, name, descriptor)
    Tensor.register_hook = _hook  # type: ignore[method-assign]
    attributes.answer_alike(_hook, _register_hook)
    _torch.wrap_seeds(_whole)
    VariableMeta.__call__ = _variable  # type: ignore[assignment, method-assign]
    _torch.wrap_function(vars(torch.nested)["_nested"], "nested_tensor", _gathering)
    _torch.wrap_function(dlpack, "to_dlpack", _refusing("to_dlpack"))
    vars(torch)["to_dlpack"] = wrapper = dlpack.to_dlpack
    wrapper.__module__, wrapper.__qualname__ = dlpack.__name__, "to_dlpack"  # where pickle looks
    _torch.when_imported("torch.nested._internal.ops", _wrap_jagged)
    _torch.when_imported("torch.distributed.tensor._api", _wrap_dtensor)
    _torch.when_imported("torch._dynamo.variables.builder", _show_torchs_own)
    _torch.when_imported("torch._dynamo.variables.tensor", _show_attributes)
    _torch.when_imported("torch._dynamo.variables.builtin", _show_setters)
