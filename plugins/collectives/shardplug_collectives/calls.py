"""Checks one rank's call of a collective, and compares it with the other ranks' calls."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import canonicalize_dim

from shardplug import Group, PartialTensor, ShardedTensor, group_of, special_kind, without_modes
from shardplug.collectives import Pending
from shardplug.errors import MismatchError
from shardplug_collectives import routes

Sizes = Sequence[int] | Tensor
UNKNOWN = -1  # in place of a size that the sender is to tell


@dataclass
class _Call:
    """One rank's call of a collective, whose fields are those of its `Route`."""

    name: str
    kind: str
    x: Tensor
    group: Group
    dim: int
    sizes: list[int]
    out_sizes: list[int]
    check: bool
    facts: dict[str, Any]
    """What must be the same on every rank."""

    @property
    def rows(self) -> int:
        return self.x.shape[self.dim]

    def expected(self, out_size: int | None) -> int:
        """How many rows to expect from a rank. If nobody says, it is as many as this rank has."""
        if out_size is None:
            return UNKNOWN if self.check else self.rows
        if operator.index(out_size) < 0:
            raise ValueError(f"out_size counts rows, so it cannot be {out_size}")
        return operator.index(out_size)

    def by_rank(self, what: str, sizes: Sizes) -> list[int]:
        counts = list(map(operator.index, sizes.tolist() if isinstance(sizes, Tensor) else sizes))
        if len(counts) != self.group.size or min(counts) < 0:
            raise ValueError(
                f"{what} needs a count of 0 or more for each of {self.group.size} ranks: {counts}"
            )
        return counts

    def cut(self, sizes: Sizes) -> None:
        """Divide the rows among the ranks."""
        self.sizes = self.by_rank("sizes", sizes)
        if sum(self.sizes) != self.rows:
            raise ValueError(
                f"sizes {self.sizes} do not add up to the {self.rows} rows along dim {self.dim}"
            )

    def pair(self, pairs: Iterable[tuple[int, int]], out_size: int | None) -> None:
        """Send all rows to this rank's target, and expect rows from its source."""
        group = self.group
        pairs = [
            (group.check_rank("a source", a), group.check_rank("a target", b)) for a, b in pairs
        ]
        targets, sources = dict(pairs), {target: source for source, target in pairs}
        if not len(targets) == len(sources) == len(pairs):
            raise ValueError(f"a rank may be a source only once, and a target only once: {pairs}")
        self.facts["the (source, target) pairs"] = sorted(pairs)
        if group.rank in targets:
            self.sizes[targets[group.rank]] = self.rows
        if group.rank in sources:
            self.out_sizes[sources[group.rank]] = self.expected(out_size)

    def send(self, blocking: bool) -> Pending[Tensor]:
        x = self.x
        if self.kind != "all_reduce" and not any(self.sizes):
            x = x.narrow(self.dim, 0, 0)  # it keeps its rows, so their gradient is zero
        route = routes.Route(self.name, self.kind, self.group, self.dim, self.sizes, self.out_sizes)
        return routes.send(x, route, blocking)


@contextmanager
def calling(
    name: str, kind: str, x: Tensor, group: Group, dim: int | None, check: bool
) -> Iterator[_Call]:
    """A block that fills in a call. The ranks then compare their calls, if they are to."""
    group = group_of(group)
    compare = check or group.checking
    with without_modes(), group.agreeing(name) if compare else group.reporting() as facts:
        require_plain(name, x)
        shape: list[int | str] = list(x.shape)
        if dim is not None:
            if not x.ndim:
                raise ValueError(f"{name} moves rows, and a 0-dim tensor has none: pass x[None]")
            shape[dim := canonicalize_dim(x.ndim, operator.index(dim))] = "any"
        facts.update({"the shape": shape, "the dtype": x.dtype, "the device": x.device.type})
        if not check:
            facts["requires_grad"] = x.requires_grad and torch.is_grad_enabled()
        none = [0] * group.size
        yield (call := _Call(name, kind, x, group, dim or 0, none, none.copy(), check, facts))
    if compare:
        _share_sizes(call)


def _share_sizes(call: _Call) -> None:
    """Learn what the other ranks send, and whether they need gradients."""
    group, enabled = call.group, torch.is_grad_enabled()
    mine = [enabled, enabled and call.x.requires_grad, *call.sizes, *call.out_sizes]
    with without_modes():
        table = group.exchange_integers(mine)
        grad_mode, tracked = table[:, :2].t().tolist()
        sent, expected = table[:, 2 : 2 + group.size], table[:, 2 + group.size :].t()
        for source, target in ((expected != UNKNOWN) & (expected != sent)).nonzero().tolist():
            raise MismatchError(
                f"{call.name}: rank {source} sends {sent[source, target]} rows to rank {target}, "
                f"which expects {expected[source, target]}"
            )
        call.out_sizes = sent[:, group.rank].tolist()
    if any(tracked) and not all(grad_mode):
        raise MismatchError(
            f"{call.name}: rank {tracked.index(1)} needs a gradient, which rank "
            f"{grad_mode.index(0)} could not send, as it has gradients switched off"
        )
    if any(tracked) and not call.x.requires_grad:
        call.x = call.x.clone().requires_grad_()  # or this rank would miss the backward collective


def is_ours(x: object) -> bool:
    """Whether `x` is a sharded or partial tensor."""
    return isinstance(x, ShardedTensor | PartialTensor)


def require_plain(name: str, x: object) -> None:
    """Raise unless `x` is a tensor that can be sent as it is."""
    if is_ours(x):
        raise TypeError(
            f"{name} takes this rank's own, plain tensor, not a {type(x).__name__}. Get one from "
            "to_local or replicated"
        )
    if refused := special_kind(x) if isinstance(x, Tensor) else f"a {type(x).__name__}":
        raise TypeError(f"{name} takes a plain tensor, not {refused}")
