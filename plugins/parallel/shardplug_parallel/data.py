"""Data parallelism: each rank works on a part of the batch."""

import torch
from torch import nn

import shardplug
from shardplug import Sharder, ShardingPlan, collectives
from shardplug_parallel.inputs import cut_inputs


class Data(Sharder):
    """Cuts a root's inputs on dim 0, and sums the gradients of its parameters in buckets."""

    name = "data"

    def shard(self, module: nn.Module) -> nn.Module:
        group = shardplug.group_of(self.process_group)
        shardplug.shard_module(module, ShardingPlan({}), self.src_rank, group)
        cut_inputs(module, 0, group)
        sum_in_buckets(module)
        return module


def sum_in_buckets(root: nn.Module) -> None:
    """Bucket the gradient sums of a root's parameters, over any axes, and give it `no_sync()`."""
    if vars(root).get("no_sync") is not collectives.no_sync:
        collectives.bucket_gradients(root)
        root.register_forward_pre_hook(_mark)  # for parameters that are added or copied later
        if not hasattr(root, "no_sync"):
            vars(root)["no_sync"] = collectives.no_sync


def _mark(root: nn.Module, args: object) -> None:
    if torch.is_grad_enabled():
        collectives.bucket_gradients(root)
