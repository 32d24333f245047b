"""Saving: agree on the state, deal out its pieces, write them, and commit."""

import hashlib
import json
import os
import reprlib
import zlib
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from typing import Any

from torch import Tensor

import shardplug
from shardplug import Box
from shardplug.errors import MismatchError
from shardplug_checkpoint import _boxes, _folder, _manifest, _safetensors, _tensors, _values
from shardplug_checkpoint._manifest import File, Piece, Stored
from shardplug_checkpoint._team import Team
from shardplug_checkpoint._values import Path, name_of

_STEP = 2**22  # bytes copied and written at a time
_REMEDY = (
    "A plain value is saved once, so it must be the same on every rank. To keep each rank's own, "
    "save shardplug.from_local(tensor[None], 0) or the list from all_gather_object"
)

Part = tuple[str, Box]
"""A tensor's name, and a box of it."""


def save(state: Any, path: str, process_group: Any) -> None:
    """Replace the checkpoint in a folder, all at once."""
    team, path = Team.of("save", process_group), _folder.absolute(path)
    with team.agreeing() as facts:
        facts["the path"] = path
        _values.check_root(state)
        tree = _values.snapshot(state, (), {})
        found, leaves = _tensors_and_facts(tree)
    try:
        with team.agreeing() as facts:
            facts.update(leaves)
    except MismatchError as error:
        raise MismatchError(f"{error}. {_REMEDY}") from None
    # In one order on every rank, since a pending sum is taken here.
    tensors = {key: _summed(found[key]) for key in sorted(found, key=repr)}
    names, views, holders = _find_parts(tensors, team)
    distinct = {name: tensors[key] for key, name in names.items()}
    writers = _choose_writers(holders, distinct, team.size)

    with _folder.opened(path, team, writing=True) as folder:
        try:
            with team.agreeing():
                save_id = folder.begin() if team.rank == 0 else None
            save_id = team.exchange(save_id)[0]
            writer = _Writer(views, [part for part in views if writers[part] == team.rank])
            file = os.path.join(path, _manifest.file_name(save_id, team.rank))
            with closing(writer.steps(file)) as steps:
                team.work(f"saving {path}", steps, sum(view.nbytes for view in views.values()))
            reports = team.exchange(writer.report())
            with team.agreeing():
                if team.rank == 0:
                    files, stored = _manifest_entries(reports, save_id, distinct, holders, writers)
                    encoded = _values.encode(tree, names)
                    folder.commit(save_id, files, _manifest.dumps(save_id, files, stored, encoded))
        finally:
            if team.rank == 0:
                folder.tidy()
    team.exchange(None)  # no rank returns while the folder is still changing


def _tensors_and_facts(tree: Any) -> tuple[dict[Path, Tensor], dict[str, str]]:
    """The tensors, and a description of every leaf for the ranks to compare."""
    _tensors.check_byte_order()
    tensors, facts = {}, dict[str, list[str]]()
    for key, value in _values.leaves(tree, Tensor):
        name = name_of(key)
        exact = _values.encode(key, {}, key)
        if isinstance(value, Tensor):
            _tensors.check_storable(value, name)
            if value.is_meta:
                raise ValueError(f"cannot save {name!r}: on the meta device, it has no values")
            tensors[key] = value
            kind = "sharded" if shardplug.layout_of(value) else "plain"
            shown = content = f"a {kind} {value.dtype} tensor of shape {list(value.shape)}"
        else:
            shown, content = reprlib.repr(value), _values.encode(value, {}, key)
        digest = hashlib.blake2b(json.dumps([exact, content]).encode(), digest_size=8).hexdigest()
        # The keys 1 and "1" have one name.
        facts.setdefault(repr(name), []).append(f"{shown} (digest {digest})")
    return tensors, {name: " and ".join(sorted(each)) for name, each in facts.items()}


def _summed(x: Tensor) -> Tensor:
    if isinstance(x, shardplug.PartialTensor):
        return shardplug.full_tensor(x)
    return shardplug.unshard(x, *pending) if (pending := shardplug.pending_groups(x)) else x


def _find_parts(
    tensors: dict[Path, Tensor], team: Team
) -> tuple[dict[Path, str], dict[Part, Tensor], dict[Part, list[int]]]:
    """Each tensor's name, which tied ones share; the parts held here; and every part's holders."""
    with team.agreeing():
        first: dict[Any, int] = {}
        held = [_tensors.held(x) for x in tensors.values()]
        # For each tensor, the index of the first that is the same memory on this rank.
        twins = [first.setdefault(_tensors.identity(x), i) for i, x in enumerate(tensors.values())]
    reports = team.exchange([twins, [list(boxes) for boxes in held]])
    names, views, holders = {}, {}, {}
    tied: dict[tuple[int, ...], str] = {}
    taken = {_safetensors.RESERVED}
    for index, (key, x) in enumerate(tensors.items()):
        # On a rank that holds nothing, different views look alike. So all ranks must see the tie.
        tie = tuple(twins[index] for twins, _ in reports)
        if tie not in tied:
            name = name_of(key).replace("@", "_")
            while name in taken:
                name += "'"
            taken.add(name)
            tied[tie] = name
            ranks = defaultdict(list)
            for rank, (_, boxes) in enumerate(reports):
                for offsets, sizes, _ in boxes[index]:
                    ranks[Box(tuple(offsets), tuple(sizes))].append(rank)
            _check_cover(name_of(key), x, ranks)
            holders.update({(name, box): ranks[box] for box in sorted(ranks)})
            views.update({(name, box): view for box, view in held[index].items()})
        names[key] = tied[tie]
    return names, views, holders


