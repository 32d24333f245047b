"""Runs torch code without computing large tensors, and records when each one's memory is in use.

A *hollow* tensor is a CPU tensor whose pages are never written, so it takes no memory and reads as
zeros. Small tensors are computed. So code that looks at a mask, a position or an expert's id runs
as it is, and torch picks its fused attention. On the meta device it would do neither.
"""

import mmap
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils import _python_dispatch

from shardplug.rules import map_tensors, tensors_in

aten = torch.ops.aten

# The most elements that are computed. Integers steer a model, and floats hardly ever do.
_FLOATS, _INTEGERS = 2**12, 2**22
# Without this flag, Linux refuses to map more than the machine's memory.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_UNINITIALISED = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

#: For an op and the forms of its arguments, its result on the meta device. None if it needs values.
_results: dict[Any, Any] = {}


@dataclass(eq=False, slots=True)
class Allocation:
    """One storage's size, and the ticks of the `Recorder`'s clock between which it lived."""

    nbytes: int
    start: int
    stop: int | None = None
    node: int = -1
    """The number of the autograd node that made it, if a backward pass did."""
    parts: "tuple[Allocation, ...]" = ()
    """What was joined to make it, if it is a result of `cat` in a backward pass."""


class Recorder(_python_dispatch.TorchDispatchMode):
    """While it is `recording`, large results are hollow, and every storage is recorded."""

    records_graph = True  # so that shardplug does not take it for selective checkpointing

    def __init__(self) -> None:
        super().__init__()
        self.clock = 0
        self.allocations: list[Allocation] = []
        self._live: dict[int, tuple[Allocation, Any]] = {}  # by the storage's id

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing here is compiled, and the guard would be paid on every op

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Stay on even where code switches dispatch modes off, or that would really compute."""
        with self, mock.patch.object(_python_dispatch, "_disable_current_modes", nullcontext):
            yield

    def tick(self) -> int:
        """A time that is later than all before it."""
        self.clock += 1
        return self.clock

    def allocation(self, x: Tensor) -> Allocation:
        """The record of a tensor's local storage, which starts now if it is new."""
        with torch._C.DisableTorchFunctionSubclass():
            storage = x.untyped_storage()
        if (key := id(storage)) not in self._live:
            self.allocations.append(
                new := Allocation(storage.nbytes(), self.tick(), node=running_node())
            )
            self._live[key] = new, weakref.ref(storage, lambda _: self._free(key))
        return self._live[key][0]

    def _free(self, key: int) -> None:
        self._live.pop(key)[0].stop = self.tick()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "shardplug":  # a collective, which must reach the transport
            with self:
                return op.redispatch(_CPU_KERNEL, *args, **kwargs)
        with torch._C.DisableTorchFunction():
            result = _run(op, args, kwargs)
            for x in tensors_in(result):
                if x.is_cpu and x.layout is torch.strided:
                    self.allocation(x)
            if op is aten.cat.default and result.is_cpu and running_node() >= 0:
                self.allocation(result).parts = tuple(map(self.allocation, args[0]))
        return result


def running_node() -> int:
    """The number of the autograd node that is running, or -1 outside a backward pass."""
    node = torch._C._current_autograd_node()
    return node._sequence_nr() if node else -1


def is_large(x: Tensor) -> bool:
    """Whether a tensor has too many elements to be computed."""
    return x.numel() > (_FLOATS if x.is_floating_point() else _INTEGERS)


def _run(op: Any, args: Any, kwargs: Any) -> Any:
    inputs = list(tensors_in((args, kwargs)))
    aliases = op.is_view or op is aten._unsafe_view.default or torch.Tag.inplace_view in op.tags
    if aliases or any(x.is_meta for x in inputs) or str(kwargs.get("device")) == "meta":
        return op(*args, **kwargs)
    large = any(map(is_large, inputs))
    if large and (written := _written(op, args, kwargs)) is not None:
        return None if not written else written[0] if len(written) == 1 else tuple(written)
    blanks = _on_meta(op, args, kwargs) if large or not op._schema.is_mutable else None
    outputs = list(tensors_in(blanks))
    if op is aten.topk.default:
        return _evenly_chosen(blanks or op(*args, **kwargs), *args[:1], *args[2:3])
    if outputs and (large or op.overloadpacket in _UNINITIALISED or any(map(is_large, outputs))):
        return map_tensors(_zeros_like, blanks)
    return op(*args, **kwargs)


def _written(op: Any, args: Any, kwargs: Any) -> list[Any] | None:
    """What an op returns, if that is only arguments to which it writes."""
    schema = op._schema
    if not schema.is_mutable or not all(each.alias_info for each in schema.returns):
        return None
    given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
    written = [given[x.name] for x in schema.arguments if x.is_write and x.name in given]
    return written[: len(schema.returns)]


def _on_meta(op: Any, args: Any, kwargs: Any) -> Any:
    """An op's result as meta tensors, or None if its shape depends on values."""
    key = op, _form(args), _form([*kwargs.items()])
    if key not in _results:
        args, kwargs = map_tensors(_meta_like, (args, kwargs))
        if any(each.name == "device" and each.kwarg_only for each in op._schema.arguments):
            kwargs = {**kwargs, "device": "meta"}
        try:
            kernel = _grouped_product if op is aten._grouped_mm.default else op
            _results[key] = kernel(*args, **kwargs)
        except RuntimeError:
            if _NEEDS_VALUES.isdisjoint(op.tags) and any(map(is_large, tensors_in(args))):
                raise
            _results[key] = None
    return _results[key]


def _grouped_product(left: Tensor, right: Tensor, offs: Tensor | None = None, *_: Any) -> Tensor:
    """The result of `grouped_mm`, whose meta kernel refuses types that the CPU's takes."""
    if left.ndim != right.ndim:
        return left.new_empty(left.shape[-2], right.shape[-1])
    return left.new_empty(len(left if offs is None else offs), left.shape[-2], right.shape[-1])


def _form(value: Any) -> Any:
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
    if is_large(like):
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE
        flat = torch.frombuffer(mmap.mmap(-1, span * like.itemsize, flags), dtype=like.dtype)
    else:
        flat = torch.zeros(span if like.numel() else 0, dtype=like.dtype, device="cpu")
    return flat.as_strided(like.shape, like.stride())


def _evenly_chosen(like: Any, scores: Tensor, dim: int = -1) -> tuple[Tensor, Tensor]:
    """A result of `topk` that takes all choices in turn, as a well-trained router nearly does."""
    values, indices = map(_zeros_like, like)
    if scores.ndim and not is_large(indices):
        last = indices.movedim(dim, -1)
        last.copy_(torch.arange(last.numel()).view(last.shape) % scores.shape[dim])
    return values, indices
