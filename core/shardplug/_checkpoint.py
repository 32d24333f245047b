"""`save` and `load`, which plugins serve."""

import os
from typing import Any, TypeVar

from shardplug._drift.checks import read_all
from shardplug._plugins.registry import op_table
from shardplug.errors import CheckpointError

_State = TypeVar("_State")


def save(state: Any, path: str | os.PathLike[str], process_group: Any = None) -> None:
    """Write nested dicts of tensors, plain values, modules and optimizers to the folder `path`.

    Every rank of the group calls it. The folder keeps its old checkpoint until the new is whole.
    """
    read_all()
    _serve("save", state, path, process_group)


def load(state: _State, path: str | os.PathLike[str], process_group: Any = None) -> _State:
    """Fill `state` in place from a checkpoint, whatever ranks and layouts saved it, and return it.

    Every rank of the group calls it. If the checkpoint is damaged or does not fit, nothing changes.
    """
    _serve("load", state, path, process_group)
    return state


def _serve(verb: str, state: Any, path: str | os.PathLike[str], process_group: Any) -> None:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{verb}(state, path) needs a path second, not a {type(path).__name__}")
    if not (text := os.path.expanduser(os.fsdecode(path))):
        raise ValueError(f"{verb} needs a path, not an empty string")
    hooks = op_table().hooks(f"shardplug_{verb}").values()
    if not any(hook(state, text, process_group) for hook in hooks):
        raise CheckpointError(
            f"no plugin can {verb} {text!r}. The bundled `checkpoint` plugin takes folders but "
            "not URLs, and `shardplug list-plugins` shows whether it is on"
        )
