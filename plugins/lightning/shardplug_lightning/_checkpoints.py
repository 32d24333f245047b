"""Checkpoints, as Lightning's usual single file or as a folder to which every rank writes."""

import io
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

import shardplug
from shardplug.collectives import agreeing
from shardplug.rules import find_tensors

_PICKLED = "pickled by torch.save"


def save_file(checkpoint: Mapping[str, Any], write: Callable[[Any], object]) -> None:
    """Gather a tensor at a time to the first rank's CPU, and have that rank `write` the result."""
    world = shardplug.group_of()
    checkpoint = shardplug.gather_state(checkpoint, keep=world.rank == 0)
    with agreeing([world], "saving a checkpoint", slow=True, exact=(OSError, TypeError)):
        if world.rank == 0:
            write(checkpoint)


def save_folder(checkpoint: Mapping[str, Any], path: Any) -> None:
    """Save the entries that hold weights or shards as they are, and the first rank's other entries.

    Those are pickled into one tensor, since hyperparameters and callbacks may hold any object.
    """
    world, buffer = shardplug.group_of(), io.BytesIO()
    state = {key: x for key, x in checkpoint.items() if _has_weights(x)}
    with world.agreeing("saving a checkpoint"):
        torch.save({key: x for key, x in checkpoint.items() if key not in state}, buffer)
    pickled = torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)
    state[_PICKLED] = shardplug.from_local(pickled if world.rank == 0 else pickled[:0], 0)
    shardplug.save(state, path)


class Reader(NamedTuple):
    """Stands in for a `CheckpointIO` while Lightning loads. It leaves only files to that one."""

    files: Any

    def load_checkpoint(self, path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        """The checkpoint. In a folder's, the tensors that were sharded are cut evenly."""
        if not shardplug.group_of().exchange(os.path.isdir(path))[0]:
            return self.files.load_checkpoint(path, weights_only=weights_only)
        state = shardplug.load(dict[str, Any](), path)
        if _PICKLED not in state:
            return state  # `shardplug.save` wrote it
        pickled = io.BytesIO(shardplug.full_tensor(state.pop(_PICKLED)).numpy().tobytes())
        return {**torch.load(pickled, map_location="cpu", weights_only=weights_only), **state}


def _has_weights(entry: Any) -> bool:
    """Whether it has shards, or is the state dict of a module that has none."""
    values = list(entry.values()) if isinstance(entry, Mapping) else []
    is_state_dict = bool(values) and all(isinstance(x, Tensor) for x in values)
    ours = shardplug.ShardedTensor, shardplug.PartialTensor
    return is_state_dict or any(isinstance(x, ours) for x in find_tensors(entry))
