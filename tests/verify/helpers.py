import inspect
from types import SimpleNamespace

import torch
from tests.sharding.helpers import split

import shardplug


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
