"""Specs, sharded copies and comparisons with dense, for the tests in any folder."""

import torch
import torch.distributed as dist

import shardplug


def chunks(dim=0, ranks=None):
    return shardplug.ChunkShardingSpec(dim, ranks or range(dist.get_world_size()))


def split(x, dim=0, group=None):
    """A new leaf with the values of `x`, cut over all ranks. Its values are not communicated."""
    ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
    sharded = shardplug.shard_tensor(x.detach(), chunks(dim, ranks), None, group)
    return sharded.requires_grad_(x.requires_grad)


def built_on(rank, build):
    """What `build` gives with that rank's seed. Each rank is left with a seed of its own."""
    torch.manual_seed(100 + rank)
    module = build()
    torch.manual_seed(200 + dist.get_rank())
    return module


def assert_close(found, expected):
    torch.testing.assert_close(shardplug.full_tensor(found), expected, rtol=1e-4, atol=1e-5)


def assert_same_state(module, dense):
    assert list(module.state_dict()) == list(dense.state_dict())
    for name, value in module.state_dict().items():
        assert torch.equal(shardplug.full_tensor(value), dense.state_dict()[name]), name


def assert_same_gradients(module, dense, allow_unused=False):
    for (path, found), expected in zip(module.named_parameters(), dense.parameters(), strict=True):
        if allow_unused and expected.grad is None:
            assert found.grad is None, path
        else:
            assert found.grad is not None, path
            assert_close(found.grad, expected.grad)


def sharded_names(module):
    state = module.state_dict()
    return [name for name in state if isinstance(state[name], shardplug.ShardedTensor)]
