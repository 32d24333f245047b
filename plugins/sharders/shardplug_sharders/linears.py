"""Sharders for `Linear` layers.

Which layer feeds which is guessed from their order and sizes. A wrong guess costs communication,
and changes no result.
"""

from collections.abc import Iterator
from typing import Any

from torch import nn

from shardplug import Budget, ShardingPlan
from shardplug_sharders._base import Block, BlockSharder, by_inputs, by_outputs

_HEAD_COUNTS = ("num_heads", "n_heads", "n_head", "nhead", "num_attention_heads")
# These mix the features that a pair would keep apart.
_MIXING = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.Softmax, nn.LogSoftmax)
# Below this many weights, a collective of its own costs a lone layer more than splitting saves.
_LARGE = 2**20


class LinearPairs(BlockSharder):
    """Splits a Linear's outputs and the next one's inputs, for one all-reduce between them both."""

    name = "linear-pairs"

    @classmethod
    def accepts(cls, module: nn.Module) -> bool:
        return len(_linears(module)) > 1 and not isinstance(module, nn.ModuleDict)

    def blocks(self, module: nn.Module) -> Iterator[Block]:
        if not isinstance(module, nn.Sequential) and (block := _fan_in(module)):
            yield block
        elif not _head_width(module, 1):
            yield from _chain(module)


class LoneLinear(BlockSharder):
    """Splits one Linear. `auto_plan` uses it for a large one, or if memory is short."""

    name = "linear"
    module_types = (nn.Linear,)
    priority = -110

    def propose(self, module: Any, budget: Budget) -> ShardingPlan | None:
        large = module.in_features * module.out_features >= _LARGE
        return super().propose(module, budget) if large or budget.tight else None

    def blocks(self, module: Any) -> Iterator[Block]:
        # Summing an output as wide as a vocabulary would cost more than leaving it split.
        if module.out_features >= 8 * module.in_features:
            yield Block(module.out_features, by_outputs(""))
        else:
            yield Block(module.in_features, by_inputs(""))


def _linears(module: nn.Module) -> dict[str, nn.Linear]:
    return {name: x for name, x in module.named_children() if isinstance(x, nn.Linear)}


def _head_width(module: nn.Module, width: int) -> int | None:
    """The size of a head, if the module is attention over `width` features."""
    for name in ("head_dim", *_HEAD_COUNTS):
        if type(value := getattr(module, name, None)) is int and value > 0:
            return value if name == "head_dim" else max(width // value, 1)
    return None


def _fan_in(module: nn.Module) -> Block | None:
    """Layers that read one input and meet in another: a gated MLP, or attention."""
    linears = _linears(module)
    for name, last in reversed(linears.items()):
        firsts = {key: x for key, x in linears.items() if key != name}
        if any(x.in_features != last.out_features for x in firsts.values()):
            continue
        inner, widths = last.in_features, sorted(x.out_features for x in firsts.values())
        head = _head_width(module, inner)
        if head and widths == [3 * inner]:  # a fused q, k and v
            units, parts = inner // head, 3
        elif head and len(widths) == 3 and widths[0] == widths[1] and widths[2] == inner:
            # Separate k, v and q. The first two may have fewer heads.
            units, parts = widths[0] // head, 1
        elif not head and inner != last.out_features and widths in ([inner] * 2, [2 * inner]):
            # A gate and an up projection, separate or fused.
            units, parts = inner, 2 if len(widths) == 1 else 1
        else:
            continue
        if units and not any(width % units for width in (inner, *widths)):
            members = by_inputs(f"{name}.")
            for key in firsts:
                members = by_outputs(f"{key}.", parts) | members
            return Block(units, members)
    return None


def _chain(module: nn.Module) -> Iterator[Block]:
    """Pairs of layers that follow each other, with only work on single features between them."""
    first: tuple[str, nn.Linear] | None = None
    parts = 1
    for name, child in module.named_children():
        if not isinstance(child, nn.Linear):
            if isinstance(child, nn.GLU):  # it multiplies one half of the features by the other
                parts = 2
            elif isinstance(child, _MIXING) or next(child.children(), None) is not None:
                first = None
        elif first and first[1].out_features == parts * child.in_features:
            yield Block(
                child.in_features, by_outputs(f"{first[0]}.", parts) | by_inputs(f"{name}.")
            )
            first = None
        else:
            first, parts = (name, child), 1
