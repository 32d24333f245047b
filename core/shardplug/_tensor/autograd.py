"""Gradients at the border with user code.

Autograd works on local tensors and drops their class. So each gradient that it hands out is tagged
here, and each that it is handed is cut as its tensor is.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardplug import _torch
from shardplug._layout.layout import Layout
from shardplug._tensor import buckets
from shardplug._tensor.sharded import ShardedTensor, full_tensor, layout_of, retag, tag, to_local
from shardplug._torch import as_local

_stored_grad = _torch.TensorBase.grad.__get__


def from_engine(grad: Any, layout: Layout | None) -> Any:
    """A gradient from the engine, as user code must see it."""
    return grad if grad is None or layout is None else retag(grad, layout)


def to_hook(grad: Any, layout: Layout | None) -> Any:
    """`from_engine`, for a hook, which may keep the gradient."""
    alias = from_engine(grad, layout)
    if alias is not grad:
        alias._engines_gradient = grad  # the engine would write to one that nothing else holds
    return alias


def from_hook(grad: Any, layout: Layout | None) -> Any:
    """A gradient that a hook or a Function returned, in the layout that its tensor has."""
    if layout and type(grad) is ShardedTensor and grad._layout.bare is layout.bare:
        return grad  # the engine would take a new alias for its own, and write to it
    return from_engine(to_engine(grad, layout), layout)


def to_engine(grad: Any, layout: Layout | None) -> Any:
    """A gradient from user code, as the engine must see it."""
    if not isinstance(grad, Tensor):
        return grad
    if layout is None:
        return full_tensor(grad)
    if grad.shape != layout.shape:
        raise RuntimeError(
            f"Mismatch in shape: a gradient of shape {list(grad.shape)} was given for a tensor of "
            f"shape {list(layout.shape)}"
        )
    return to_local(grad, layout)


def _grad_layout(x: ShardedTensor) -> Layout:
    # The engine stores a leaf's gradient in the leaf's order, and any other as contiguous.
    return x._layout.fresh if x.is_leaf else x._layout.with_strides(None)


def get_grad(x: Tensor) -> Tensor | None:
    """`x.grad`. The stored gradient is tagged where it is, so that it stays one object."""
    buckets.settle(x)
    with as_local():
        grad = _stored_grad(x)
        if grad is None or not isinstance(x, ShardedTensor) or isinstance(grad, ShardedTensor):
            return grad
        return tag(grad, _grad_layout(x))


def set_grad(x: Tensor, grad: Tensor | None) -> None:
    buckets.settle(x)
    layout = layout_of(x)
    own = layout_of(grad)
    if not (layout and own and own.bare is layout.bare):
        grad = from_engine(to_engine(grad, layout), layout)
    with as_local():
        x.grad = grad


def register_hook(x: Tensor, hook: Callable[[Tensor], Tensor | None]) -> Any:
    # A leaf's hooks outlive a change of its layout. Any other hook stays with its node's shape.
    attributes = vars(x) if x.is_leaf else {"_layout": layout_of(x)}

    def fitting(grad: Tensor | None) -> Any:
        if grad is None:  # as an unused parameter of a fully sharded layer gets
            return None
        layout = attributes.get("_layout")
        return from_hook(hook(to_hook(grad, layout)), layout)

    with as_local():
        return x.register_hook(fitting)


def tensor_backward(
    x: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> None:
    torch.autograd.backward(x, gradient, retain_graph, create_graph, inputs=inputs)


def backward(tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> None:
    # Dispatch stays on, or recomputation and hooks would skip their collectives.
    roots, seeds = _roots(tensors, grad_tensors)
    _torch.python_body(torch.autograd.backward)(roots, seeds, *args, **kwargs)


def grad(outputs: Any, inputs: Any, grad_outputs: Any = None, **kwargs: Any) -> tuple[Any, ...]:
    if kwargs.get("is_grads_batched"):
        raise NotImplementedError("is_grads_batched does not work on sharded tensors")
    roots, seeds = _roots(outputs, grad_outputs)
    grads = _torch.python_body(torch.autograd.grad)(roots, inputs, seeds, **kwargs)
    if isinstance(grads, dict):
        return {key: from_engine(grads[key], layout_of(inputs[key])) for key in grads}  # type: ignore[return-value]
    return tuple(map(from_engine, grads, map(layout_of, _listed(inputs))))


def _listed(value: Any) -> Sequence[Any]:
    single = isinstance(value, Tensor | torch.autograd.graph.GradientEdge)
    return [value] if single else list(value)


def _roots(outputs: Any, seeds: Any) -> tuple[list[Any], list[Any]]:
    outputs = _listed(outputs)
    seeds = [None] * len(outputs) if seeds is None else _listed(seeds)
    if len(seeds) != len(outputs):
        raise RuntimeError(f"got {len(outputs)} tensors, but {len(seeds)} gradients")
    roots, local_seeds = [], []
    for output, seed in zip(outputs, seeds, strict=True):
        layout = layout_of(output)
        if layout and seed is None:
            if layout.shape.numel() != 1 or output.is_complex():
                raise RuntimeError("grad can be implicitly created only for real scalar outputs")
            seed = torch.ones(layout.shape, dtype=output.dtype, device=output.device)
        local = to_engine(seed, layout)
        # A leaf's `.grad` would take over an alias, and later sums would change the caller's seed.
        local_seeds.append(local.clone() if layout_of(seed) else local)
        with torch.enable_grad():
            roots.append(output.local_tensor() if layout else output)
    return roots, local_seeds
