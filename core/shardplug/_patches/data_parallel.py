"""Keeps `fully_shard` and `ZeroRedundancyOptimizer` off the ranks that already split a parameter.

Each of their ranks works on a chunk or a parameter of its own. Ranks that make different calls on
one sharded tensor would silently get pieces of each other's results.
"""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from shardplug import _torch
from shardplug._tensor.sharded import layout_of


def _refuse_overlap(what: str, parameters: Sequence[Tensor], ranks: Sequence[int]) -> None:
    for layout in filter(None, map(layout_of, parameters)):
        if len(set(layout.group.ranks) & set(ranks)) > 1:
            raise RuntimeError(
                f"{what} over ranks {list(ranks)} cannot take a parameter that is already split "
                f"over ranks {list(layout.group.ranks)}. Leave such parameters out, or give it "
                "one rank from each replica"
            )


def _wrap_fsdp(module: Any) -> None:
    original = module.FSDPParamGroup.__init__

    def init(self: Any, params: Any, modules: Any, info: Any, *args: Any, **kwargs: Any) -> None:
        _refuse_overlap("fully_shard", params, info.mesh.mesh.flatten().tolist())
        original(self, params, modules, info, *args, **kwargs)

    module.FSDPParamGroup.__init__ = init


def _wrap_zero(module: Any) -> None:
    original = module.ZeroRedundancyOptimizer._partition_parameters

    def partition(self: Any, *args: Any, **kwargs: Any) -> Any:
        params = [x for group in self.param_groups for x in group["params"] if x.requires_grad]
        ranks = dist.get_process_group_ranks(self.process_group)
        _refuse_overlap("ZeroRedundancyOptimizer", params, ranks)
        return original(self, *args, **kwargs)

    module.ZeroRedundancyOptimizer._partition_parameters = partition


def install() -> None:
    """Wrap them, if they are ever imported."""
    _torch.when_imported("torch.distributed.fsdp._fully_shard._fsdp_param_group", _wrap_fsdp)
    _torch.when_imported("torch.distributed.optim.zero_redundancy_optimizer", _wrap_zero)
