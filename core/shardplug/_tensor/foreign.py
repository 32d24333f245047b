"""Calls that mix our tensors with another tensor subclass, such as a quantized weight.

Most subclasses switch dispatch off for the ops that they do not know, and would then compute with
this rank's shard. So they are given whole tensors.
"""

from typing import Any

from torch import Tensor

from shardplug._tensor.calls import Args, Kwargs, map_tensors, tensors_in, written
from shardplug._tensor.sharded import full_tensor, owning_group


def with_whole_tensors(func: Any, types: Args, args: Args, kwargs: Kwargs) -> Any:
    """Call again with copies of our tensors, and pass on any write to them."""
    ours = {id(x): x for x in tensors_in((args, kwargs)) if owning_group(x)}
    if not ours or not all(issubclass(kind, Tensor) for kind in types):  # such as a tracer's proxy
        return NotImplemented
    copies = {key: full_tensor(x) for key, x in ours.items()}
    whole = map_tensors(lambda x: copies.get(id(x), x), (args, kwargs))
    result = func(*whole[0], **whole[1])
    for x in (*written(func, args, kwargs), *tensors_in(kwargs.get("out"))):
        if id(x) in copies:
            x.copy_(copies[id(x)])
    originals = {id(copies[key]): x for key, x in ours.items()}
    return map_tensors(lambda out: originals.get(id(out), out), result)
