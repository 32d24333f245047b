"""The collectives as `torch.library` ops, which eager and compiled code both call.

As ops, they show in profiles and can be traced into graphs. A graph holds no Python objects, so an
op takes its group by name. The kernels also serve meta and fake tensors, which are never sent.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from shardplug import _torch

groups: WeakValueDictionary[str, Any] = WeakValueDictionary()
"""Each Group, by its name."""

_library = torch.library.Library("shardplug", "FRAGMENT")


def _op(schema: str) -> Callable[[Callable[..., Any]], Any]:
    def define(kernel: Callable[..., Any]) -> Any:
        name = schema.partition("(")[0]
        _library.define(schema)
        _library.impl(name, kernel, "CompositeExplicitAutograd")
        packet, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.shardplug, packet), overload or "default")
        if "!" not in schema:  # compilers take no effect that writes, and never see that op
            # Each rank compiles alone, so no compiler may drop, repeat or reorder a collective.
            _torch.keep_in_order(_library, op)
        return op

    return define


@_op("all_reduce.in_place(Tensor(a!) tensor, str group) -> ()")
def all_reduce_(tensor: Tensor, group: str) -> None:
    groups[group]._run("all_reduce", tensor.nbytes, tensor)


@_op("all_reduce(Tensor tensor, str group) -> Tensor")
def all_reduce(tensor: Tensor, group: str) -> Tensor:
    out = tensor.detach().clone(memory_format=torch.contiguous_format)
    groups[group]._run("all_reduce", out.nbytes, out)
    return out


@_op("all_gather(Tensor tensor, int[] sizes, str group) -> Tensor")
def all_gather(tensor: Tensor, sizes: list[int], group: str) -> Tensor:
    total = sum(sizes)
    room = total if tensor.is_cpu or tensor.is_meta else groups[group]._room(tensor, sizes)
    out = tensor.new_empty(room)
    groups[group]._run("all_gather", tensor.nbytes, out, tensor.contiguous(), sizes)
    return out if room == total else out.resize_(total)


@_op("reduce_scatter(Tensor tensor, int[] sizes, str group) -> Tensor")
def reduce_scatter(tensor: Tensor, sizes: list[int], group: str) -> Tensor:
    out = tensor.new_empty(sizes[groups[group].rank])
    groups[group]._run("reduce_scatter", tensor.nbytes, out, tensor.contiguous(), sizes)
    return out


@_op("all_to_all(Tensor tensor, int[] sizes, int[] out_sizes, str group) -> Tensor")
def all_to_all(tensor: Tensor, sizes: list[int], out_sizes: list[int], group: str) -> Tensor:
    out = tensor.new_empty(sum(out_sizes))
    sent = tensor.nbytes - sizes[groups[group].rank] * tensor.itemsize
    groups[group]._run("all_to_all", sent, out, tensor.contiguous(), out_sizes, sizes)
    return out
