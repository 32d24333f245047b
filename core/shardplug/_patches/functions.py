"""Closes the paths on which torch hands out local data without asking the tensor's class.

A custom `autograd.Function` would get local gradients and saved outputs, and could return a
gradient in the wrong layout. `torch.func` would work on the local tensor.
"""

import functools
import itertools
import threading
from typing import Any

import torch
from torch import Tensor
from torch.utils import checkpoint

from shardplug import _torch
from shardplug._tensor.attributes import locally
from shardplug._tensor.autograd import lent, returned, tagged
from shardplug._tensor.calls import tensors_in
from shardplug._tensor.partial import PartialTensor
from shardplug._tensor.sharded import ShardedTensor, layout_of, owning_group

_Node = _torch.FunctionNode
_mark_dirty = _Node.mark_dirty
_mark_non_differentiable = _Node.mark_non_differentiable
_save_for_backward = _Node.save_for_backward
_saved_tensors = _Node.saved_tensors
_register_hook = _Node.register_hook


def _layouts(values: Any) -> list[Any]:
    """The values' layouts. Sums are taken now, as what autograd hands back has lost its class."""
    for value in values:
        if isinstance(value, PartialTensor):
            with _torch.as_local():
                value._sum.reduce()
    return [layout_of(value) for value in values]


class _Starting(threading.local):
    node: Any = None
    """The context that `apply` has just made, until it looks up `forward`."""


_starting = _Starting()


class _Forward(staticmethod):  # type: ignore[type-arg]
    """Takes the place of a Function's `forward`, and is that function to everyone but `apply`.

    Wrapping `apply` would not do. It is written in C++ from torch 2.14 on, and programs bind it, as
    in `swish = Swish.apply`, before shardplug is imported.
    """

    def __get__(self, instance: Any, kind: Any = None) -> Any:
        forward = self.__func__.__get__(instance, kind)
        node, _starting.node = _starting.node, None
        return forward if node is None else functools.partial(_run_forward, node, forward)


def _start(node: Any) -> None:
    """The `__init__` of a Function's context, which is the first thing that `apply` calls."""
    if _torch.dispatching():
        owner = next(kind for kind in node._forward_cls.__mro__ if "forward" in vars(kind))
        if type(forward := vars(owner)["forward"]) is not _Forward:
            owner.forward = _Forward(
                forward if hasattr(forward, "__get__") else staticmethod(forward)
            )
        node.shardplug_tracked = torch.is_grad_enabled()
        _starting.node = node


