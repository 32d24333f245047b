"""Finds a Trainer's checkpoints, and loads what they hold whole into shards."""

import re
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer import TRAINER_STATE_NAME

import shardplug
from shardplug_transformers import _files, _names


def last_whole_checkpoint(output_dir: str) -> str:
    """The latest checkpoint that has the trainer's state, which is written last."""
    folders = (path.parent for path in Path(output_dir).glob(f"checkpoint-*/{TRAINER_STATE_NAME}"))
    steps = {int(m[1]): x for x in folders if (m := re.fullmatch(r"checkpoint-(\d+)", x.name))}
    if not steps:
        raise ValueError(f"cannot resume: {output_dir} has no checkpoint that was saved to its end")
    return str(steps[max(steps)])


def can_load_in_slices(model: Any, folder: str) -> bool:
    """Whether it is a model of transformers' own, and the folder has more than an adapter."""
    has_weights = any(Path(folder, name).is_file() for name in (_files.SINGLE, _files.INDEX))
    return has_weights and isinstance(model, transformers.PreTrainedModel)


@torch.no_grad()
def load_weights(model: Any, folder: str) -> None:
    """Fill a model from the files of `save_pretrained`. Each rank reads only its own slices."""
    with shardplug.group_of().agreeing("loading a checkpoint"):
        stored = _names.stored_tensors(_files.ModelFiles(folder).weights())
        sources, unused = _names.match(model, stored)
        if unused:
            raise ValueError(f"{folder} has {unused[0]!r}, so it is a checkpoint of another model")
        state = model.state_dict(keep_vars=True)
        found = {id(state[key]): (state[key], x) for key, x in sources.items() if key in state}
        unsaved = model._keys_to_ignore_on_save or ()
        for key, x in state.items():
            if id(x) not in found and key not in unsaved and isinstance(x, torch.Tensor):
                raise ValueError(f"{folder} lacks {key!r}, so it is a checkpoint of another model")
    with shardplug.group_of().agreeing("loading a checkpoint"):
        for x, source in found.values():
            layout = shardplug.layout_of(x)
            source.read_into(x.detach().local_tensor() if layout else x.detach(), layout)
            # The reads go straight to memory, unseen by torch.
            torch.autograd.graph.increment_version(x)
