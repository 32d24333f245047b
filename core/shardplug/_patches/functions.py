"""Makes custom `autograd.Function`s work on sharded tensors, and `torch.func` refuse them.

Autograd knows only local tensors. Left alone, a Function's `backward` would get local gradients and
saved outputs, and could return a gradient in the wrong layout. So the layouts are noted on the
Function's `ctx`, which is also its node in the graph, and put back in the backward pass.
"""

import functools
import itertools
import threading
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.utils import checkpoint

from shardplug import _torch
from shardplug._patches.wrapping import wrap
from shardplug._tensor.attributes import locally
from shardplug._tensor.autograd import from_engine, from_hook, to_hook
from shardplug._tensor.calls import tensors_in
from shardplug._tensor.partial import reduced
from shardplug._tensor.sharded import ShardedTensor, layout_of, owning_groups, pending_groups

_Node = _torch.FunctionNode
_saved_tensors = _Node.saved_tensors


def _layouts(values: Any) -> list[Any]:
    """Return each value's layout. Partial tensors are reduced, as autograd drops their class."""
    for value in values:
        if pending_groups(value):
            reduced(value)
    return [layout_of(value) for value in values]


class _Starting(threading.local):
    node: Any = None
    """The context that `apply` has just made, until it looks up `forward`."""


_starting = _Starting()


class _Forward(staticmethod):  # type: ignore[type-arg]
    """Replaces a Function's `forward`. `apply` gets a wrapper, and all others the original.

    `apply` itself cannot be wrapped. It is written in C++ from torch 2.14 on, and programs bind it
    before shardplug is imported, as in `swish = Swish.apply`.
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
        # Module hooks are hooks on such a node. With a pre-hook, they get sharded gradients too.
        node.register_prehook(lambda grads: tuple(map(to_hook, grads, layouts)))
    elif any(_is_trained_input(node, x) for x in outputs):
        # Torch would detach it in C++, which drops its class.
        outputs = tuple(x.detach() if _is_trained_input(node, x) else x for x in outputs)
        return outputs if isinstance(result, tuple) else outputs[0]
    return result


def _is_trained_input(node: Any, x: object) -> bool:
    """Whether `x` is a sharded input of the Function, and requires a gradient."""
    return id(x) in getattr(node, "shardplug_trained", ())


def _mark_dirty(mark: Any, node: Any, *tensors: Any) -> None:
    sharded = hasattr(node, "shardplug_inputs")
    if sharded and not node.shardplug_tracked:
        torch.autograd.graph.increment_version(tensors)  # all that the mark would do
        return
    if sharded and any(node.needs_input_grad) and any(x._is_view() for x in tensors):
        raise NotImplementedError(
            f"{node._forward_cls.__name__} writes a view in place, which hides its backward pass "
            "from shardplug. Pass it a clone()"
        )
    mark(node, *tensors)


def _mark_non_differentiable(mark: Any, node: Any, *tensors: Any) -> None:
    if any(_is_trained_input(node, x) for x in tensors) and node.shardplug_tracked:
        raise NotImplementedError(
            f"{node._forward_cls.__name__} marks a sharded input as non-differentiable, which "
            "would leave only this rank's part of it. Mark and return its detach()"
        )
    mark(node, *tensors)


def _run_backward(run: Any, node: Any, *grads: Any) -> Any:
    """Give `backward` sharded gradients, and put those that it returns in the inputs' layouts."""
    if not _torch.dispatching():
        return run(node, *grads)
    # The pre-hook is not enough. Torch makes the zeros for unused outputs after it, and the
    # gradient of a plain output may still have its class from an earlier node.
    boxed = len(grads) == 1 and isinstance(grads[0], list)
    outputs = getattr(node, "shardplug_outputs", itertools.repeat(None))
    given = list(map(_as_its_output, grads[0] if boxed else grads, outputs))
    result = run(node, given) if boxed else run(node, *given)
    results = result if isinstance(result, tuple) else (result,)
    inputs = getattr(node, "shardplug_inputs", [])
    if not inputs and not any(map(owning_groups, results)):
        return result
    layouts = inputs + [None] * (len(results) - len(inputs))
    return tuple(map(_returned, results, layouts))


