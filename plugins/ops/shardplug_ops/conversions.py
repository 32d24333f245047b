"""Casts, copies, tensors like another, and the whole value as Python or NumPy sees it."""

from typing import Any

import torch
from torch import Tensor

from shardplug import Layout, ShardedTensor, from_layout, full_tensor, rules
from shardplug_ops._family import Family, Op
from shardplug_ops._shapes import sharded_layout
from shardplug_ops._viewing import ViewPlan, planned

family = Family()
family.rule(rules.composite, "Tensor.__contains__ Tensor.module_load")


def _placeholder(x: Any) -> Any:
    """An empty plain tensor in place of a sharded one that gives only its dtype and device."""
    if isinstance(x, ShardedTensor):
        return torch.empty(0, dtype=x.dtype, device=x.device)
    return x


def _in_format(layout: Layout, memory_format: torch.memory_format | None) -> Layout:
    if memory_format in (None, torch.preserve_format):
        return layout.fresh
    strides = torch.empty_like(layout.meta(), memory_format=memory_format).stride()
    return layout.with_strides(strides).fresh


@family.serves(
    """
    to type type_as cpu cuda pin_memory resolve_conj resolve_neg
    bfloat16 bool byte cdouble cfloat chalf char double float half int long short
""",
    dims="alike",
)
def _cast(op: Op, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs:
        args, kwargs = rules.map_tensors(_placeholder, (args, kwargs))
    if not isinstance(input, ShardedTensor):
        return op(input, *args, **kwargs)
    memory_format = kwargs.pop("memory_format", None)
    local = input.local_tensor()
    out = op(local, *args, **kwargs)
    if not isinstance(out, Tensor):
        return out
    result = input if out is local else from_layout(out, sharded_layout(input))
    if memory_format in (None, torch.preserve_format):
        return result
    if result is not input:
        return result.contiguous(memory_format=memory_format)
    # Torch copies unless the strides suggest that format, even if the tensor is not contiguous.
    meta = sharded_layout(input).meta()
    kept = meta.to(memory_format=memory_format) is meta
    return input if kept else input.clone(memory_format=memory_format)


@family.serves("clone", dims="alike")
def _clone(op: Op, input: ShardedTensor, *, memory_format: Any = None) -> Tensor:
    layout = _in_format(sharded_layout(input), memory_format)

    def copy(local: Tensor) -> Tensor:
        if layout.is_contiguous:
            return local.clone(memory_format=torch.contiguous_format)
        return local.new_empty_strided(layout.local_shape, layout.local_strides).copy_(local)

    # Unlike `from_layout`, this adds nothing to the autograd graph.
    return rules.View(layout, copy)(input)


@planned(family, "contiguous")
def _contiguous(op: Op, layout: Layout, memory_format: Any = torch.contiguous_format) -> ViewPlan:
    if layout.meta().is_contiguous(memory_format=memory_format):
        return rules.View(layout, lambda x: x)
    return lambda x: x.clone(memory_format=memory_format)


@family.serves("empty_like zeros_like ones_like full_like", dims="alike")
def _like(op: Op, input: Tensor, *args: Any, **options: Any) -> Any:
    if not isinstance(input, ShardedTensor) or options.get("layout") not in (None, torch.strided):
        return NotImplemented
    layout = _in_format(sharded_layout(input), options.pop("memory_format", None))
    requires_grad = options.pop("requires_grad", False)
    args, options = rules.map_tensors(full_tensor, (args, options))
    local = op(input.local_tensor().detach(), *args, **options)
    return from_layout(local, layout).requires_grad_(requires_grad)


@family.serves(
    "new new_empty new_empty_strided new_full new_ones new_tensor new_zeros", dims="alike"
)
def _new(op: Op, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    args, kwargs = rules.map_tensors(full_tensor, (args, kwargs))
    return op(_placeholder(input), *args, **kwargs)


@family.serves("""
    item is_nonzero Tensor.__bool__ Tensor.__int__ Tensor.__float__ Tensor.__complex__
    Tensor.__index__
""")
def _scalar(op: Op, input: Tensor) -> Any:
    if input.numel() != 1:
        # Torch words the error, and nothing need be gathered for it.
        return op(torch.empty((), dtype=input.dtype, device="cpu").expand(input.shape))
    return op(full_tensor(input.detach()))


@family.serves("tolist numpy Tensor.__array__")
def _whole(op: Op, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    value = op(full_tensor(input), *args, **kwargs)
    if hasattr(value, "flags"):
        value.flags.writeable = False  # a write to it could not reach the shards
    return value
