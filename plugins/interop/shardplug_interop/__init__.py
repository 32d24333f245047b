"""To and from torch's own distributed tensors.

Those parts of torch are slow to import, so each function imports what it needs.
"""

from shardplug_interop.conversions import (
    from_dtensor,
    from_torch_sharded,
    to_dtensor,
    to_torch_sharded,
)

__all__ = ["from_dtensor", "from_torch_sharded", "to_dtensor", "to_torch_sharded"]
