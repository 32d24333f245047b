"""Remembers where each plain tensor came from, to say where the ranks' values came apart.

Recording sends nothing, so ranks may differ as they like. Their records are compared only once a
sharded call has got a plain tensor that differs, and then only those that led to that tensor.
"""

import itertools
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from shardplug import PartialTensor, checksum, op_name
from shardplug.rules import tensors_in, written
from shardplug_debug._places import Place, here
from shardplug_debug._verify.dense import as_local
from shardplug_debug._verify.team import Team

_ages = itertools.count()


@dataclass(slots=True)
class Origin:
    """One plain value. It holds no tensor."""

    func: Any
    """The function that made it, or None if it came from outside torch and was first used here."""
    place: Place
    digest: str
    parents: Sequence["Origin"] = ()
    age: int = field(default_factory=lambda: next(_ages))


@dataclass(slots=True)
class _Memory:
    """What is known of one storage: the origin of each view of it, and the last write."""

    views: dict[Any, Origin] = field(default_factory=dict)
    write: Origin | None = None


class Origins:
    """The origins of the plain tensors that are alive."""

    def __init__(self, limit: float) -> None:
        self._limit = limit
        # By storage, since torch refuses to swap a tensor that has a weak reference.
        self._memories = weakref.WeakKeyDictionary[Any, _Memory]()

    def of(self, tensors: Iterable[Tensor]) -> list[Origin]:
        """The origins of the ordinary tensors among these."""
        with as_local():
            return [self._find(x) for x in tensors if _is_ordinary(x)]

    def note(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Record a call that has returned."""
        name = getattr(func, "__name__", "")
        operands, results = list(tensors_in((args, kwargs))), list(tensors_in(result))
        changed = [*written(func, args, kwargs), *tensors_in(kwargs.get("out"))]
        if is_collective(func):
            changed = operands
        # New memory may hold anything. An attribute such as `grad` was made elsewhere.
        if "empty" in name or name == "__get__" or not (results or changed):
            return
        with as_local():
            given = set(map(id, operands))
            changed = list(filter(_is_ordinary, changed))
            new = [x for x in results if id(x) not in given and _is_ordinary(x)]
            if not (new or changed):
                return
            # What was there before a write comes last, as it may be the rest of an empty tensor.
            ids, place = set(map(id, changed)), here()
            parents = self.of(x for x in operands if id(x) not in ids)
            parents.sort(key=lambda parent: parent.age)
            for x in changed:
                memory = self._memory(x)
                before = memory.views.get(_view(x)) or memory.write
                sources = [*parents, before] if before else parents
                memory.write = Origin(func, place, self._digest(x), sources)
                memory.views = {_view(x): memory.write}
            for x in new:
                self._memory(x).views[_view(x)] = Origin(func, place, self._digest(x), parents)

    def _memory(self, x: Tensor) -> _Memory:
        return self._memories.setdefault(x.untyped_storage(), _Memory())

    def _find(self, x: Tensor) -> Origin:
        memory = self._memory(x)
        if _view(x) not in memory.views:
            write, digest = memory.write, self._digest(x)
            origin = Origin(None, here(), digest)
            if write:  # it was written through another view
                origin = Origin(write.func, write.place, digest, write.parents)
            memory.views[_view(x)] = origin
        return memory.views[_view(x)]

    def _digest(self, x: Tensor) -> str:
        return checksum(x.detach()) if x.nbytes <= self._limit else str(list(x.shape))


def forget_ancestors(origins: Iterable[Origin]) -> None:
    """These are alike on all ranks, so their history is of no use. It would grow at every step."""
    queue = list(origins)
    while queue:
        origin = queue.pop()
        queue += origin.parents
        origin.parents = ()


def explain(team: Team, origins: Sequence[Origin]) -> str:
    """Say where the first of these values that differs began to. All ranks call it together."""
    found = None
    while True:
        reports = team.exchange([(str(x.place), _name(x.func), x.digest) for x in origins])
        # Ranks that took different branches may have different numbers of parents.
        rows = enumerate(zip(*reports, strict=False))
        at = next((at for at, row in rows if len({digest for *_, digest in row}) > 1), None)
        if at is None:
            break
        found, origins = origins[at], origins[at].parents
        if len({(*report[at][:2],) for report in reports}) > 1:
            break
    if found is None:
        return ""
    what = "in a tensor that came from outside torch, and was first used"
    what = f"in the result of {_name(found.func)}" if found.func else what
    texts = team.exchange(f"{what}\n{found.place.quoted()}")
    if len(set(texts)) == 1:
        return f"The values first differ {texts[0]}\n"
    other = next(rank for rank, text in enumerate(texts) if text != texts[0])
    return (
        f"The values first differ where the ranks ran different lines: on rank {team.ranks[0]} "
        f"{texts[0]}\nand on rank {team.ranks[other]} {texts[other]}\n"
    )


def is_collective(func: Any) -> bool:
    """Whether this is a function of `torch.distributed`, which may write to any of its tensors."""
    return (getattr(func, "__module__", None) or "").startswith("torch.distributed")


def _name(func: Any) -> str:
    return op_name(func) if func else ""


def _view(x: Tensor) -> Any:
    return x.storage_offset(), x.shape, x.stride(), x.dtype


def _is_ordinary(x: Tensor) -> bool:
    """Whether a tensor is plain, and has values in ordinary memory. Dispatch must be off."""
    if isinstance(x, PartialTensor):
        return not x.is_pending
    if type(x) not in (Tensor, torch.nn.Parameter) or "_layout" in vars(x):
        return False
    special = x.is_meta or x.is_nested or x.is_quantized or x.layout is not torch.strided
    return not special and torch._C._has_storage(x) and not torch._is_functional_tensor(x)
