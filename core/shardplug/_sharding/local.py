"""Rank-local modules: those with `rank_local = True`, whose inputs and outputs differ by rank."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from shardplug._collectives.group import Group
from shardplug._sharding import paths
from shardplug._tensor.random import sync_generator
from shardplug._tensor.sharded import ShardedTensor


def rank_local_paths(root: nn.Module) -> set[str]:
    """The paths of the rank-local modules, and of every module and tensor in them."""
    found = set[str]()
    for path, module in paths.modules_of(root).items():
        if getattr(module, "rank_local", None) is True or (path and _parent(path) in found):
            found.update([path], (name for name, _ in paths.own_tensors(module, path)))
    return found


def private_paths(root: nn.Module) -> set[str]:
    """What is in rank-local modules that already hold shards. Each rank's values are its own."""
    local, private = rank_local_paths(root), set[str]()
    for path, x in paths.tensors_of(root).items():
        if path in local and isinstance(x, ShardedTensor):
            while path and _parent(path) in local:
                path = _parent(path)
            private.add(path)
    return {path for path in local if any(paths.is_inside(path, top) for top in private)}


@contextmanager
def common_generator(
    root: nn.Module, targets: Collection[str], group: Group, src_rank: int, device: torch.device
) -> Iterator[None]:
    """Give all ranks one generator state: for good, unless the targets end up all rank-local."""
    sources = [torch] if device.type == "cpu" else [torch, torch.get_device_module(device)]
    arguments = [(), (device,)]
    own = [source.get_rng_state(*args) for source, args in zip(sources, arguments, strict=False)]
    sync_generator(group, src_rank, device)
    keep = False
    try:
        yield
        keep = not targets or not rank_local_paths(root).issuperset(targets)
    finally:
        # The source goes on from where it is, or it would draw the same numbers twice.
        if not keep and group.rank != src_rank:
            for source, state, args in zip(sources, own, arguments, strict=False):
                source.set_rng_state(state, *args)


def _parent(path: str) -> str:
    return path.rpartition(".")[0]
