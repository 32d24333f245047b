"""What the core answers itself: attributes, `repr`, copying and autograd's entry points.

None of these communicates, except `is_set_to` and the assignment of a value or gradient.
"""

import copy
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from shardplug import _torch
from shardplug._layout.caches import cached
from shardplug._layout.layout import Layout
from shardplug._plugins.spellings import op_name
from shardplug._tensor import autograd, memory, partial
from shardplug._tensor.calls import map_tensors, tensors_in
from shardplug._tensor.partial import PartialTensor
from shardplug._tensor.rewrites import with_sums
from shardplug._tensor.sharded import ShardedTensor, full_tensor, pending_groups, tag, to_local
from shardplug._torch import as_local
from shardplug.errors import UnsupportedOpError

Handler = Callable[..., Any]
_T: Any = Tensor

# The local tensor gives the right answer to these.
_LOCAL = {
    *(_T.element_size, _T.get_device, torch.get_device, _T.is_signed, torch.is_signed),
    *(_T.is_floating_point, torch.is_floating_point, _T.is_complex, torch.is_complex),
    *(_T.is_conj, torch.is_conj, _T.is_neg, torch.is_neg, _T.is_inference, torch.is_inference),
    *(_T.is_pinned, _T.is_shared, _T.share_memory_, _T.record_stream, _T.__dir__),
    *(_T.untyped_storage, _T.storage, _T.storage_offset, _T.__dlpack_device__),
    *(_T.retain_grad, _T.register_post_accumulate_grad_hook),
    _T.requires_grad_,
    *_torch.LOCAL_FACTS,
}
# These need the whole tensor's shape or strides, which a meta tensor supplies.
_GLOBAL = {
    *(_T.numel, torch.numel, _T.nelement, _T.nbytes.__get__, _T.__len__, _T.ndimension),
    *(_T.stride, _T.is_contiguous, _T.dim_order, _T.is_same_size, torch.is_same_size),
    *(_T.shape.__get__, _T.size, _T.dim, _T.ndim.__get__, torch.result_type),
}
# Properties that compute a tensor are ops, which plugins serve.
_COMPUTED = {"T", "mT", "H", "mH", "real", "imag"}
_WITHOUT_VALUES = {_T.__repr__, _T.__format__, _T._base.__get__, _T.grad.__get__, _T.register_hook}


def handler_for(func: Any) -> Handler | None:
    """The core's own answer to a call, if it has one."""
    if func in _SPECIAL:
        return _SPECIAL[func]
    if func in _GLOBAL:
        return _globally(func)
    is_property = getattr(func, "__name__", "") in ("__get__", "__set__", "__delete__")
    if func in _LOCAL or (is_property and getattr(func.__self__, "__name__", "") not in _COMPUTED):
        return locally(func)
    return None


def needs_no_values(func: Any) -> bool:
    """Whether the core answers a call without reading values, so that a sum may stay pending."""
    return func in _WITHOUT_VALUES if func in _SPECIAL else handler_for(func) is not None


def answer_alike(wrapper: Any, func: Any) -> None:
    """Handle a wrapper, which has taken `func`'s place in torch, as `func` is handled."""
    _SPECIAL[wrapper] = _SPECIAL[func]


def locally(func: Handler) -> Handler:
    """Wrap `func` to run with dispatch off, so that it sees local tensors."""

    def handler(*args: Any, **kwargs: Any) -> Any:
        with as_local():
            return func(*args, **kwargs)

    return handler


_meta = cached(Layout.meta)  # making a meta tensor costs more than reading its attribute


def _globally(func: Handler) -> Handler:
    def whole(x: Any) -> Any:
        return _meta(x._layout, x.dtype) if isinstance(x, ShardedTensor) else x

    return locally(lambda *args, **kwargs: func(*map(whole, args), **map_tensors(whole, kwargs)))


def aliasing(get: Handler) -> Handler:
    """Wrap `get`, which returns an alias of a tensor, so that the alias keeps its class."""

    def handler(input: Tensor) -> Tensor:
        with as_local():
            if isinstance(input, ShardedTensor):
                return tag(get(input), input._layout)
            assert isinstance(input, PartialTensor)
            return partial.tag(get(input), input._sum)

    return handler


def _detach_in_place(input: Tensor) -> Tensor:
    with as_local():
        # Torch refuses to detach a view in place, but only a view of a sharded tensor is one in
        # the dense program too.
        if type(input._base) is Tensor:
            _torch.swap_contents(input, input.detach())
        return input.detach_()


def _base(x: Tensor) -> Tensor | None:
    with as_local():
        return x._base if isinstance(x._base, ShardedTensor | PartialTensor) else None


