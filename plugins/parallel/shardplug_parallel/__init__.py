"""The kinds of parallelism, as sharders that work alone or together on a mesh."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from shardplug import Sharder, hookimpl, rank_local_modules
from shardplug_parallel import samples
from shardplug_parallel.axes import Axes
from shardplug_parallel.compose import axes_of, module_groups, parallelize
from shardplug_parallel.context import Context
from shardplug_parallel.data import Data
from shardplug_parallel.experts import Experts
from shardplug_parallel.fully_sharded import FullySharded
from shardplug_parallel.libraries import copies
from shardplug_parallel.sequence import Sequence

__all__ = [
    "Axes",
    "Context",
    "Data",
    "Experts",
    "FullySharded",
    "Sequence",
    "axes_of",
    "module_groups",
    "parallelize",
]


@hookimpl
def shardplug_module_sharded(module: Any) -> None:
    if not rank_local_modules(module):  # or each rank gives it a batch of its own
        copies.note_groups(module_groups(module))


@hookimpl
def shardplug_sharders() -> list[type[Sharder]]:
    return [
        Context,
        Data,
        FullySharded,
        Experts,
        Sequence,
    ]


@hookimpl
def shardplug_sample_modules() -> Iterator[tuple[Sharder, partial[Any]]]:
    return samples.modules()
