"""Calls that mix our tensors with another tensor subclass, such as a quantized weight.

Most subclasses switch dispatch off for the ops that they do not know, and would then compute with
this rank's shard. So they are given whole tensors.
"""

from typing import Any

from torch import Tensor

from shardplug._plugins.spellings import op_name
from shardplug._tensor.calls import Args, Kwargs, map_tensors, tensors_in, written
from shardplug._tensor.sharded import ShardedTensor, full_tensor, owning_group
from shardplug._tensor.sums import reduced


def with_whole_tensors(func: Any, types: Args, args: Args, kwargs: Kwargs) -> Any:
    """Call again with plain tensors in place of ours, and pass on any write to them."""
    if any(x.is_nested for x in tensors_in((args, kwargs))):  # these are refused, in `intakes`
        return NotImplemented
    ours = {id(x): x for x in tensors_in((args, kwargs)) if owning_group(x)}
    if not ours or not all(issubclass(kind, Tensor) for kind in types):  # such as a tracer's proxy
        return NotImplemented
    copies = {key: full_tensor(x) for key, x in ours.items() if isinstance(x, ShardedTensor)}
    plain = {key: copies[key] if key in copies else reduced(x) for key, x in ours.items()}
    whole = map_tensors(lambda x: plain.get(id(x), x), (args, kwargs))
    result = func(*whole[0], **whole[1])
    if any(out._base is copy for out in tensors_in(result) for copy in copies.values()):
        raise TypeError(
            f"{op_name(func)} would give another subclass a view of a tensor, and there is only "
            "this rank's part of it to view. Pass it full_tensor(x)"
        )
    for x in (*written(func, args, kwargs), *tensors_in(kwargs.get("out"))):
        if id(x) in copies:
            x.copy_(copies[id(x)])
    originals = {id(plain[key]): x for key, x in ours.items()}
    return map_tensors(lambda out: originals.get(id(out), out), result)
