"""Stops DistributedDataParallel from broadcasting or averaging shards that differ by rank."""

import gc
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from shardplug._collectives.group import Group
from shardplug._modules import named_tensors, rank_local_modules
from shardplug._patches.wrapping import wrap
from shardplug._runtime import group_of
from shardplug._tensor import buckets
from shardplug._tensor.sharded import layout_of

_wrappers: WeakSet[DistributedDataParallel] = WeakSet()
# This file loads at shardplug's first use, by when the program may already have made a wrapper.
_may_have_missed_some = dist.is_initialized()


def is_held(tensor: Tensor) -> bool:
    """Whether a live DistributedDataParallel wrapper synchronises this tensor."""
    global _may_have_missed_some
    if _may_have_missed_some:
        _may_have_missed_some = False
        classes = [DistributedDataParallel]
        for each in classes:
            classes += each.__subclasses__()
        # Every instance refers to its class, so the garbage collector can find them.
        _wrappers.update(x for x in gc.get_referrers(*classes) if type(x) in classes)
    return any(
        x is tensor and path not in wrapper.parameters_to_ignore
        for wrapper in _wrappers
        if hasattr(wrapper, "reducer")
        for path, x in named_tensors(wrapper.module).items()
    )


def parallelized_over(module: nn.Module) -> list[Group]:
    """The axes of several ranks that `parallelize` noted on this module, if it was given to it."""
    return [axis for axis in vars(module).get("_shardplug_axes", ()) if axis.size > 1]


def _guard(wrapper: DistributedDataParallel, module: nn.Module) -> None:
    """Have the wrapper skip rank-local shards, and refuse any others that its ranks split.

    This runs as the wrapper stores its module. By then it knows its group, and has sent nothing.
    """
    _wrappers.add(wrapper)
    ranks = set(dist.get_process_group_ranks(wrapper.process_group))
    for axis in (axis for each in module.modules() for axis in parallelized_over(each)):
        if len(ranks.intersection(axis.ranks)) > 1:
            raise RuntimeError(
                f"DistributedDataParallel over ranks {sorted(ranks)} cannot wrap a model that "
                f"shardplug.parallelize has spread over ranks {list(axis.ranks)}, since those must "
                "all get the same batch. Leave the wrapper out, and pass data= to parallelize"
            )
    rank_local = rank_local_modules(module)
    for prefix, each in rank_local.items():
        if (averages := getattr(each, "averages_gradients", None)) and averages(ranks):
            for path in named_tensors(each, prefix):
                _skip(wrapper, path)
    sharded = {
        path: layout
        for path, x in named_tensors(module).items()
        if (layout := layout_of(x)) and path not in wrapper.parameters_to_ignore
    }
    if not sharded:
        return
    with group_of(wrapper.process_group).agreeing("DistributedDataParallel") as facts:
        for path, layout in sharded.items():
            axes = [set(group.ranks) for group in layout.groups]
            if ranks in axes and path.rpartition(".")[0] in rank_local:
                _skip(wrapper, path)
            elif owners := next((axis for axis in axes if len(axis & ranks) > 1), None):
                raise RuntimeError(
                    f"DistributedDataParallel over ranks {sorted(ranks)} would overwrite the "
                    f"shards of {path!r}, which is split over ranks {sorted(owners)}. Use "
                    "shardplug.parallelize(model, data=...) in its place, or give it a group with "
                    "one rank from each replica"
                )
            else:
                held = layout.pieces(torch.empty(layout.local_shape, device="meta"))
                facts[f"the part of {path!r} that they hold"] = [box[:2] for box in held]


def _skip(wrapper: DistributedDataParallel, path: str) -> None:
    # Torch looks up the root's own tensors with a dot in front.
    wrapper.parameters_to_ignore.update((path, f".{path}"))


def _set_attribute(wrapper: DistributedDataParallel, name: str, value: Any) -> None:
    # Torch has a registration hook for all modules, but it would break compiled graphs.
    if name == "module" and isinstance(value, nn.Module):
        _guard(wrapper, value)
        for x in value.parameters():
            if vars(x).get(buckets.MARK):  # the wrapper would miss a sum that is put off
                buckets.settle(x)
                vars(x)[buckets.MARK] = False
    super(DistributedDataParallel, wrapper).__setattr__(name, value)


def _set_state(set_state: Any, wrapper: DistributedDataParallel, state: Any) -> None:
    # A copied or unpickled wrapper gets its module without an assignment.
    set_state(wrapper, state)
    _wrappers.add(wrapper)


def install() -> None:
    """Wrap the two ways in which a wrapper gets its module."""
    DistributedDataParallel.__setattr__ = _set_attribute  # type: ignore[assignment, method-assign]
    wrap(DistributedDataParallel, "__setstate__", _set_state)
