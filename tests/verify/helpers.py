import inspect
from types import SimpleNamespace

import torch
import torch.distributed as dist

import shardplug
from shardplug import ChunkShardingSpec


def split(x, dim=0, group=None):
    """`x` cut over all ranks. With 3 ranks and 4 rows, the last rank holds nothing."""
    ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
    sharded = shardplug.shard_tensor(x.detach(), ChunkShardingSpec(dim, ranks), None, group)
    return sharded.requires_grad_(x.requires_grad)


def leaf(*shape, dim=0, dtype=None):
    return split(torch.randn(shape, dtype=dtype, requires_grad=True), dim)


def plug(op, function):
    """Register `function`, which takes the op's arguments, as the plugin "wrong"."""

    def serve(types, args, kwargs, process_group):
        return function(*args, **kwargs)

    marked = shardplug.sharded_op(op, priority=1)(serve)
    shardplug.register_plugin(SimpleNamespace(serve=marked), "wrong")


def on_shards(function):
    """An elementwise implementation, from a function of the local tensor."""
    return lambda x: shardplug.from_layout(function(x.local_tensor()), shardplug.layout_of(x))


def next_line():
    caller = inspect.currentframe().f_back
    return f"{caller.f_code.co_filename}:{caller.f_lineno + 1}"


def scaled_gradient(x, factor):
    """The values of `x`, with a gradient that is `factor` times too large."""
    return x.detach() + factor * (x - x.detach())
