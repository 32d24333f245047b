"""Plans any module from a trace of it, and from what the op table says of each op's dims."""

from shardplug_planner.hollow import HollowMode
from shardplug_planner.sharder import TracingSharder
from shardplug_planner.speeds import measure_speeds

__all__ = ["HollowMode", "TracingSharder", "measure_speeds"]