def _check_cover(name: str, x: Tensor, boxes: Iterable[Box]) -> None:
    """Raise unless the boxes that the team holds make up the tensor exactly."""
    if sum(box.numel() for box in boxes) < x.numel():
        raise ValueError(
            f"cannot save {name!r}: some of its shards are on ranks outside the process group. "
            "Pass a group that has all of its ranks"
        )
    try:
        _boxes.check_tiling(boxes, x.shape)
    except ValueError:
        raise MismatchError(
            f"cannot save {name!r}: its replicas are cut differently, so they cannot be compared. "
            "Save one replica, by passing its group as process_group"
        ) from None


def _choose_writers(
    holders: dict[Part, list[int]], tensors: dict[str, Tensor], size: int
) -> dict[Part, int]:
    """A rank for each part. One that several hold goes to whichever has least to write."""
    loads, writers = [0] * size, {}
    for name, box in sorted(holders, key=lambda part: (len(holders[part]), -part[1].numel())):
        rank = writers[name, box] = min(holders[name, box], key=loads.__getitem__)
        loads[rank] += box.numel() * tensors[name].itemsize
    return writers


def _entry(part: Part) -> str:
    """A part's name in its safetensors file."""
    name, box = part
    return f"{name}@{','.join(map(str, box.offsets))}"


class _Writer:
    """Writes the parts that fell to this rank, and checksums the rest, to compare replicas."""

    def __init__(self, views: dict[Part, Tensor], mine: list[Part]) -> None:
        self._views = {_entry(part): view for part, view in views.items()}
        self._file = _safetensors.lay_out({_entry(p): (views[p].dtype, p[1].sizes) for p in mine})
        self._sums: dict[str, str] = {}

    def steps(self, path: str) -> Generator[int, None, None]:
        """Do the work, yielding the number of bytes after each step."""
        for entry in self._views:
            if entry not in self._file.starts:
                yield from map(len, self._chunks(entry))
        if self._file.starts:
            with _safetensors.new_file(path) as descriptor:
                _safetensors.write(descriptor, self._file.header)
                for entry in self._file.starts:
                    for chunk in self._chunks(entry):
                        _safetensors.write(descriptor, chunk)
                        yield len(chunk)

    def report(self) -> list[Any]:
        """For the manifest: the fields of a `File`, where each entry starts, and the checksums."""
        header, starts, size = self._file
        return [[size, len(header), f"{zlib.crc32(header):08x}"], starts, self._sums]

    def _chunks(self, entry: str) -> Iterator[memoryview]:
        """A part's bytes. Its checksums are noted once they have all gone by."""
        view, sums, room = self._views[entry], list[int](), 0
        whole = Box.whole(view.shape)
        for box in _boxes.parts(whole, whole, _STEP // view.itemsize):
            chunk = rest = _tensors.memory(box.of(view))
            while rest:
                if not room:
                    sums.append(0)
                    room = _manifest.BLOCK_SIZE
                head, rest = rest[:room], rest[room:]
                sums[-1], room = zlib.crc32(head, sums[-1]), room - len(head)
            yield chunk
        self._sums[entry] = "".join(f"{value:08x}" for value in sums)


def _manifest_entries(
    reports: list[Any],
    save_id: str,
    tensors: dict[str, Tensor],
    holders: dict[Part, list[int]],
    writers: dict[Part, int],
) -> tuple[dict[str, File], list[Stored]]:
    """What the ranks wrote, provided that the holders of each part had the same bytes."""
    written, starts, sums = zip(*reports, strict=True)
    stored = {
        name: Stored(name, x.dtype, x.shape, shardplug.layout_of(x) is not None, [])
        for name, x in tensors.items()
    }
    for part, ranks in holders.items():
        (name, box), entry, writer = part, _entry(part), writers[part]
        if others := [rank for rank in ranks if sums[rank][entry] != sums[ranks[0]][entry]]:
            remedy = "Replicas of a shard must be equal" if stored[name].sharded else _REMEDY
            raise MismatchError(
                f"save: the values of {name!r} on rank {others[0]} differ from those on rank "
                f"{ranks[0]}. {remedy}"
            )
        file = _manifest.file_name(save_id, writer)
        piece = Piece(box, file, entry, starts[writer][entry], sums[writer][entry])
        stored[name].pieces.append(piece)
    used = sorted(set(writers.values()))
    files = {_manifest.file_name(save_id, rank): File(*written[rank]) for rank in used}
    return files, list(stored.values())
