"""Expert parallelism: each rank holds whole experts, and the tokens travel to them."""

import functools
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn

import shardplug
from shardplug import Budget, ShardedTensor, Sharder, ShardingPlan, ShardingSpec, rules
from shardplug_parallel.routing import can_route, routed_forward, stacked_weights


class Experts(Sharder):
    """Deals the experts of each mixture to the ranks. Their weights then never move.

    A mixture is a module with "experts" in its name or its class's. It holds the experts as a list
    of modules, or as weights that are stacked on dim 0.
    """

    name = "experts"

    def shard(self, module: nn.Module) -> nn.Module:
        group = shardplug.group_of(self.process_group)
        budget = Budget(tuple(group.ranks), [0] * group.size)
        with group.agreeing("Experts"):
            mixtures = dict(_mixtures(module))
            if not mixtures:
                raise ValueError(
                    f"found no experts in this {type(module).__name__}. They must be in a module "
                    'with "experts" in its name or its class\'s: a ModuleList or ModuleDict of '
                    "them, or a module whose 3-dim weights have one expert in each slice of dim 0"
                )
        if group.size == 1:
            return module
        specs = {
            f"{prefix}{name}": spec
            for prefix, mixture in mixtures.items()
            for name, spec in _deal(mixture, budget)
        }
        shardplug.shard_module(module, ShardingPlan(specs), self.src_rank, group)
        for path in specs:
            shardplug.set_role(cast(ShardedTensor, module.get_parameter(path)), group, "compute")
        for mixture in mixtures.values():
            if can_route(mixture):
                mixture.forward = functools.partial(routed_forward, mixture)
        shardplug.register_plugin(_count_tokens, "experts")
        return module


def _describe_histc(input: Tensor, bins: int = 100, min: Any = 0, max: Any = 0) -> Any:
    """With a given range, the ranks' counts add up."""
    labels = range(input.ndim)
    return rules.Dims({input: labels}, [None], summed=labels) if min != max else None


# A router's auxiliary loss counts each expert's tokens with this op, which is not a bundled one.
_count_tokens = rules.labelled(torch.histc, _describe_histc, priority=-50)


def _mixtures(
    module: nn.Module, prefix: str = "", name: str = ""
) -> Iterator[tuple[str, nn.Module]]:
    """The outermost modules that hold experts, each with the prefix of its parameters' paths."""
    names = f"{name} {type(module).__name__}".lower()
    named = "experts" in names and "shared" not in names  # every token goes to a shared expert
    if named and (stacked_weights(module) or _listed(module)):
        yield prefix, module
        return
    for key, child in module.named_children():
        yield from _mixtures(child, f"{prefix}{key}.", key)


def _listed(module: nn.Module) -> dict[str, nn.Module]:
    """The experts by name, if the module is a list of them."""
    is_list = isinstance(module, nn.ModuleList | nn.ModuleDict)
    return dict(module.named_children()) if is_list and list(module.parameters()) else {}


def _deal(mixture: nn.Module, budget: Budget) -> Iterator[tuple[str, ShardingSpec]]:
    """A spec for each of the experts' parameters. The emptiest ranks get the experts left over."""
    stacked, listed = stacked_weights(mixture), _listed(mixture)
    count = len(listed or next(iter(stacked.values())))
    size = sum(x.numel() * x.itemsize for x in mixture.parameters())
    shares = budget.deal(count, size // max(count, 1))
    for name, x in stacked.items():
        yield name, budget.spec(x.shape, 0, shares)
    owners = [rank for rank, share in enumerate(shares) for _ in range(share)]
    for (key, expert), owner in zip(listed.items(), owners, strict=False):
        for name, x in expert.named_parameters(key):
            if x.ndim:
                yield name, budget.spec(x.shape, 0, [0] * owner + [len(x)])