def _repr(x: Tensor, *, tensor_contents: object = None) -> str:
    with as_local():
        extra = f", dtype={x.dtype}, device='{x.device}'" + ", requires_grad=True" * x.requires_grad
        if isinstance(x, ShardedTensor):
            return f"ShardedTensor({x._layout}{', pending' * bool(pending_groups(x))}{extra})"
        assert isinstance(x, PartialTensor)
        return f"PartialTensor({list(x.shape)}, pending{extra})" if x.is_pending else repr(x.data)


def _format(x: Tensor, spec: str) -> str:
    known = isinstance(x, PartialTensor) and not x.is_pending
    return format(full_tensor(x), spec) if spec or known else _repr(x)


def _set_requires_grad(x: Tensor, value: bool) -> None:
    # The dense program may have a leaf here, as with an input that `parallelize` has cut.
    if x.is_leaf or value is not True:
        x.requires_grad = value


def _deepcopy(x: Tensor, memo: dict[int, Any]) -> Tensor:
    if not isinstance(x, ShardedTensor):
        return copy.deepcopy(full_tensor(x), memo)
    if not x.is_leaf:
        raise RuntimeError("only graph leaves support deepcopy; use clone() or detach()")
    new = tag(to_local(x.detach(), x._layout).clone(), x._layout.fresh)
    memo[id(x)] = new.requires_grad_(x.requires_grad)
    ours = ("_layout", "_guard", "_engines_gradient")
    state = {key: value for key, value in vars(x).items() if key not in ours}
    vars(new).update(copy.deepcopy(state, memo))
    # As in dense torch, a copy of a parameter starts with no gradient.
    if x.grad is not None and not isinstance(x, torch.nn.Parameter):
        new.grad = copy.deepcopy(x.grad, memo)
    return new


def _refuse_export(x: Tensor, *args: Any, **kwargs: Any) -> NoReturn:
    raise TypeError(
        f"a {type(x).__name__} cannot be pickled or give out its memory, since this process holds "
        "only part of it. Use shardplug.save(state, path) for a checkpoint, full_tensor(x) for the "
        "whole, or x.local_tensor() for this rank's part"
    )


def _whole_only(func: Handler, reason: str) -> Handler:
    """Refuse `func` on a sharded tensor. The fallback would change only its gathered copy."""

    def handler(*args: Any, **kwargs: Any) -> Any:
        if any(isinstance(x, ShardedTensor) for x in tensors_in((args, kwargs))):
            raise UnsupportedOpError(
                f"cannot call {op_name(func)} on a sharded tensor, since {reason}. "
                "Call it on full_tensor(x), and shard the result"
            )
        return with_sums(func, (PartialTensor,), args, kwargs)

    return handler


def _no_attribute(x: Tensor) -> NoReturn:
    raise AttributeError(f"a {type(x).__name__} has no array interface")


_SPECIAL: dict[Any, Handler] = {
    _T.detach: aliasing(_T.detach),
    torch.detach: aliasing(_T.detach),
    _T.detach_: _detach_in_place,
    torch.detach_: _detach_in_place,
    _T.data.__get__: aliasing(_T.data.__get__),
    _T.data.__set__: memory.set_data,
    _T.requires_grad.__set__: locally(_set_requires_grad),
    _T.resize_as_: memory.resize_as,
    torch.resize_as_: memory.resize_as,
    _T.is_set_to: memory.is_set_to,
    _T._base.__get__: _base,
    _T.__repr__: _repr,
    _T.__format__: _format,
    _T.__deepcopy__: _deepcopy,
    _T.__reduce_ex__: _refuse_export,
    _T.__dlpack__: _refuse_export,
    # With the global shape beside it, a reader such as safetensors would run past the shard.
    _T.data_ptr: _refuse_export,
    _T.__cuda_array_interface__.__get__: _no_attribute,
    _T.grad.__get__: autograd.get_grad,
    _T.grad.__set__: autograd.set_grad,
    _T.grad.__delete__: lambda x: autograd.set_grad(x, None),
    _T.register_hook: autograd.register_hook,
    _T.backward: autograd.tensor_backward,
    torch.autograd.backward: autograd.backward,
    torch.autograd.grad: autograd.grad,
}
if hasattr(_T, "const_data_ptr"):
    _SPECIAL[_T.const_data_ptr] = _refuse_export


def _with_overloads(*packets: Any) -> list[Any]:
    return [op for p in packets for op in (p, *(getattr(p, name) for name in p.overloads()))]


_aten = torch.ops.aten
_WHOLE_ONLY = {
    "no rank has all of its memory": [
        *(_T.as_strided_, torch.as_strided_),
        *_with_overloads(_aten.as_strided_, _aten.set_, _aten.set_data),
    ],
    "it cannot be pickled or unpickled": [_T.__setstate__],
    # Later releases of torch have no named tensors.
    "its dims cannot have names": [_T.rename_, _T.names.__set__] if hasattr(_T, "names") else [],
}
_SPECIAL |= {f: _whole_only(f, reason) for reason, funcs in _WHOLE_ONLY.items() for f in funcs}
