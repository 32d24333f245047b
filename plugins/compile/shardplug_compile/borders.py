"""Between sharded tensors outside a compiled graph and plain, local ones inside it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardplug._layout.layout import Layout
from shardplug._tensor.sharded import ShardedTensor, no_view, tag
from shardplug._torch import as_local


class _Aliases(torch.autograd.Function):
    """Aliases that are not views. The compiler would follow a view to its sharded base."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        aliases = tuple(x.detach() for x in tensors)
        pairs = zip(aliases, ctx.needs_input_grad, strict=True)
        ctx.mark_non_differentiable(*(alias for alias, needed in pairs if not needed))
        ctx.set_materialize_grads(False)
        return aliases

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return grads


def locals_of(values: Sequence[Any]) -> list[Any]:
    """The values, with the local tensor of each that is sharded."""
    sharded = [x for x in values if isinstance(x, ShardedTensor)]
    with as_local():
        aliases = iter(_Aliases.apply(*sharded) if sharded else ())
    return [next(aliases) if isinstance(x, ShardedTensor) else x for x in values]


def tagged(value: Any, layout: Layout | None) -> Any:
    """The sharded tensor that a value in a graph stands for, if it has a layout."""
    if layout is None:
        return value
    return tag(value.view(value.shape) if value._is_view() else no_view(value), layout)
