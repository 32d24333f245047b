"""Makes `module.weight` give the gathered parameter while its layer runs.

Nothing is swapped: `parameters()` and `state_dict()` always give the stored parameters. So does
`module.weight` at other times, and an op that gets one of those gathers it for that one use.
"""

import sys
import threading
from collections.abc import Iterator
from functools import partial
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from shardplug.rules import find_tensors
from shardplug_parallel.inputs import public_attributes
from shardplug_parallel.stored import saving
from shardplug_parallel.stored.gather import (
    Gather,
    as_local,
    cast,
    saving_hooks,
    stamp,
    unseen,
    version,
)
from shardplug_parallel.stored.gradients import Gradients
from shardplug_parallel.stored.schedule import Layer, Schedule

_ATTRIBUTE = "_shardplug_layer"


def watch(module: nn.Module, schedule: Schedule, layer: Layer | None) -> None:
    """Follow the calls of a layer, or of a module that only has layers inside it."""
    vars(module)[_ATTRIBUTE] = schedule, layer
    module.register_forward_pre_hook(_before_forward, prepend=True)
    module.register_forward_hook(_after_forward, always_call=True)


def is_watched(module: nn.Module) -> bool:
    return _ATTRIBUTE in vars(module)


class Parameters(dict[str, Any]):
    """Takes the place of a module's `_parameters`, from which torch serves `module.weight`."""

    dtype: torch.dtype | None = None

    def __getitem__(self, name: str) -> Any:
        x = super().__getitem__(name)
        if (alias := _gathered(x)) is not None:
            return alias
        if self.dtype and x is not None and (_thread.calls or _is_recomputing()):
            return cast(x, self.dtype)
        return x


def _is_recomputing() -> bool:
    return torch._C._current_graph_task_id() >= 0 and torch.is_grad_enabled()


def _gathered(x: Tensor) -> Tensor | None:
    """What stands for a parameter in the running layers, if anything does."""
    for call in _visible_calls():
        if (at := call.places.get(id(x))) is not None:
            return call.aliases[at] if call.is_current(at) else None
    return None


def _visible_calls() -> Iterator["_Call"]:
    """The running calls, innermost first, as far as the start of a checkpoint.

    The backward pass repeats a checkpoint without the calls around it, and it must do the same ops.
    """
    hooks = saving_hooks()
    for call in reversed(_running()):
        if call.hooks != hooks:
            return
        yield call
        hooks = None if call.pushed else hooks


class _Call:
    """One call of a watched module."""

    gather: Gather

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.schedule, self.layer = vars(module)[_ATTRIBUTE]
        self.frame = next((f for f in _frames() if f.f_code is _CALL_CODE), None)
        self.outer = [call for call in _running() if call.schedule is self.schedule]
        self.hooks = saving_hooks()
        self.pushed = False  # whether this call installed the hooks for saved tensors
        self.drops = False  # whether the gathered values are freed, and gathered again in backward
        self.places: dict[int, int] = {}  # by a stored parameter's id, its index in `aliases`
        self.aliases: list[Tensor] = []  # the gathered parameters, as the layer sees them
        self._versions: list[tuple[int, int]] = []  # of each alias and parameter at the return

    def begin(self) -> None:
        self.gather = self.schedule.gather(self.layer, lambda x: _gathered(x) is not None)
        self._values, self._gradients = self.gather.values(), Gradients(self.gather)
        _refresh_kept(self.gather)
        self.aliases, waits = self._gradients.connect()
        self.places = {id(x): at for at, x in enumerate(self.gather.parameters)}
        self._attributes = list(map(public_attributes, self.gather.parameters))
        for alias, attributes in zip(self.aliases, self._attributes, strict=True):
            vars(alias).update(attributes)
        if waits is not None and self.gather.overlaps:
            self.schedule.delay(waits)
        self._first_node = torch.autograd._get_sequence_nr()
        # Other hooks, such as a checkpoint's, decide for themselves what is kept. And what the
        # backward pass recomputes is needed at once.
        tracked = torch.is_grad_enabled() and not _is_recomputing()
        self.drops = tracked and self.layer.gathers_again and self.hooks in (None, saving.HOOKS)
        if self.drops:
            for at, x in enumerate(self._values):
                source = saving.Source(x.dtype, partial(self._fetch, at))
                saving.sources[x.untyped_storage()] = source
            if self.hooks is None:
                torch._C._autograd._push_saved_tensors_default_hooks(*saving.HOOKS)
                self.hooks, self.pushed = saving_hooks(), True

    def is_current(self, at: int) -> bool:
        """False once a parameter has been written directly, as through `parameters()`."""
        return stamp(self.gather.parameters[at]) == self.gather.stamps[at]

    def end(self, output: Any) -> None:
        if self.pushed and saving_hooks() == saving.HOOKS:
            torch._C._autograd._pop_saved_tensors_default_hooks()
        try:
            if self.aliases:
                self._release(output)
        finally:
            self.aliases, self._values, self.frame, self.module = [], [], None, None  # type: ignore[assignment]
            if not self.outer and not _is_recomputing():
                self.schedule.end_run()

    def _release(self, output: Any) -> None:
        gather, schedule = self.gather, self.schedule
        for x in self._values:
            saving.sources.pop(x.untyped_storage(), None)
        gather.drop()
        with unseen():
            watched = any(x._backward_hooks or x.retains_grad for x in self.aliases)
            self._gradients.sums_at_once = watched
            for at in range(len(self.aliases)):
                self._write_back(at)
        pairs = zip(self.aliases, gather.parameters, strict=True)
        self._versions = [(version(alias), version(x)) for alias, x in pairs]
        if self.drops and (nodes := self._nodes_of(output)):
            around = [call.gather for call in self.outer if call.drops]
            ahead = schedule.returned if gather.overlaps else None
            resume = partial(_resume, schedule, [gather, *around, ahead])
            for node in nodes:
                node.register_prehook(resume)
            schedule.returned = gather

    def _nodes_of(self, output: Any) -> set[Any]:
        """The autograd nodes of the outputs that this call made."""
        with as_local():
            nodes = {x.grad_fn for x in find_tensors(output)}
        return {node for node in nodes if node and node._sequence_nr() >= self._first_node}

    def _write_back(self, at: int) -> None:
        """Keep what the layer wrote to a parameter. A write to `.data` leaves no trace to go by."""
        x, alias, line = self.gather.parameters[at], self.aliases[at], self.gather.lines[at]
        if alias.requires_grad and at not in self._gradients.trained:
            raise RuntimeError(
                "a layer unfroze a fully sharded parameter through its attribute, which is only "
                "the gathered copy. Call the module's requires_grad_(), or do it outside forward"
            )
        for name, value in public_attributes(alias).items():
            if name not in self._attributes[at] or value is not self._attributes[at][name]:
                setattr(x, name, value)
        if self._values[at].dtype is not x.dtype:  # it stands for `x.to(dtype)`, which is a copy
            return
        changed = (alias.shape, alias.dtype) != (line.shape, self._values[at].dtype)
        if changed or (alias._version and not self.is_current(at)):
            raise RuntimeError(
                "a layer changed the shape or dtype of a fully sharded parameter, or wrote to it "
                "both as an attribute and through parameters(). Do that outside its forward"
            )
        if self.is_current(at):
            with torch.inference_mode():
                for box, piece in line.pieces(x.data).items():
                    piece.copy_(box.of(alias.data))
            if alias._version:
                torch.autograd.graph.increment_version(x)

    def _fetch(self, at: int, saved: int) -> Tensor | None:
        if self.aliases:  # the layer is taking a gradient inside its own forward
            unchanged = version(self.aliases[at]) == saved and self.is_current(at)
            return self._values[at] if unchanged else None
        unchanged = self._versions[at] == (saved, version(self.gather.parameters[at]))
        return self.gather.values()[at] if unchanged else None


