"""To and from torch's own distributed tensors, and through `torch.distributed.checkpoint`.

Those parts of torch are slow to import, so each function imports what it needs.
"""

from shardplug._interop import dcp
from shardplug._interop.conversions import (
    from_dtensor,
    from_torch_sharded,
    to_dtensor,
    to_torch_sharded,
)

__all__ = ["from_dtensor", "from_torch_sharded", "to_dtensor", "to_torch_sharded"]

dcp.install()
