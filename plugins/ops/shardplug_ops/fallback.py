"""What an op with no implementation does: gather its operands and run whole on every rank."""

from typing import Any

import torch.distributed as dist

import shardplug
from shardplug import ShardedTensor, rules
from shardplug.errors import UnsupportedOpError
from shardplug_ops._family import Op


def gather_and_run(func: Op, args: Any, kwargs: dict[str, Any], process_group: Any) -> Any:
    """The dense op's result. Gradients, writes to operands and views of them all stay right."""
    tensors = rules.tensors_in((args, kwargs))
    sharded = {id(x): x for x in tensors if isinstance(x, ShardedTensor)}
    rules.announce_fallback(shardplug.op_name(func), sum(x.nbytes for x in sharded.values()))
    if func is dist.irecv:
        raise UnsupportedOpError("irecv cannot write a sharded tensor later. Use recv")

    def run(*args: Any, **kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if isinstance(result, dist.Work) and func is not dist.isend:
            result.wait()  # what a collective writes later would not reach the shards
        return result

    return rules.run_gathered(func, run, args, kwargs)
