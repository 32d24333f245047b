"""Broadcasts and measures tensors of every kind: also sparse ones, quantized ones and subclasses.

Most of those cannot be sharded, but they must still end up equal on all ranks.
"""

import io
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn

from shardplug import Group, PartialTensor, ShardedTensor, checksum, special_kind
from shardplug.errors import MismatchError
from shardplug.rules import container_items
from shardplug_modules import axes
from shardplug_modules.broadcast import broadcast_
from shardplug_modules.edits import Editor, ignoring_subclasses

_Distributed = ShardedTensor | PartialTensor


def check(tensors: Mapping[str, Tensor], group: Group) -> None:
    """Raise on every rank if `broadcast` could not make these tensors equal."""
    reports = group.exchange(
        {path: [_piece(x), _unsent(x)] for path, x in tensors.items() if _is_subclass(x)}
    )
    for path in dict.fromkeys(path for report in reports for path in report):
        first: dict[str, tuple[int, Any]] = {}  # for each piece, the first rank and its report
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
    """Give the tensors the values of `editor.src_rank`, except those that its group cuts."""
    group, src_rank = editor.group, editor.src_rank
    if group.size == 1 or src_rank is None:
        return
    plain = axes.replicas(tensors, group)
    for x in tensors:
        if _is_encoded(x):  # its size may differ by rank, so it travels in torch's file format
            mine = _serialised(x)
            size = group.exchange(len(mine))[src_rank]
            sent = group.broadcast(mine if len(mine) == size else mine.new_empty(size), src_rank)
            if not torch.equal(sent, mine):
                data = torch.load(io.BytesIO(sent.numpy().data), x.device, weights_only=True)
                editor.replace(x, data.to_mkldnn() if x.is_mkldnn else data)
        else:
            plain += [y for y in _contents(x, {}) if isinstance(y, Tensor) and not y.is_meta]
    broadcast_(plain, group, src_rank)


def nbytes(x: Tensor) -> int:
    """Return the bytes that a tensor takes on this rank if it is not sharded."""
    if _is_encoded(x):
        return len(_serialised(x))
    if _is_dtensor(x):
        return int(x.to_local().nbytes)  # type: ignore[attr-defined]
    parts = _contents(x, {}) if special_kind(x) else [x]
    return sum(part.nbytes for part in parts if isinstance(part, Tensor))


def _contents(value: Any, seen: dict[int, Any]) -> Iterator[Tensor | str]:
    """Yield the plain tensors in a value, which can be sent, and a text for each other part."""
    if isinstance(value, int | float | complex | str | bytes | Enum | torch.dtype):
        yield repr(value)
        return
    if id(value) in seen or callable(value) or isinstance(value, _Distributed):
        return
    seen[id(value)] = value  # kept alive, so that nothing else gets its id
    if not isinstance(value, Tensor):
        for _, item in container_items(value) or getattr(value, "__dict__", {}).items():
            yield from _contents(item, seen)
    elif _is_dtensor(value):  # its ranks hold different pieces, so it is only compared
        yield _digest(value.to_local())  # type: ignore[attr-defined]
    elif _is_encoded(value):
        yield _digest(value)
    else:
        yield from memory(value)
        if flatten := getattr(value, "__tensor_flatten__", None):
            names, context = flatten()
            yield from _contents([[getattr(value, name) for name in names], context], seen)
        elif _is_subclass(value):
            yield from _contents(object.__getstate__(value), seen)


def memory(x: Tensor) -> list[Tensor]:
    """Return a plain alias of the tensor's own memory, or nothing if it only wraps others."""
    if not _is_subclass(x):
        return [] if isinstance(x, _Distributed) else [x]
    with ignoring_subclasses():
        if type(x).__torch_dispatch__ is Tensor.__torch_dispatch__:
            return [Tensor.detach(x)]
        if not x.data_ptr():
            return []
        plain = torch.empty(0, dtype=x.dtype, device=x.device)
        return [plain.set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())]


def _unsent(x: Tensor) -> list[str] | None:
    """Describe what `broadcast` does not send, and so must agree. It is None if no data is seen."""
    parts = list(_contents(x, {}))
    if not _is_dtensor(x) and x.numel() and not any(isinstance(part, Tensor) for part in parts):
        return None
    inner = parts[len(memory(x)) :]  # the ranks have already compared its own shape
    return [f"{p.dtype} {list(p.shape)} {p.is_meta}" if isinstance(p, Tensor) else p for p in inner]


def _piece(x: Any) -> str:
    """Name the piece of a DTensor that this rank holds. Any other tensor has only one piece."""
    if not _is_dtensor(x):
        return ""
    place = zip(x.device_mesh.get_coordinate() or (), x.placements, strict=False)
    return str([(kind, 0 if kind.is_replicate() else index) for index, kind in place])


def _is_dtensor(x: Tensor) -> bool:
    return hasattr(x, "device_mesh") and hasattr(x, "placements")  # importing its class is slow


def _is_subclass(x: Tensor) -> bool:
    return type(x) not in (Tensor, nn.Parameter) and not isinstance(x, _Distributed)


def _is_encoded(x: Tensor) -> bool:
    """Whether this is one of torch's own sparse, quantized or MKLDNN tensors."""
    return not _is_subclass(x) and special_kind(x) is not None


def _serialised(x: Tensor) -> Tensor:
    torch.save(x.detach().to_dense() if x.is_mkldnn else x.detach(), file := io.BytesIO())
    return torch.frombuffer(file.getbuffer(), dtype=torch.uint8)


def _digest(x: Tensor) -> str:
    parts = [_serialised(x)] if _is_encoded(x) else _contents(x, {})
    return ", ".join(checksum(part) if isinstance(part, Tensor) else part for part in parts)
