"""A checkpoint's tensors, whole, in one ordinary safetensors file."""

import os
import secrets
from collections.abc import Generator
from contextlib import ExitStack, closing
from typing import Any

from shardplug import Box
from shardplug_checkpoint import _boxes, _folder, _safetensors, _tensors
from shardplug_checkpoint._manifest import Stored
from shardplug_checkpoint._reader import Reader
from shardplug_checkpoint._team import Team
from shardplug_checkpoint._values import leaves, name_of

_STEP = 2**24  # bytes put together at a time


def export(checkpoint: str, out: str, key: str | None) -> str:
    """Write the tensors under `key`, and say what was written."""
    team = Team("export", None)
    checkpoint, out = (_folder.absolute(os.path.expanduser(path)) for path in (checkpoint, out))
    if not out.endswith(".safetensors"):
        out = os.path.join(out, "model.safetensors")
    folder, name = os.path.split(out)
    if _folder.OWN_FILE.fullmatch(name) or os.path.isdir(out):
        raise ValueError(f"{out} is a folder or a checkpoint's own file: choose another name")
    with _folder.opened(checkpoint, team, writing=False) as source, ExitStack() as files:
        reader = Reader(checkpoint)
        if reader.keep_open(files):
            source.unlock()  # a long export should not hold up the training job's next save
        state = reader.manifest.state
        if key is None:
            key = "model" if isinstance(state, dict) and type(state.get("model")) is dict else ""
        tensors = _select(state, key)
        for file in reader.manifest.files:
            reader.check_file(file)
        layout = _safetensors.lay_out({name: (x.dtype, x.shape) for name, x in tensors.items()})
        _folder.make_folder(folder)
        draft = f"{out}.{secrets.token_hex(4)}.tmp"
        with closing(_steps(reader, tensors, layout, draft, out)) as steps:
            team.work(f"exporting {checkpoint}", steps, layout.size - len(layout.header))
    origin = f" from {key!r}" if key else ""
    return f"wrote {len(tensors)} tensors{origin} to {out} ({layout.size:,} bytes)"


def _select(state: Any, key: str) -> dict[str, Stored]:
    """The tensors whose dotted names start with `key`, under the rest of their names."""
    tensors, prefix = {}, f"{key}." if key else ""
    for path, value in leaves(state, Stored):
        name = name_of(path)
        if isinstance(value, Stored) and (name == key or name.startswith(prefix)):
            name = name.removeprefix(prefix)
            if name in tensors or name == _safetensors.RESERVED:
                raise ValueError(f"the name {name!r} would have two meanings: use --key")
            if not _safetensors.described(value.dtype, value.shape):
                raise ValueError(
                    f"{name!r} is {value.dtype} of shape {list(value.shape)}, which safetensors "
                    "cannot hold: use --key to leave it out"
                )
            tensors[name] = value
    if not tensors:
        holders = {str(path[0]) for path, x in leaves(state, Stored) if path and type(x) is Stored}
        hint = f" under {key!r}. It has some under {sorted(holders)[:10]}" if holders else ""
        raise ValueError(f"the checkpoint has no tensors{hint}")
    return tensors


def _steps(
    reader: Reader,
    tensors: dict[str, Stored],
    layout: _safetensors.FileLayout,
    draft: str,
    out: str,
) -> Generator[int, None, None]:
    """Write `draft` and rename it to `out`, yielding the number of bytes after each step."""
    with _safetensors.new_file(draft) as descriptor:
        _safetensors.write(descriptor, layout.header)
        for stored in map(tensors.__getitem__, layout.starts):
            whole, limit = Box.whole(stored.shape), _STEP // stored.dtype.itemsize
            for box in _boxes.parts(whole, whole, limit) if whole.numel() else ():
                _safetensors.write(descriptor, _tensors.memory(reader.read(stored, box)))
                yield box.numel() * stored.dtype.itemsize
    os.replace(draft, out)
    _folder.sync_folder(os.path.dirname(out))
