"""Where torch has no hook, its own functions are wrapped. They act as before on plain tensors."""

from shardplug import _torch
from shardplug._collectives import group
from shardplug._patches import (
    backward,
    data_parallel,
    dcp,
    ddp,
    functions,
    intakes,
    self_test,
    state_dicts,
)
from shardplug._tensor.sharded import ShardedTensor


def install() -> None:
    """Wrap them, once, before any tensor is sharded."""
    for patch in (backward, data_parallel, dcp, ddp, functions, intakes, state_dicts):
        patch.install()
    for types in _torch.FOREACH_TYPES:
        types.append(ShardedTensor)
    group.requirements.append(self_test.check_torch)
