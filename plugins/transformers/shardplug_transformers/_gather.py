"""Gathers a state dict for the rank that saves it."""

import itertools
from collections.abc import Mapping
from typing import Any

from torch import Tensor

import shardplug
from shardplug import Group, PartialTensor, ShardedTensor


def groups_in(*states: Mapping[str, Any]) -> list[Group]:
    """The groups that gathering these states takes.

    A tensor may be a pending sum, as PEFT's trainable tokens are when it has just looked them up.
    """
    tensors = (x for state in states for x in state.values() if isinstance(x, Tensor))
    axes = ((*shardplug.groups_of(x), *shardplug.pending_groups(x)) for x in tensors)
    return list(dict.fromkeys(itertools.chain(*axes)))


def gathered(state: Mapping[str, Any], keep: bool) -> dict[str, Any]:
    """The state with whole tensors on the CPU. Ranks that do not `keep` them only take part.

    Tied tensors stay tied, and plain ones are returned as they are.
    """
    whole: dict[int, Tensor | None] = {}
    for x in state.values():
        if isinstance(x, ShardedTensor | PartialTensor) and id(x) not in whole:
            value = shardplug.full_tensor(x.detach())
            whole[id(x)] = value.cpu() if keep else None
    return {name: whole.get(id(x), x) for name, x in state.items()}
