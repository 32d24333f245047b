import torch
from torch import nn

import shardplug
from shardplug import ChunkShardingSpec, ShardingPlan


def rank():
    return torch.distributed.get_rank()


def cut(dim):
    return ChunkShardingSpec(dim, shardplug.group_of().ranks)


def block(inner=None):
    return nn.Sequential(nn.Linear(4, 7), inner or nn.GELU(), nn.Linear(7, 4))


def split(model):
    """Shard each `block` in the model as Megatron would."""
    plan = {name: cut(x.shape.index(7)) for name, x in model.named_parameters() if 7 in x.shape}
    return shardplug.shard_module(model, ShardingPlan(plan))


def batch(seed, rows=6):
    return torch.randn(rows, 4, generator=torch.Generator().manual_seed(seed))
