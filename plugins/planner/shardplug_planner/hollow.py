"""Runs torch code without computing its large tensors, and copies a model without its weights."""

import copy
import mmap
import sys
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from shardplug.rules import map_tensors, replace_tensors, tensors_in, written

aten = torch.ops.aten

# The most elements that are computed. Integers steer a model, and floats hardly ever do.
_MOST_FLOATS, _MOST_INTEGERS = 2**12, 2**22
# Without this flag, Linux refuses to map more than the machine's memory.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
# These give zeros at any size. `empty` would give other values in each run, and the kernel of
# `grouped_mm` refuses the strides of small matrices.
_NEVER_COMPUTED = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}
_NEVER_COMPUTED |= {aten._grouped_mm}

#: For an op and the forms of its arguments, its result on the meta device. None if it needs values.
_meta_results: dict[Any, Any] = {}


class HollowMode(TorchDispatchMode):
    """Runs torch code on the CPU without computing its large tensors, forward or backward.

    An op with a large operand or result gives *hollow* tensors. They have the right shape, strides
    and dtype and read as zeros, but their pages are never written, so they take no memory. Small
    tensors are computed. So code that looks at a mask, a position or an expert's id runs as it is,
    and torch picks its fused attention. On the meta device it would do neither.
    """

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing here is compiled, and the guard would be paid on every op

    @staticmethod
    def is_large(x: Tensor) -> bool:
        """Whether a tensor has too many elements to be computed."""
        return x.numel() > (_MOST_FLOATS if x.is_floating_point() else _MOST_INTEGERS)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = list(tensors_in((args, kwargs)))
        if _needs_no_help(op, inputs, kwargs):
            return op(*args, **kwargs)
        is_large, schema = any(map(self.is_large, inputs)), op._schema
        if schema.is_mutable and all(each.alias_info for each in schema.returns):
            targets = written(op, args, kwargs)
            # A small part of an expanded weight has no memory to write to either.
            if not is_large and all(0 not in x.stride() for x in targets):
                return op(*args, **kwargs)
            results = tuple(targets[: len(schema.returns)])
            return results[0] if len(results) == 1 else results or None
        blanks = _on_meta(op, args, kwargs)
        outputs = list(tensors_in(blanks))
        skips = is_large or op.overloadpacket in _NEVER_COMPUTED or any(map(self.is_large, outputs))
        return map_tensors(_zeros_like, blanks) if outputs and skips else op(*args, **kwargs)


def _needs_no_help(op: Any, inputs: list[Tensor], kwargs: dict[str, Any]) -> bool:
    """Whether an op only makes a view, or has tensors of a kind that cannot be hollow."""
    if op.is_view or op is aten._unsafe_view.default or torch.Tag.inplace_view in op.tags:
        return True
    if str(kwargs.get("device")) == "meta" or kwargs.get("layout") not in (None, torch.strided):
        return True
    return any(x.is_meta or x.is_nested or x.layout is not torch.strided for x in inputs)


def _on_meta(op: Any, args: Any, kwargs: Any) -> Any:
    """An op's result as meta tensors, or None if only the real kernel can tell its shape."""
    key = op, _form(args), _form([*kwargs.items()]), torch.get_default_dtype()
    if key not in _meta_results:
        args, kwargs = map_tensors(_meta_like, (args, kwargs))
        if any(each.name == "device" and each.kwarg_only for each in op._schema.arguments):
            kwargs = {**kwargs, "device": "meta"}
        kernel = _grouped_product if op is aten._grouped_mm.default else op
        try:
            _meta_results[key] = kernel(*args, **kwargs)
        except RuntimeError:
            _meta_results[key] = None
    return _meta_results[key]


def _grouped_product(left: Tensor, right: Tensor, offs: Tensor | None = None, *_: Any) -> Tensor:
    """The result of `grouped_mm`, whose meta kernel refuses types that the CPU's takes."""
    if left.ndim != right.ndim:
        return left.new_empty(left.shape[-2], right.shape[-1])
    return left.new_empty(len(left if offs is None else offs), left.shape[-2], right.shape[-1])


def _form(value: Any) -> Any:
    """All that a meta kernel can see of an argument, as a key."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_form, value))
    return type(value), value


def _meta_like(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def _zeros_like(like: Tensor) -> Tensor:
    """Zeros with these strides, in a storage of their own."""
    span = 1 + sum((size - 1) * step for size, step in zip(like.shape, like.stride(), strict=True))
    if HollowMode.is_large(like):
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE
        flat = torch.frombuffer(mmap.mmap(-1, span * like.itemsize, flags), dtype=like.dtype)
    else:
        flat = torch.zeros(span if like.numel() else 0, dtype=like.dtype, device="cpu")
    return flat.as_strided(like.shape, like.stride())


def hollow_copy(model: nn.Module) -> nn.Module:
    """A copy whose tensors are zeros, and which has none of the user's hooks.

    A forward pass may change a module, so the model itself is never traced.
    """
    memo: dict[int, Any] = {}
    for module in model.modules():
        for name, value in vars(module).items():
            if name.endswith("_hooks"):
                memo[id(value)] = OrderedDict()
        attributes = [value for value in vars(module).values() if isinstance(value, Tensor)]
        for x in (*module.parameters(False), *module.buffers(False), *attributes):
            # Buffers too are zeros, so that a model on the meta device gets the same plan. One
            # zero is expanded, as a system may refuse to map a whole model's worth of addresses.
            data = torch.zeros((), dtype=_dtype(x)).expand(x.shape)
            if isinstance(x, nn.Parameter):
                data = nn.Parameter(data, requires_grad=False)
            else:  # a model may write to it outside the mode
                data = _zeros_like(torch.empty(x.shape, dtype=data.dtype, device="meta"))
            memo.setdefault(id(x), data)
    return copy.deepcopy(model, memo).eval()


def hollow_inputs(inputs: Any) -> Any:
    """A copy of a call's arguments for such a model. Integers, such as sizes, keep their values."""

    def stand_in(x: Tensor) -> Tensor:
        if x.is_meta or type(x) not in (Tensor, nn.Parameter):
            return torch.zeros(x.shape, dtype=_dtype(x))
        return x.detach().to("cpu", _dtype(x), copy=True)

    return replace_tensors(inputs, stand_in)


def _dtype(x: Tensor) -> torch.dtype:
    return torch.float32 if x.is_floating_point() else x.dtype