def _run_forward(node: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Note the layouts of the inputs and outputs, which the backward pass will need."""
    given = [value for value in (*args, *kwargs.values()) if value is not node]
    if any(inputs := _layouts(given)):
        node.shardplug_inputs = inputs
        node.shardplug_trained = {id(x) for x in given if layout_of(x) and x.requires_grad}
    result = forward(*args, **kwargs)
    outputs = result if isinstance(result, tuple) else (result,)
    if not any(layouts := _layouts(outputs)):
        return result
    node.shardplug_inputs, node.shardplug_outputs = inputs, layouts
    if node.shardplug_tracked:
        # A pre-hook, so that module hooks, which are hooks on such a node, see the tags too.
        node.register_prehook(lambda grads: tuple(map(lent, grads, layouts)))
    elif any(_is_trained_input(node, x) for x in outputs):
        # Torch would detach it in C++, which drops its class.
        outputs = tuple(x.detach() if _is_trained_input(node, x) else x for x in outputs)
        return outputs if isinstance(result, tuple) else outputs[0]
    return result


def _is_trained_input(node: Any, x: object) -> bool:
    """Whether `x` is a sharded input of the Function, and requires a gradient."""
    return id(x) in getattr(node, "shardplug_trained", ())


def _dirty(node: Any, *tensors: Any) -> None:
    sharded = hasattr(node, "shardplug_inputs")
    if sharded and not node.shardplug_tracked:
        torch.autograd.graph.increment_version(tensors)  # all that the mark would do
        return
    if sharded and any(node.needs_input_grad) and any(x._is_view() for x in tensors):
        raise NotImplementedError(
            f"{node._forward_cls.__name__} writes a view in place, which hides its backward pass "
            "from shardplug. Pass it a clone()"
        )
    _mark_dirty(node, *tensors)


def _non_differentiable(node: Any, *tensors: Any) -> None:
    if any(_is_trained_input(node, x) for x in tensors) and node.shardplug_tracked:
        raise NotImplementedError(
            f"{node._forward_cls.__name__} marks a sharded input as non-differentiable, which "
            "would leave only this rank's part of it. Mark and return its detach()"
        )
    _mark_non_differentiable(node, *tensors)


def _wrap_backward(run: Any) -> Any:
    def backward(node: Any, *grads: Any) -> Any:
        if not _torch.dispatching():
            return run(node, *grads)
        # Zeros for unused outputs are made after the pre-hook, and a tag may come from upstream.
        boxed = len(grads) == 1 and isinstance(grads[0], list)
        outputs = getattr(node, "shardplug_outputs", itertools.repeat(None))
        given = list(map(_as_its_output, grads[0] if boxed else grads, outputs))
        result = run(node, given) if boxed else run(node, *given)
        results = result if isinstance(result, tuple) else (result,)
        inputs = getattr(node, "shardplug_inputs", [])
        if not inputs and not any(map(owning_group, results)):
            return result
        layouts = inputs + [None] * (len(results) - len(inputs))
        return tuple(map(_returned, results, layouts))

    return backward


def _as_its_output(grad: Any, layout: Any) -> Any:
    if not isinstance(grad, ShardedTensor):
        return tagged(grad, layout)
    return grad if layout else grad.local_tensor()


def _returned(grad: Any, layout: Any) -> Any:
    if layout and isinstance(grad, Tensor) and grad.shape != layout.shape:
        grad = grad.sum_to_size(layout.shape)  # as the engine does for a dense gradient
    return returned(grad, layout)


def _hook(node: Any, hook: Any) -> Any:
    """Module hooks are hooks on such a node, and may return gradients in any layout too."""

    def fitting(grads: tuple[Any, ...], given: tuple[Any, ...]) -> Any:
        new = hook(grads, given)
        if not isinstance(new, tuple) or len(new) != len(grads) or not _torch.dispatching():
            return new
        return tuple(map(_returned, new, map(layout_of, grads)))

    return _register_hook(node, fitting)


def _save(node: Any, *tensors: Any) -> None:
    if _torch.dispatching() and any(layouts := _layouts(tensors)):
        node.shardplug_saved = layouts
    _save_for_backward(node, *tensors)


def _saved(node: Any) -> tuple[Any, ...]:
    saved = _saved_tensors.__get__(node)
    if layouts := getattr(node, "shardplug_saved", None):
        return tuple(map(_restored, saved, layouts))
    return saved


def _restored(saved: Any, layout: Any) -> Any:
    return saved if isinstance(saved, ShardedTensor) else tagged(saved, layout)


def _refusing(wrap: Any) -> Any:
    def refusing(tensor: Any, *args: Any) -> Any:
        if any(map(owning_group, tensors_in(tensor))):
            raise NotImplementedError("torch.func transforms do not work on sharded tensors")
        return wrap(tensor, *args)

    return refusing


def install() -> None:
    """Wrap torch's methods."""
    _Node.__init__ = _start
    _Node.mark_dirty = _dirty
    _Node.mark_non_differentiable = _non_differentiable
    for name in ("apply", "apply_boxed"):
        if hasattr(_Node, name):
            setattr(_Node, name, _wrap_backward(getattr(_Node, name)))
    _Node.register_hook = _hook
    _Node.save_for_backward = _save
    _Node.saved_tensors = property(_saved)
    _torch.wrap_transform_entries(_refusing)
    # Checkpointing reads a shape inside an op and again outside it, and must see the same one.
    checks = checkpoint._allowed_determinism_checks_to_fns
    checks["default"] = locally(checks["default"])
