"""Where torch has no hook, its own methods are wrapped. They act as before on plain tensors."""

from shardplug._collectives import group
from shardplug._patches import (
    backward,
    data_parallel,
    dcp,
    ddp,
    functions,
    intakes,
    optimizers,
    self_test,
)


def install() -> None:
    """Wrap them, once, before any tensor is sharded."""
    backward.install()
    data_parallel.install()
    dcp.install()
    ddp.install()
    functions.install()
    intakes.install()
    optimizers.install()
    group.requirements.append(self_test.check_torch)
