"""Closes the paths on which torch hands out local data without asking the tensor's class.

A custom `autograd.Function` would get local gradients and saved outputs, and could return a
gradient in the wrong layout. `torch.func` would work on the local tensor.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

from shardplug import _torch
from shardplug._tensor.attributes import locally
from shardplug._tensor.autograd import lent, returned, tagged
from shardplug._tensor.calls import tensors_in
from shardplug._tensor.partial import PartialTensor
from shardplug._tensor.sharded import ShardedTensor, layout_of, owning_group

_Entry, _Node = _torch.FunctionEntry, _torch.FunctionNode
_save_for_backward = _Node.save_for_backward
_saved_tensors = _Node.saved_tensors
_register_hook = _Node.register_hook


def _layouts(values: Any) -> list[Any]:
    """The values' layouts. Sums are taken now, as what autograd hands back has lost its class."""
    for value in values:
        if isinstance(value, PartialTensor):
            with _torch.as_local():
                value._sum.take()
    return [layout_of(value) for value in values]


def _apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    call = super(_Entry, cls).apply
    if not _torch.dispatching():
        return call(*args, **kwargs)
    inputs = _layouts([*args, *kwargs.values()])
    result = call(*args, **kwargs)
    outputs = result if isinstance(result, tuple) else (result,)
    layouts = _layouts(outputs)
    if any(inputs) or any(layouts):
        nodes = (out.grad_fn for out in outputs if isinstance(out, Tensor))
        node: Any = next((node for node in nodes if _torch.is_node_of(node, cls)), None)
        if node is not None:
            node.shardplug_inputs = inputs
            # A pre-hook, so that module hooks, which are hooks on such a node, see the tags too.
            node.register_prehook(lambda grads: tuple(map(lent, grads, layouts)))
            node.shardplug_outputs = layouts
        elif torch.is_grad_enabled() and any(out.grad_fn for out in tensors_in(outputs)):
            raise NotImplementedError(
                f"{cls.__name__} writes a view in place, which hides its backward pass from "
                "shardplug. Pass it a clone()"
            )
    return result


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
    _Entry.apply = classmethod(_apply)
    for name in ("apply", "apply_boxed"):
        if hasattr(_Node, name):
            setattr(_Node, name, _wrap_backward(getattr(_Node, name)))
    _Node.register_hook = _hook
    _Node.save_for_backward = _save
    _Node.saved_tensors = property(_saved)
    _torch.wrap_transform_entries(_refusing)
    # Checkpointing reads a shape inside an op and again outside it, and must see the same one.
    checks = _torch.checkpoint_checks()
    checks["default"] = locally(checks["default"])
