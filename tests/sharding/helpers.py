import torch
import torch.distributed as dist

import shardplug


def chunks(dim, ranks=None):
    return shardplug.ChunkShardingSpec(dim, ranks or range(dist.get_world_size()))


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


def assert_same_gradients(module, dense):
    for found, expected in zip(module.parameters(), dense.parameters(), strict=True):
        assert_close(found.grad, expected.grad)


def sharded_names(module):
    state = module.state_dict()
    return [name for name in state if isinstance(state[name], shardplug.ShardedTensor)]
