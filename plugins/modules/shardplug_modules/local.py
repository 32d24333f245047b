"""Rank-local modules: those with `rank_local = True`, whose inputs and outputs differ by rank."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from shardplug._collectives.group import Group
from shardplug._tensor.sharded import ShardedTensor
from shardplug_modules import paths


def rank_local_paths(root: nn.Module) -> set[str]:
    """The paths of the rank-local modules, and of every module and tensor in them."""
    found = set[str]()
    for path, module in paths.modules_of(root).items():
        if getattr(module, "rank_local", None) is True or (path and paths.parent(path) in found):
            found.update([path], (name for name, _ in paths.own_tensors(module, path)))
    return found


def private_paths(root: nn.Module) -> set[str]:
    """What is in rank-local modules that already hold shards. Each rank's values are its own."""
    local, private = rank_local_paths(root), set[str]()
    for path, x in paths.tensors_of(root).items():
        if path in local and isinstance(x, ShardedTensor):
            while path and paths.parent(path) in local:
                path = paths.parent(path)
            private.add(path)
    return {path for path in local if any(paths.is_inside(path, top) for top in private)}


@contextmanager
def common_generator(
    root: nn.Module, targets: Collection[str], group: Group, src_rank: int, device: torch.device
) -> Iterator[None]:
    """Give all ranks one generator state: for good, unless the targets end up all rank-local."""
    accelerator = None if device.type in ("cpu", "meta") else torch.get_device_module(device)
    own = torch.get_rng_state()
    own_on_device = accelerator.get_rng_state(device) if accelerator else None
    group.broadcast_rng_state(src_rank, device)
    keep = False
    try:
        yield
        keep = not targets or not rank_local_paths(root).issuperset(targets)
    finally:
        # The source goes on from where it is, or it would draw the same numbers twice.
        if not keep and group.rank != src_rank:
            torch.set_rng_state(own)
            if accelerator:
                accelerator.set_rng_state(own_on_device, device)
