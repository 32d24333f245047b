"""The kinds of parallelism, as sharders that work alone or together on a mesh."""

from shardplug import Sharder, hookimpl
from shardplug_parallel.axes import Axes
from shardplug_parallel.compose import axes_of, parallelize
from shardplug_parallel.data import Data

__all__ = [
    "Axes",
    "Data",
    "axes_of",
    "parallelize",
]


@hookimpl
def shardplug_sharders() -> list[type[Sharder]]:
    return [
        Data,
    ]
