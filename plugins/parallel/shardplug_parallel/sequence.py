"""Sequence parallelism: between the blocks of a tensor-parallel model, a rank has some tokens."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

import shardplug
from shardplug import Group, Layout, Sharder, Split, layout_of
from shardplug_parallel.data import sum_in_buckets


class Sequence(Sharder):
    """Cuts the [batch, tokens, features] values between a model's blocks by token.

    The model's weights must already be split over the group. Each block then gathers its input,
    and ends in a reduce-scatter instead of an all-reduce.
    """

    name = "sequence"

    def shard(self, module: nn.Module) -> nn.Module:
        group = shardplug.group_of(self.process_group)
        if group.size == 1:
            return module
        with group.agreeing("Sequence") as facts:
            if not (weights := _split_weights(module, group)):
                raise ValueError(
                    "sequence parallelism builds on tensor parallelism, but no weight of this "
                    f"{type(module).__name__} is split over {group}. Split the weights first, or "
                    "leave out sequence_parallel if auto_plan finds none to split"
                )
            facts["the number of split weights"] = len(weights)
        for x in weights:  # or a long sequence would make it cheaper to gather the weights
            shardplug.set_role(x, group, "compute")
        sum_in_buckets(module)  # the norms now see different tokens on each rank
        hooks = _ByToken(group)
        for each in module.modules():
            if _split_weights(each, group, recurse=False):
                each.register_forward_hook(hooks.scatter_sum)
            if isinstance(each, nn.ModuleList | nn.Sequential):
                # A layer has blocks of its own, unlike the steps of one block.
                for layer in each.children():
                    if any(_split_weights(block, group) for block in layer.children()):
                        layer.register_forward_pre_hook(hooks.cut_input)
        return module


def _split_weights(module: nn.Module, group: Group, recurse: bool = True) -> list[Any]:
    return [
        x
        for x in module.parameters(recurse)
        if (layout := layout_of(x))
        and group in layout.groups
        and layout.roles.get(group) != "storage"
    ]


@dataclass(frozen=True)
class _ByToken:
    """The hooks. A cut changes no value, so they may pass over what they do not recognise."""

    group: Group

    def __deepcopy__(self, memo: object) -> "_ByToken":
        return self  # a group cannot be copied

    def cut_input(self, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if args and _has_tokens(args[0]) and self.group not in shardplug.groups_of(args[0]):
            return self._cut(args[0]), *args[1:]
        return None

    def scatter_sum(self, module: nn.Module, args: object, output: Any) -> Any:
        pending = _has_tokens(output) and self.group in shardplug.pending_groups(output)
        return self._cut(output) if pending else output

    def _cut(self, x: Tensor) -> Tensor:
        layout = layout_of(x)
        split = layout.even_split(1, self.group) if layout else Split.even(x.shape[1], self.group)
        cut = Layout(x.shape, 1, split, x.stride())
        return shardplug.reshard(x, layout.joined(cut) if layout else cut)


def _has_tokens(x: object) -> bool:
    return isinstance(x, Tensor) and x.ndim == 3 and not shardplug.special_kind(x)
