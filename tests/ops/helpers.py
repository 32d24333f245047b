"""What several of these test files need."""

import torch

import shardplug


def split(x, dim=0):
    """`x`, cut along `dim` over all ranks, with no communication of its values."""
    spec = shardplug.ChunkShardingSpec(dim, range(torch.distributed.get_world_size()))
    return shardplug.shard_tensor(x, spec, src_rank=None)
