"""Parameters and buffers that are not plain memory: sparse, quantized, or of a tensor subclass.

Most cannot be sharded, but those that stay whole must still end up equal on all ranks.
"""

import io
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn

from shardplug import _torch
from shardplug._collectives.group import Group
from shardplug._drift.checksum import checksum
from shardplug._tensor import nested
from shardplug._tensor.placing import special_kind
from shardplug._tensor.sharded import owning_group
from shardplug.errors import MismatchError
from shardplug_modules.broadcast import broadcast_
from shardplug_modules.edits import Editor


def check(tensors: Mapping[str, Tensor], group: Group) -> None:
    """Raise on every rank if `broadcast` could not make these tensors equal."""
    reports = group.exchange(
        {path: [_piece(x), _unsent(x)] for path, x in tensors.items() if _is_subclass(x)}
    )
    for path in dict.fromkeys(path for report in reports for path in report):
        first: dict[str, tuple[int, Any]] = {}
        for rank, report in enumerate(reports):
            piece, unsent = report.get(path, ["", []])
            other, theirs = first.setdefault(piece, (rank, unsent))
            if unsent is None or unsent != theirs:
                why = f"rank {other} and rank {rank} differ in a part of it that cannot be sent"
                raise MismatchError(
                    f"cannot give {path!r} ({type(tensors[path]).__name__}) the values of "
                    f"src_rank: {'its data cannot be found' if unsent is None else why}. Build "
                    "it alike on every rank, from one seed or file, and pass src_rank=None"
                )


def broadcast(editor: Editor, tensors: list[Tensor]) -> None:
    """Give tensors of every kind the values of the editor's source. Sharded ones are left alone."""
    group, src_rank = editor.group, editor.src_rank
    if group.size == 1 or src_rank is None:
        return
    plain = []
    for x in tensors:
        if _is_packed(x):  # its size may differ by rank, so it travels in torch's file format
            mine = _saved(x)
            size = group.exchange(len(mine))[src_rank]
            sent = group.broadcast(mine if len(mine) == size else mine.new_empty(size), src_rank)
            if not torch.equal(sent, mine):
                data = torch.load(io.BytesIO(sent.numpy().data), x.device, weights_only=True)
                editor.replace(x, data.to_mkldnn() if x.is_mkldnn else data)
        else:
            plain += [y for y in _contents(x, {}) if isinstance(y, Tensor) and not y.is_meta]
    broadcast_(plain, group, src_rank)


def nbytes(x: Tensor) -> int:
    """The memory that a tensor of any kind takes if it is left whole."""
    if _is_packed(x):
        return len(_saved(x))
    if _is_dtensor(x):
        return int(x.to_local().nbytes)  # type: ignore[attr-defined]
    parts = _contents(x, {}) if special_kind(x) else [x]
    return sum(part.nbytes for part in parts if isinstance(part, Tensor))


def _contents(value: Any, seen: dict[int, Any]) -> Iterator[Tensor | str]:
    """The plain memory in a value, and a description of whatever else its meaning depends on."""
    if isinstance(value, int | float | complex | str | bytes | Enum | torch.dtype):
        yield repr(value)
        return
    if id(value) in seen or callable(value) or owning_group(value):
        return
    seen[id(value)] = value  # kept alive, so that nothing else gets its id
    if not isinstance(value, Tensor):
        for _, item in nested.parts(value) or getattr(value, "__dict__", {}).items():
            yield from _contents(item, seen)
    elif _is_dtensor(value):  # its ranks hold different pieces, so it is only compared
        yield _digest(value.to_local())  # type: ignore[attr-defined]
    elif _is_packed(value):
        yield _digest(value)
    else:
        yield from memory(value)
        if flatten := getattr(value, "__tensor_flatten__", None):
            names, context = flatten()
            yield from _contents([[getattr(value, name) for name in names], context], seen)
        elif _is_subclass(value):
            yield from _contents(object.__getstate__(value), seen)


def memory(x: Tensor) -> list[Tensor]:
    """A plain tensor over the tensor's own memory. A subclass that only wraps others has none."""
    if not _is_subclass(x):
        return [] if owning_group(x) else [x]
    with _torch.as_local():
        if type(x).__torch_dispatch__ is Tensor.__torch_dispatch__:
            return [Tensor.detach(x)]
        if not x.data_ptr():
            return []
        plain = torch.empty(0, dtype=x.dtype, device=x.device)
        return [plain.set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())]


def _unsent(x: Tensor) -> list[str] | None:
    """What `broadcast` does not send, and so must already agree. None if it can see no data."""
    parts = list(_contents(x, {}))
    if not _is_dtensor(x) and x.numel() and not any(isinstance(part, Tensor) for part in parts):
        return None
    inner = parts[len(memory(x)) :]  # the ranks have already compared its own shape
    return [f"{p.dtype} {list(p.shape)} {p.is_meta}" if isinstance(p, Tensor) else p for p in inner]


def _piece(x: Any) -> str:
    """Which piece of a tensor this rank holds. Only a DTensor has more than one."""
    if not _is_dtensor(x):
        return ""
    place = zip(x.device_mesh.get_coordinate() or (), x.placements, strict=False)
    return str([(kind, 0 if kind.is_replicate() else index) for index, kind in place])


def _is_dtensor(x: Tensor) -> bool:
    return hasattr(x, "device_mesh") and hasattr(x, "placements")  # importing its class is slow


def _is_subclass(x: Tensor) -> bool:
    return type(x) not in (Tensor, nn.Parameter) and not owning_group(x)


def _is_packed(x: Tensor) -> bool:
    """Whether this is one of torch's own sparse, quantized or MKLDNN tensors."""
    return not _is_subclass(x) and special_kind(x) is not None


def _saved(x: Tensor) -> Tensor:
    torch.save(x.detach().to_dense() if x.is_mkldnn else x.detach(), file := io.BytesIO())
    return torch.frombuffer(file.getbuffer(), dtype=torch.uint8)


def _digest(x: Tensor) -> str:
    parts = [_saved(x)] if _is_packed(x) else _contents(x, {})
    return ", ".join(checksum(part) if isinstance(part, Tensor) else part for part in parts)
