"""Makes a sharded call again on whole tensors, in a way that the program cannot notice."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from shardplug import (
    Call,
    Layout,
    PartialTensor,
    checksum,
    from_layout,
    full_tensor,
    layout_of,
    pending_groups,
    unshard,
)
from shardplug.rules import container_items, map_tensors, tensors_in

as_local: Any = torch._C.DisableTorchFunctionSubclass
_SLOT = torch.empty(0, device="meta")  # keeps a tensor's place in a call, and not the tensor
# Torch does not say which of several equal elements these choose.
# Each number is the place of `dim` among the op's arguments.
_FREE_TIES = {"sort": 1, "argsort": 1, "mode": 1, "median": 1, "nanmedian": 1}
_FREE_TIES |= {"topk": 2, "kthvalue": 2}


class Part(NamedTuple):
    """What this rank holds of a value. Without a layout, that is all of it."""

    local: Tensor
    layout: Layout | None = None

    @classmethod
    def of(cls, x: Tensor) -> "Part":
        """An alias of the tensor. A pending sum is taken in a copy, and itself stays pending."""
        layout, pending = layout_of(x), pending_groups(x)
        if pending and layout:
            # In float16, only `x` itself may have the float32 form of a term that overflowed.
            copy = (
                x
                if x.dtype is torch.float16
                else PartialTensor.from_local(local(x), pending, layout)
            )
            return cls(local(unshard(copy, *pending)), layout)
        if pending:
            return cls(full_tensor(x.detach().clone()))
        return cls(local(x), layout)

    def whole(self) -> Tensor:
        return full_tensor(from_layout(self.local, self.layout)) if self.layout else self.local


def local(x: Tensor) -> Tensor:
    """A plain alias of this rank's memory of any tensor, outside the autograd graph."""
    with as_local():
        return x.detach()


@contextmanager
def unnoticed() -> Iterator[None]:
    """Keep work from autograd, dispatch modes, activation checkpoints and warning filters."""
    # `catch_warnings` would make Python forget which warnings it has already shown.
    filters: Any = warnings.filters
    filters.insert(0, ignore := ("ignore", None, Warning, None, 0))
    try:
        with torch.no_grad(), without_dispatch_modes(), ExitStack() as stack:
            if has_saved_tensor_hooks():
                keep = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
                stack.enter_context(keep)
            yield
    finally:
        filters.remove(ignore)


def without_dispatch_modes() -> Any:
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext()


def has_saved_tensor_hooks() -> bool:
    autograd: Any = torch._C._autograd
    return autograd._top_saved_tensors_default_hooks(False) is not None


def named_tensors(value: Any, name: str) -> dict[str, Tensor]:
    """What a call returned, under names such as "result[1]". Numbers and arrays become tensors."""
    if isinstance(value, Tensor):
        return {name: value}
    items = list(container_items(value) or ())
    if isinstance(value, dict) or next(tensors_in(value), None) is not None:
        parts = (named_tensors(item, f"{name}[{key!r}]") for key, item in items)
        return {key: x for part in parts for key, x in part.items()}
    if isinstance(value, int | float | complex | list | tuple | numpy.ndarray | numpy.generic):
        try:
            return {name: torch.from_numpy(numpy.array(value))}
        except (TypeError, ValueError):
            pass
    return {}


def operand_name(index: int) -> str:
    return f"operand {index} after the call"