_handed_out: WeakKeyDictionary[Any, Tensor] = WeakKeyDictionary()
"""For the storage of each gathered parameter that is still alive, the stored parameter."""


def _refresh_kept(gather: Gather) -> None:
    """Update what a layer kept of its parameters from earlier calls, as a true alias would be."""
    pairs = zip(gather.parameters, gather.values(), strict=True)
    fresh = {id(x): (x, value.untyped_storage()) for x, value in pairs if value.dtype is x.dtype}
    for old, x in list(_handed_out.items()):
        if id(x) in fresh and old.nbytes() == fresh[id(x)][1].nbytes():
            with unseen():
                old.copy_(fresh[id(x)][1])
    _handed_out.update({storage: x for x, storage in fresh.values()})


def _resume(schedule: Schedule, gathers: list[Gather | None], grads: object) -> None:
    schedule.hold(*gathers)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls: list[_Call] = []


_thread = _Thread()
_CALL_CODE = nn.Module._call_impl.__code__


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame := frame and frame.f_back:
        yield frame


def _running() -> list[_Call]:
    """The calls that have not returned. Torch runs no hook after a KeyboardInterrupt."""
    calls = _thread.calls
    while calls and calls[-1].frame and calls[-1].frame not in _frames():
        calls.pop().end(None)
    return calls


def _before_forward(module: nn.Module, args: object) -> None:
    call = _Call(module)
    _thread.calls.append(call)
    if call.layer and not _gathers_in_checkpoint(module):
        call.begin()


def _gathers_in_checkpoint(layer: Any) -> bool:
    """Have a Hugging Face layer that is about to start a checkpoint gather inside that.

    Its hooks run outside the checkpoint, which cannot see their gather. Each op would take its own.
    """
    is_on = getattr(layer, "gradient_checkpointing", False) and layer.training
    if not (is_on and torch.is_grad_enabled()):
        return False
    if not any(kind.__name__ == "GradientCheckpointingLayer" for kind in type(layer).__mro__):
        return False
    checkpoint = layer._gradient_checkpointing_func
    if getattr(checkpoint, "func", None) is not _checkpoint_call:
        layer._gradient_checkpointing_func = partial(_checkpoint_call, layer, checkpoint)
    return True


def _checkpoint_call(
    layer: nn.Module, checkpoint: Any, forward: Any, /, *args: Any, **kwargs: Any
) -> Any:
    def gathering(*args: Any, **kwargs: Any) -> Any:
        output = None
        _thread.calls.append(call := _Call(layer))
        try:
            call.begin()
            output = forward(*args, **kwargs)
            return output
        finally:
            _after_forward(layer, args, output)

    return checkpoint(gathering, *args, **kwargs)


def _after_forward(module: nn.Module, args: object, output: Any) -> None:
    if (calls := _running()) and calls[-1].module is module:  # or a hook raised before ours ran
        calls.pop().end(output)
