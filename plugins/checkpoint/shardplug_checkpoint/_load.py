"""Loading: match the state to the checkpoint, check every byte needed, and only then change it."""

from collections.abc import Iterator
from typing import Any

import torch

from shardplug_checkpoint import _boxes, _folder, _tensors, _values
from shardplug_checkpoint._matching import Fill, Matching
from shardplug_checkpoint._reader import STEP, Reader
from shardplug_checkpoint._team import Team


def load(state: Any, path: str, process_group: Any) -> None:
    """Fill `state` from the checkpoint in a folder."""
    team, path = Team.of("load", process_group), _folder.absolute(path)
    with team.agreeing() as facts:
        facts["the path"] = path
    with _folder.opened(path, team, writing=False):
        with team.agreeing() as facts:
            _values.check_root(state)
            reader = Reader(path)
            for name in list(reader.manifest.files)[team.rank :: team.size]:
                reader.check_file(name)
            matching = Matching(state, reader.manifest.state, team.group)
            fills = list(matching.fills.values())
            total = sum(_tensors.local(x.target).numel() * x.stored.dtype.itemsize for x in fills)
            facts[f"the manifest in {path}"] = reader.manifest.digest
        team.work(f"checking {path}", _check(reader, fills), total)
        team.work(f"loading {path}", _copy(reader, fills), total)
    with team.agreeing():
        matching.finish()


def _check(reader: Reader, fills: list[Fill]) -> Iterator[int]:
    """Read all that `_copy` will, and see that tied tensors were saved with equal values."""
    for fill in fills:
        if not (held := _tensors.held(fill.target)):
            continue
        yield from reader.check(fill.stored, held)
        for name, other in fill.tied.items():
            box = _boxes.around(held)
            for part in _boxes.parts(box, box, STEP // other.dtype.itemsize):
                one, two = (_tensors.memory(reader.read(x, part)) for x in (fill.stored, other))
                if fill.stored.dtype != other.dtype or bytes(one) != bytes(two):
                    raise ValueError(
                        f"cannot load {name!r}: it is tied to {fill.name!r}, but their values "
                        "differ in the checkpoint"
                    )
                yield 0


def _copy(reader: Reader, fills: list[Fill]) -> Iterator[int]:
    """Fill this rank's part of each tensor, yielding the number of bytes after each step."""
    for fill in fills:
        yield from reader.fill(fill.stored, _tensors.held(fill.target))
        # A graph that saved the old values must then refuse to run, on empty ranks too.
        torch.autograd.graph.increment_version(_tensors.local(fill.target))
