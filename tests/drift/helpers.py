import torch
from tests.sharding.helpers import chunks
from torch import nn

import shardplug
from shardplug import ShardingPlan


def rank():
    return torch.distributed.get_rank()


def block(inner=None):
    return nn.Sequential(nn.Linear(4, 7), inner or nn.GELU(), nn.Linear(7, 4))


def split(model):
    """Shard each `block` in the model as Megatron would."""
    plan = {key: chunks(x.shape.index(7)) for key, x in model.named_parameters() if 7 in x.shape}
    return shardplug.shard_module(model, ShardingPlan(plan))


def batch(seed, rows=6):
    return torch.randn(rows, 4, generator=torch.Generator().manual_seed(seed))