def _as_its_output(grad: Any, layout: Any) -> Any:
    """Make a gradient sharded if its output has a layout, and plain if it has none."""
    if not isinstance(grad, ShardedTensor):
        return from_engine(grad, layout)
    return grad if layout else grad.local_tensor()


def _returned(grad: Any, layout: Any) -> Any:
    if layout and isinstance(grad, Tensor) and grad.shape != layout.shape:
        grad = grad.sum_to_size(layout.shape)  # as the engine does for a dense gradient
    return from_hook(grad, layout)


def _register_hook(register: Any, node: Any, hook: Any) -> Any:
    """Module hooks are hooks on such a node, and may return gradients in any layout too."""

    def fitting(grads: tuple[Any, ...], given: tuple[Any, ...]) -> Any:
        new = hook(grads, given)
        if not isinstance(new, tuple) or len(new) != len(grads) or not _torch.dispatching():
            return new
        return tuple(map(_returned, new, map(layout_of, grads)))

    return register(node, fitting)


def _save_for_backward(save: Any, node: Any, *tensors: Any) -> None:
    if _torch.dispatching() and any(layouts := _layouts(tensors)):
        node.shardplug_saved = layouts
    save(node, *tensors)


def _saved(node: Any) -> tuple[Any, ...]:
    """`ctx.saved_tensors`, with their layouts. Autograd drops the class of a saved output."""
    return _with_layouts(_saved_tensors.__get__(node), node)


def _checkpoint_inputs(get: Any, frame: Any) -> list[Any]:
    """A checkpoint's inputs. They lose their class to saved-tensor hooks, as an outer one has."""
    return list(_with_layouts(get(frame), frame))


def _with_layouts(saved: Any, keeper: Any) -> tuple[Any, ...]:
    if layouts := getattr(keeper, "shardplug_saved", None):
        pairs = zip(saved, layouts, strict=True)
        with torch.enable_grad():  # or they would no longer require gradients
            return tuple(
                x if isinstance(x, ShardedTensor) else from_engine(x, layout) for x, layout in pairs
            )
    return tuple(saved)


def _enter_transform(enter: Any, tensor: Any, *args: Any) -> Any:
    """Refuse a sharded argument of a `torch.func` transform, which would see the local tensor."""
    if any(map(owning_groups, tensors_in(tensor))):
        raise NotImplementedError("torch.func transforms do not work on sharded tensors")
    return enter(tensor, *args)


def install() -> None:
    """Wrap torch's methods."""
    _Node.__init__ = _start
    _Node.saved_tensors = property(_saved)
    wrap(_Node, "save_for_backward", _save_for_backward)
    wrap(_Node, "mark_dirty", _mark_dirty)
    wrap(_Node, "mark_non_differentiable", _mark_non_differentiable)
    wrap(_Node, "register_hook", _register_hook)
    for name in ("apply", "apply_boxed"):
        if hasattr(_Node, name):
            wrap(_Node, name, _run_backward)
    wrap(import_module("torch._functorch.vmap"), "_add_batch_dim", _enter_transform)
    wrap(import_module("torch._functorch.eager_transforms"), "_wrap_for_grad", _enter_transform)
    if hasattr(checkpoint._CheckpointFrame, "save_inputs"):  # an older torch uses a Function
        wrap(checkpoint._CheckpointFrame, "save_inputs", _save_for_backward)
        wrap(checkpoint._CheckpointFrame, "get_inputs", _checkpoint_inputs)
    # Checkpointing compares a shape that it read inside an op, which is local, with a later one.
    checks = checkpoint._allowed_determinism_checks_to_fns
    checks["default"] = locally(checks["default"])
