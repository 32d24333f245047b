"""Random ops in a graph, which must run as they do eagerly: all of them, and in their order.

Each rank compiles alone. A rank that holds none of a tensor still draws its values, and if its
compiler dropped that unused draw, the ranks' generators would differ from then on.
"""

import hashlib
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._library.effects import EffectType
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from shardplug import checksum

_SLOT = Ellipsis  # keeps a tensor's place in a call's arguments


class _Draw(NamedTuple):
    """A recorded call of a random op, without its tensors."""

    op: OpOverload
    arguments: Any
    results: list[tuple[Any, ...]]
    """The shape, strides, dtype and device of each."""


# By a key that is the same in every process, as inductor's cache needs.
_recorded: dict[str, _Draw] = {}


def _blanks(tensors: list[Tensor], key: str) -> list[Tensor]:
    return [
        torch.empty_strided(shape, strides, dtype=dtype, device=device)
        for shape, strides, dtype, device in _recorded[key].results
    ]


def _draw(tensors: list[Tensor], key: str) -> list[Tensor]:
    op, arguments, _ = _recorded[key]
    # The strides decide which value goes where, so an op in place gets a tensor that has them.
    given = iter(_blanks(tensors, key) + tensors[1:] if op._schema.is_mutable else tensors)
    args, kwargs = tree_map_only(type(_SLOT), lambda _: next(given), arguments)
    return tree_leaves(op(*args, **kwargs))


_library = torch.library.Library("shardplug_compile", "FRAGMENT")
_library.define("draw(Tensor[] tensors, str key) -> Tensor[]", tags=[torch.Tag.needs_exact_strides])
_library.impl("draw", _draw, "CompositeExplicitAutograd")
torch.library.register_fake("shardplug_compile::draw", _blanks, lib=_library)
_library._register_effectful_op("shardplug_compile::draw", EffectType.ORDERED)


def is_draw(op: OpOverload, args: Any, kwargs: Any) -> bool:
    """Whether this call advances a generator. Attention's kernels do so only with dropout."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    names = [argument.name for argument in op._schema.arguments]
    given = dict(zip(names, args, strict=False)) | kwargs
    return "dropout_p" not in names or bool(given.get("dropout_p"))


def generator_states(devices: Sequence[torch.device]) -> list[str]:
    """A checksum of the CPU's generator, and of each of these accelerators'."""
    states = (torch.get_device_module(device).get_rng_state(device) for device in devices)
    return list(map(checksum, (torch.get_rng_state(), *states)))


def obstacle(op: OpOverload, args: Any, kwargs: Any) -> str | None:
    """Why a graph cannot hold this call of a random op, if it cannot."""
    if any(isinstance(x, torch.Generator) for x in tree_leaves((args, kwargs))):
        return f"passes a generator of its own to {op}"
    if any(argument.alias_info for argument in op._schema.arguments[1:]):
        return f"draws into an argument of {op}"
    return None


def add(graph: fx.Graph, op: OpOverload, arguments: Any, results: list[Tensor]) -> fx.Node:
    """Add a random op, whose tensors are nodes. Returns the node that has its result."""
    tensors = [x for x in tree_leaves(arguments) if isinstance(x, fx.Node)]
    forms = [(x.shape, x.stride(), x.dtype, x.device) for x in results]
    call = _Draw(op, tree_map_only(fx.Node, lambda _: _SLOT, arguments), forms)
    _recorded[key := f"{op} {hashlib.sha256(repr(call[1:]).encode()).hexdigest()[:16]}"] = call
    node = graph.call_function(torch.ops.shardplug_compile.draw.default, (tensors, key))
    if len(op._schema.returns) > 1:
        return node
    node = graph.call_function(operator.getitem, (node, 0))
    if op._schema.is_mutable:
        return graph.call_function(torch.ops.aten.copy_.default, (tensors[0], node))
    return node
