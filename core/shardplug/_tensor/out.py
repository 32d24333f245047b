"""`out=`, served once for all of torch's ops, so that no implementation sees it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardplug._plugins.spellings import op_name
from shardplug._tensor.calls import Args, Kwargs, map_tensors, tensors_in
from shardplug._tensor.sharded import ShardedTensor, group_in

_ACCUMULATE_IN_OUT = {torch.sum, torch.nansum, torch.mean, torch.prod, torch.cumsum, torch.cumprod}


def into(out: Any, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    """Make the call without `out`, and copy its result there. A plain `out` gets all of it."""
    targets = list(tensors_in(out))
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in((out, args, kwargs))):
        raise RuntimeError(
            f"{op_name(func)}: functions with out=... arguments don't support automatic "
            "differentiation, but one of the arguments requires grad"
        )
    if group_in((args, kwargs), None) is None:
        # Factories take their dtype from the destination.
        scratch = map_tensors(lambda x: torch.empty(0, dtype=x.dtype, device=x.device), out)
        kwargs["out"] = scratch
    elif func in _ACCUMULATE_IN_OUT and kwargs.get("dtype") is None:
        kwargs["dtype"] = out.dtype
    result = func(*args, **kwargs)
    pairs = list(zip(targets, tensors_in(result), strict=True))
    for target, value in pairs:
        if not torch.can_cast(value.dtype, target.dtype):
            raise RuntimeError(f"result type {value.dtype} can't be cast to out's {target.dtype}")
        if target.shape != value.shape and isinstance(target, ShardedTensor):
            raise RuntimeError(
                f"a sharded `out` of shape {list(target.shape)} cannot be resized to "
                f"{list(value.shape)}"
            )
    for target, value in pairs:
        (target if target.shape == value.shape else target.resize_(value.shape)).copy_(value)
    return out if isinstance(out, Tensor) else type(result)(targets)
