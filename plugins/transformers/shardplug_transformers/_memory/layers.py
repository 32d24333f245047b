"""Shortens a model to a few layers, each of which stands for several of its kind."""

import copy
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import nn

# The most layers that are kept only so that uneven shares of the heads can even out.
_LONGEST_CYCLE = 16


def shortened(model: Any, tensor_ranks: int) -> tuple[Any, dict[str, float]]:
    """A copy with fewer layers, and by path, how many each layer stands for if more than itself.

    The first and last of a stack stand only for themselves, as what runs beside them differs.
    """
    config = model.config.get_text_config(decoder=True)
    heads = getattr(config, "num_key_value_heads", None) or getattr(
        config, "num_attention_heads", 0
    )
    # Heads that do not divide go to the ranks in turn, so their shares repeat after these layers.
    cycle = tensor_ranks // math.gcd(tensor_ranks, heads) if isinstance(heads, int) else 1
    cycle = min(cycle, _LONGEST_CYCLE)
    types = getattr(config, "layer_types", None) or ()
    dropped, counts = set[nn.Module](), dict[str, float]()
    for path, stack in _stacks(model):
        kinds = [
            (
                types[at] if len(types) == len(stack) else None,
                *(x.shape for x in layer.parameters()),
            )
            for at, layer in enumerate(stack)
        ]
        first_of_each = max(kinds.index(kind, 1) for kind in set(kinds[1:]))
        kept = 2 + cycle * math.ceil(first_of_each / cycle)
        if kept >= len(stack) or len(set(stack)) < len(stack):
            continue
        wanted, inner = Counter(kinds[1:]), Counter(kinds[1 : kept - 1])
        wanted[kinds[kept - 1]] -= 1
        for at in range(1, kept - 1):
            counts[f"{path}.{at}"] = wanted[kinds[at]] / inner[kinds[at]]
        dropped.update(stack[kept:])
    short = copy.deepcopy(model, {id(layer): None for layer in dropped})
    for _, stack in _stacks(short):
        for key in [key for key, layer in stack._modules.items() if layer is None]:
            del stack._modules[key]
    return short, counts


def _stacks(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.ModuleList]]:
    """The outermost lists of modules, with their paths."""
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList) and len(child) > 1:
            yield prefix + name, child
        else:
            yield from _stacks(child, f"{prefix}{name}.")
