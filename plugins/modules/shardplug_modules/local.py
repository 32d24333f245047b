"""What `shard_module` spares in rank-local modules, whose inputs and outputs differ by rank."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from shardplug import Group, ShardedTensor, rank_local_modules
from shardplug_modules import paths


def per_rank_paths(root: nn.Module) -> set[str]:
    """Return the paths of the tensors that may differ by rank, and so must not be broadcast.

    They are all the tensors of each rank-local module that already holds shards.
    """
    found = set[str]()
    for prefix, module in rank_local_modules(root).items():
        tensors = paths.tensors_of(module, prefix)
        if any(isinstance(x, ShardedTensor) for x in tensors.values()):
            found.update(tensors)
    return found


@contextmanager
def shared_rng_state(
    root: nn.Module, targets: Collection[str], group: Group, src_rank: int, device: torch.device
) -> Iterator[None]:
    """Give all ranks the generator state of `src_rank`, for a block that shards `targets`.

    The ranks get their own states back if the block fails, or if it leaves every target rank-local.
    """
    accelerator = None if device.type in ("cpu", "meta") else torch.get_device_module(device)
    own = torch.get_rng_state()
    own_on_device = accelerator.get_rng_state(device) if accelerator else None
    group.broadcast_rng_state(src_rank, device)
    restore = True
    try:
        yield
        local = rank_local_modules(root)
        restore = bool(targets) and all(x in local or paths.parent(x) in local for x in targets)
    finally:
        # The source keeps its new state, or it would draw the same numbers twice.
        if restore and group.rank != src_rank:
            torch.set_rng_state(own)
            if accelerator:
                accelerator.set_rng_state(own_on_device, device)