class DenseCall:
    """A call without its tensors, and the random and autocast state in which it was made."""

    def __init__(self, call: Call, operands: Sequence[Tensor], tracked: bool) -> None:
        self.func: Callable[..., Any] = call.func
        self.tracked = [tracked and x.requires_grad for x in operands]
        self.drew = False
        """Whether the dense op has drawn random values."""
        self.recorded: set[str] = set()
        """The values from `run` for which autograd recorded some work."""
        self._grad_mode = tracked
        numbers = {id(x): index for index, x in enumerate(operands)}
        self._slots = [numbers[id(x)] for x in tensors_in((call.args, call.kwargs))]
        self._arguments = map_tensors(lambda _: _SLOT, (call.args, call.kwargs))
        devices = {x.device for x in operands if not x.is_meta}
        self._generators: list[Any] = [torch.default_generator]
        self._generators += [_DeviceGenerator(x) for x in devices if x.type != "cpu"]
        values = (*call.args, *call.kwargs.values())
        self._generators += [x for x in values if isinstance(x, torch.Generator)]
        self._start = self._end = self._states()
        self._autocast = {
            kind: torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
            for kind in {device.type for device in devices}
            if torch.amp.is_autocast_available(kind)
        }

    @property
    def autocast_dtypes(self) -> list[torch.dtype]:
        return [dtype for dtype in self._autocast.values() if dtype]

    def random_state(self) -> list[str]:
        """Checksums of the generators' states before the call."""
        return list(map(checksum, self._start))

    def drew_alike(self) -> bool:
        """Whether the last dense run left the generators as they are now."""
        return all(map(torch.equal, self._end, self._states()))

    def run(self, operands: Sequence[Tensor]) -> dict[str, Tensor]:
        """The results, and the operands as the call leaves them. It works on copies."""
        return self._run(self._leaves(operands))

    def gradients(self, operands: Sequence[Tensor], seeds: dict[str, Tensor]) -> dict[int, Tensor]:
        """The gradient of each tracked operand, given those of some of the values from `run`."""
        leaves = self._leaves(operands)
        outputs = self._run(leaves)
        used = [name for name in seeds if outputs[name].requires_grad]
        wanted = {index: x for index, x in enumerate(leaves) if x.requires_grad}
        grads = torch.autograd.grad(
            [outputs[name] for name in used],
            list(wanted.values()),
            [seeds[name].to(outputs[name].dtype) for name in used],
            allow_unused=True,
        )
        return {
            index: torch.zeros_like(x) if grad is None else grad
            for (index, x), grad in zip(wanted.items(), grads, strict=True)
        }

    def follow_ties(self, result: Any) -> None:
        """If the op may choose among equal elements, let it choose as the sharded result has."""
        name, func = getattr(self.func, "__name__", ""), self.func
        args, kwargs = self._arguments
        is_torchs = func in (getattr(torch, name, None), getattr(Tensor, name, None))
        if not is_torchs or name not in _FREE_TIES or kwargs.get("stable"):
            return
        chosen = result[-1] if isinstance(result, tuple) else result if name == "argsort" else None
        if chosen is None or not isinstance(chosen, Tensor):
            return
        indices = Part.of(chosen).whole().clone()
        dim = (*args[_FREE_TIES[name] :], kwargs.get("dim", kwargs.get("axis", -1)))[0]
        in_order = name != "topk" or (*args[4:], kwargs.get("sorted", True))[0]

        def choosing_alike(*args: Any, **kwargs: Any) -> Any:
            own = func(*args, **kwargs)
            input = next(tensors_in((args, kwargs.get("input"), kwargs)))
            theirs = own if isinstance(own, Tensor) else own[1]
            if (values := _equally_good(input, int(dim), theirs, indices, in_order)) is None:
                return own
            for out, value in zip(tensors_in(kwargs.get("out")), (values, indices), strict=False):
                out.copy_(value)
            return indices if own is theirs else (values, indices)

        self.func = choosing_alike

    def _leaves(self, operands: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(operands, self.tracked, strict=True)
        return [x.clone().requires_grad_() if tracked else x for x, tracked in pairs]

    def _run(self, leaves: Sequence[Tensor]) -> dict[str, Tensor]:
        with ExitStack() as stack:
            stack.callback(self._set_states, self._states())
            self._set_states(self._start)
            stack.enter_context(torch.set_grad_enabled(self._grad_mode))
            for kind, dtype in self._autocast.items():
                stack.enter_context(torch.autocast(kind, dtype, bool(dtype), cache_enabled=False))
            copies, slots = [x.clone() for x in leaves], iter(self._slots)
            histories = {None, *(x.grad_fn for x in copies)}
            args, kwargs = map_tensors(lambda _: copies[next(slots)], self._arguments)
            results = named_tensors(self.func(*args, **kwargs), "the result")
            self._end = self._states()
        self.drew |= not all(map(torch.equal, self._start, self._end))
        values = results | {operand_name(index): x for index, x in enumerate(copies)}
        self.recorded = {name for name, x in values.items() if x.grad_fn not in histories}
        return values

    def _states(self) -> list[Tensor]:
        return [generator.get_state() for generator in self._generators]

    def _set_states(self, states: Sequence[Tensor]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_state(state)


class _DeviceGenerator(NamedTuple):
    """An accelerator's default generator."""

    device: torch.device

    def get_state(self) -> Tensor:
        return torch.get_device_module(self.device).get_rng_state(self.device)

    def set_state(self, state: Tensor) -> None:
        torch.get_device_module(self.device).set_rng_state(state, self.device)


def _equally_good(
    input: Tensor, dim: int, dense: Tensor, sharded: Tensor, in_order: bool
) -> Tensor | None:
    """The elements at the sharded indices, if those are others than dense's but have its values."""
    if (dense.shape, dense.dtype) != (sharded.shape, sharded.dtype) or dense.equal(sharded):
        return None
    ours, theirs = (x if x.ndim == input.ndim else x.unsqueeze(dim) for x in (sharded, dense))
    if ours.min() < 0 or ours.max() >= input.size(dim) or not ours.sort(dim)[0].diff(1, dim).all():
        return None
    values = input.gather(dim, ours)
    one, other = (x if in_order else x.sort(dim)[0] for x in (values, input.gather(dim, theirs)))
    same = ((one == other) | (one.isnan() & other.isnan())).all()
    return values.view(sharded.shape) if same else None
