"""Makes torchmetrics count a batch once.

It combines the states of all ranks, which would multiply a sum by their number, and repeat every
element of a list.
"""

import functools
import gc
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor

import shardplug
from shardplug_parallel.libraries import copies


def adapt(module: Any) -> None:
    """Wrap the methods of `Metric`, given the module that defines it."""
    kind = module.Metric
    sync, wrap_update = kind.sync, kind._wrap_update

    @functools.wraps(sync)
    def sync_once(
        metric: Any,
        dist_sync_fn: Any = None,
        process_group: Any = None,
        should_sync: bool = True,
        distributed_available: Any = None,
    ) -> None:
        available = distributed_available or metric.distributed_available_fn
        has_own_rule = dist_sync_fn or process_group or metric.process_group
        if should_sync and copies.sharing and not has_own_rule and available():
            ranks = _ranks_that_count(metric)
            should_sync = len(ranks) > 1

            def dist_sync_fn(x: Tensor, group: Any) -> list[Tensor]:
                states = module.gather_all_tensors(shardplug.full_tensor(x), group)
                return [states[rank] for rank in ranks]

        sync(metric, dist_sync_fn, process_group, should_sync, distributed_available)

    kind.sync = sync_once
    kind._wrap_update = lambda metric, update: wrap_update(metric, _noting_groups(update))
    # Each metric wraps its own `update` when it is made, and some may have been made already.
    kinds = [kind]
    for each in kinds:
        kinds += each.__subclasses__()
    for metric in gc.get_referrers(*kinds):
        if type(metric) in kinds and "update" in vars(metric):
            metric.update = _noting_groups(metric.update)


def _noting_groups(update: Callable[..., None]) -> Callable[..., None]:
    """A program may shard tensors and no module. Then only a metric's inputs show the groups."""

    @functools.wraps(update)
    def noting(*args: Any, **kwargs: Any) -> None:
        for x in (*args, *kwargs.values()):
            copies.note_groups([*shardplug.groups_of(x), *shardplug.pending_groups(x)])
        update(*args, **kwargs)

    return noting


def _ranks_that_count(metric: Any) -> list[int]:
    found = copies.compare(metric.metric_state)
    if found.differs:
        warnings.warn(
            f"the state of {type(metric).__name__} differs between ranks that share a model, so it "
            "is combined as their parts of the data. Say so with process_group=, since parts that "
            "happen to be equal would be counted once. If every rank gave it the whole batch, pass "
            "sync_on_compute=False",
            stacklevel=1,
        )
    return [rank for rank in range(shardplug.group_of().size) if rank not in found.copies]
