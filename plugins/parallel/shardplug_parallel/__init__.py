"""The kinds of parallelism, as sharders that work alone or together on a mesh."""

from shardplug import Sharder, hookimpl


@hookimpl
def shardplug_sharders() -> list[type[Sharder]]:
    return []
