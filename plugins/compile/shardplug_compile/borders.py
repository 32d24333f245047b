"""Between sharded tensors outside a compiled graph and plain, local ones inside it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardplug import Layout, PartialTensor, ShardedTensor, layout_of, rules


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


def to_locals(values: Sequence[Any]) -> list[Any]:
    """The values, with each sharded tensor replaced by its local tensor."""
    local = [x.local_tensor() for x in values if isinstance(x, ShardedTensor)]
    aliases = iter(_Aliases.apply(*local) if local else ())
    return [next(aliases) if isinstance(x, ShardedTensor) else x for x in values]


def to_sharded(value: Any, layout: Layout | None) -> Any:
    """The sharded tensor that a value in a graph is the local part of, if it has a layout."""
    # Unlike `from_layout`, a View keeps the layout's strides, and so never copies.
    return value if layout is None else rules.View(layout, _alias)(value)


def _alias(x: Tensor) -> Tensor:
    return x.view(x.shape) if x._is_view() else _Aliases.apply(x)[0]


def reduced(values: Any) -> Any:
    """Nested values, with each pending sum taken, since a graph holds only plain tensors."""
    return rules.map_tensors(
        lambda x: x.as_subclass(Tensor) if isinstance(x, PartialTensor) else x, values
    )


def groups_of(values: Any) -> list[Any]:
    """The groups of the sharded tensors among the values, each once. They need not be a mesh."""
    layouts = filter(None, map(layout_of, values))
    return list(dict.fromkeys(group for layout in layouts for group in layout.groups))


def is_guarded(x: object) -> bool:
    return isinstance(x, ShardedTensor) and x.is_guarded_copy
