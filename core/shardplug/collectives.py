"""Differentiable collectives on plain tensors that differ by rank, for ops and sharders.

Each rank's result is its own, so the gradients are those of the sum of the ranks' losses. A *row*
is a slice along `dim`, and sizes count rows. Each collective returns a new tensor, and has a
`start_` form that returns a `Pending` instead.

With `check=True` the ranks first compare their calls, and tell each other their sizes. That makes
a start wait for every rank. With `check=False` the caller answers for all of that.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from shardplug import _api, _runtime, _torch
from shardplug._collectives.axes import agreeing
from shardplug._collectives.group import Group
from shardplug._collectives.pending import Pending
from shardplug._layout.split import Split
from shardplug._patches import ddp
from shardplug._tensor import buckets, routes
from shardplug._tensor.buckets import no_sync
from shardplug._tensor.gradient_sums import take_terms
from shardplug._tensor.placing import check_rank, special_kind
from shardplug._tensor.sharded import owning_groups
from shardplug.errors import MismatchError

__all__ = [
    "Pending",
    "agreeing",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "broadcast",
    "bucket_gradients",
    "depend_on",
    "grid",
    "no_sync",
    "reduce_scatter",
    "send_receive",
    "shift",
    "start_all_gather",
    "start_all_reduce",
    "start_all_to_all",
    "start_broadcast",
    "start_reduce_scatter",
    "start_send_receive",
    "start_shift",
    "subgroup",
    "take_terms",
]

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Sizes = Sequence[int] | Tensor
_Send = Callable[[bool], Pending[_T]]
"""Starts a collective whose arguments have been checked. It is told whether to block."""
_UNKNOWN = -1  # in place of a size that the sender is to tell


def _all_reduce(x: Tensor, group: Group, *, check: bool = True) -> _Send[Tensor]:
    """The sum of the ranks' tensors. Its gradient is summed too."""
    with _calling("all_reduce", "all_reduce", x, group, None, check) as call:
        pass
    return call.send


def _all_gather(
    x: Tensor, group: Group, *, dim: int = 0, out_sizes: _Sizes | None = None, check: bool = True
) -> _Send[Tensor]:
    """Every rank's rows, in rank order. Its gradient is reduce-scattered."""
    with _calling("all_gather", "all_gather", x, group, dim, check) as call:
        call.sizes = [call.rows] * call.group.size
        call.out_sizes = [call.expected(None)] * call.group.size
        if out_sizes is not None:
            call.out_sizes = call.by_rank("out_sizes", out_sizes)
    return call.send


def _reduce_scatter(
    x: Tensor, group: Group, sizes: _Sizes | None = None, *, dim: int = 0, check: bool = True
) -> _Send[Tensor]:
    """This rank's rows of the sum of the ranks' tensors, which are cut by `sizes` or evenly."""
    with _calling("reduce_scatter", "reduce_scatter", x, group, dim, check) as call:
        call.cut(Split.even(call.rows, call.group).sizes if sizes is None else sizes)
        call.out_sizes = [call.sizes[call.group.rank]] * call.group.size
        call.facts["sizes"] = call.sizes
    return call.send


def _all_to_all(
    x: Tensor,
    group: Group,
    sizes: _Sizes,
    *,
    dim: int = 0,
    out_sizes: _Sizes | None = None,
    check: bool = True,
) -> _Send[tuple[Tensor, list[int]]]:
    """Send the next `sizes[i]` rows to rank i.

    Returns the rows that arrive, in rank order, and how many came from each rank.
    """
    with _calling("all_to_all", "all_to_all", x, group, dim, check) as call:
        call.cut(sizes)
        if out_sizes is not None:
            call.out_sizes = call.by_rank("out_sizes", out_sizes)
        elif check:
            call.out_sizes = [_UNKNOWN] * call.group.size
        else:
            raise ValueError("with check=False the ranks tell each other nothing: pass out_sizes")
    return _then(call.send, lambda rows: (rows, list(call.out_sizes)))


def _broadcast(
    x: Tensor,
    group: Group,
    src_rank: int,
    *,
    dim: int = 0,
    out_size: int | None = None,
    check: bool = True,
) -> _Send[Tensor]:
    """A copy of `src_rank`'s tensor, to which the gradients are summed.

    The other ranks' tensors give only the dtype, the device and the shape of a row.
    """
    if isinstance(x, Tensor) and not x.ndim and not owning_groups(x):
        return _then(_broadcast(x[None], group, src_rank, check=check), lambda out: out[0].clone())
    with _calling("broadcast", "all_gather", x, group, dim, check) as call:
        call.facts["src_rank"] = check_rank("src_rank", src_rank, call.group)
        call.sizes = [call.rows * (call.group.rank == src_rank)] * call.group.size
        call.out_sizes[src_rank] = call.expected(out_size)
    return call.send


def _send_receive(
    x: Tensor,
    group: Group,
    pairs: Iterable[tuple[int, int]],
    *,
    dim: int = 0,
    out_size: int | None = None,
    check: bool = True,
) -> _Send[Tensor]:
    """For each (source, target) pair, send the source's tensor to the target.

    Every rank passes the same pairs. One that is no target gets a tensor with no rows.
    """
    with _calling("send_receive", "all_to_all", x, group, dim, check) as call:
        call.pair(pairs, out_size)
    return call.send


def _shift(
    x: Tensor,
    group: Group,
    offset: int = 1,
    *,
    dim: int = 0,
    out_size: int | None = None,
    check: bool = True,
) -> _Send[Tensor]:
    """Send the tensor `offset` ranks on around the ring, and return the one that arrives."""
    with _calling("shift", "all_to_all", x, group, dim, check) as call:
        size = call.group.size
        call.pair(
            ((rank, (rank + operator.index(offset)) % size) for rank in range(size)), out_size
        )
    return call.send


def _both_forms(
    prepare: Callable[_P, _Send[_T]],
) -> tuple[Callable[_P, _T], Callable[_P, Pending[_T]]]:
    """The public functions of a collective: the one that blocks, and the one that starts it."""

    @functools.wraps(prepare)
    def run(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        return prepare(*args, **kwargs)(True).wait()

    @functools.wraps(prepare)
    def start(*args: _P.args, **kwargs: _P.kwargs) -> Pending[_T]:
        return prepare(*args, **kwargs)(False)

    name = prepare.__qualname__ = prepare.__name__.removeprefix("_")  # for errors in arguments
    forms: dict[str, Any] = {name: run, f"start_{name}": start}
    for public, form in forms.items():
        form.__name__ = form.__qualname__ = public
        form.__code__ = form.__code__.replace(co_qualname=public)  # as traces and warnings name it
    start.__doc__ = f"Start `{name}`, on a copy of the tensor. `wait()` gives its result."
    return run, start


all_reduce, start_all_reduce = _both_forms(_all_reduce)
all_gather, start_all_gather = _both_forms(_all_gather)
reduce_scatter, start_reduce_scatter = _both_forms(_reduce_scatter)
all_to_all, start_all_to_all = _both_forms(_all_to_all)
broadcast, start_broadcast = _both_forms(_broadcast)
send_receive, start_send_receive = _both_forms(_send_receive)
shift, start_shift = _both_forms(_shift)


def depend_on(x: Tensor, *others: Tensor) -> Tensor:
    """An alias of `x` whose backward pass reaches each of the others, if only with zeros.

    A rank that has no use for a collective's result must still send its gradient. Every rank calls
    this, on plain tensors.
    """
    for tensor in (x, *others):
        _require_plain("depend_on", tensor)
    return routes.depend_on(x, others) if x.is_floating_point() or x.is_complex() else x


def bucket_gradients(module: torch.nn.Module) -> None:
    """From now on, sum the gradients of the module's parameters in buckets, as backward goes on.

    It changes how the sums travel, and not which are taken. Every rank makes the same call.
    """
    slots = _torch.parameter_slots(module)
    new = [x for x in slots if x is not None and buckets.MARK not in vars(x)]
    # FSDP collects a layer's gradients right after its backward, before buckets have delivered.
    may_wait = new and not _torch.is_under_fsdp(module)
    for x in new:
        # DistributedDataParallel reads `.grad` in C++, and would miss a sum that is put off.
        vars(x)[buckets.MARK] = may_wait and not ddp.is_held(x)


def subgroup(group: Group, parts: Iterable[Iterable[int]]) -> Group:
    """Divide the group's ranks into parts, and return the group of the part that holds this rank.

    Every rank passes the same parts, and a part keeps its ranks in the group's order. Only the
    first call for these parts communicates.
    """
    group = _runtime.group_of(group)
    with _reporting(group):
        division = tuple(sorted(tuple(sorted(map(operator.index, part))) for part in parts))
        if sorted(itertools.chain(*division)) != list(range(group.size)):
            raise ValueError(
                f"the parts must hold each of the group's ranks, 0 to {group.size - 1}, exactly "
                f"once, but are {list(map(list, division))}"
            )
    return _runtime.subgroup(group, division)


def grid(group: Group, rows: int, columns: int) -> tuple[Group, Group]:
    """Lay the ranks out row by row, and return the groups of this rank's row and its column.

    So this rank is in row `column.rank` and in column `row.rank`.
    """
    group = _runtime.group_of(group)
    with _reporting(group):
        if operator.index(rows) < 1 or rows * operator.index(columns) != group.size:
            raise ValueError(f"a group of {group.size} ranks is no grid of {rows} x {columns}")
    by_row = [range(row * columns, (row + 1) * columns) for row in range(rows)]
    return subgroup(group, by_row), subgroup(group, zip(*by_row, strict=True))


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
            return _UNKNOWN if self.check else self.rows
        if operator.index(out_size) < 0:
            raise ValueError(f"out_size counts rows, so it cannot be {out_size}")
        return operator.index(out_size)

    def by_rank(self, what: str, sizes: _Sizes) -> list[int]:
        counts = list(map(operator.index, sizes.tolist() if isinstance(sizes, Tensor) else sizes))
        if len(counts) != self.group.size or min(counts) < 0:
            raise ValueError(
                f"{what} needs a count of 0 or more for each of {self.group.size} ranks: {counts}"
            )
        return counts

    def cut(self, sizes: _Sizes) -> None:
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
            (check_rank("a source", a, group), check_rank("a target", b, group)) for a, b in pairs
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
def _calling(
    name: str, kind: str, x: Tensor, group: Group, dim: int | None, check: bool
) -> Iterator[_Call]:
    """A block that fills in a call. The ranks then compare their calls, if they are to."""
    group = _runtime.group_of(group)
    compare = check or group.checking
    with _torch.without_modes(), group.agreeing(name) if compare else _reporting(group) as facts:
        _require_plain(name, x)
        shape: list[int | str] = list(x.shape)
        if dim is not None:
            if not x.ndim:
                raise ValueError(f"{name} moves rows, and a 0-dim tensor has none: pass x[None]")
            shape[dim := _torch.wrap_dim(x.ndim, operator.index(dim))] = "any"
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
    with _torch.without_modes():
        table = group._gather(torch.tensor(mine, device="cpu"), [len(mine)] * group.size)
        table = table.view(group.size, -1)
        grad_mode, tracked = table[:, :2].t().tolist()
        sent, expected = table[:, 2 : 2 + group.size], table[:, 2 + group.size :].t()
        for source, target in ((expected != _UNKNOWN) & (expected != sent)).nonzero().tolist():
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


@contextmanager
def _reporting(group: Group) -> Iterator[dict[str, Any]]:
    """Like `Group.agreeing`, but it sends nothing. The peers learn of an error if they wait."""
    try:
        yield {}
    except Exception as error:
        group.report_error(error)
        raise


def _require_plain(name: str, x: object) -> None:
    if owning_groups(x):
        raise TypeError(
            f"{name} takes this rank's own, plain tensor, not a {type(x).__name__}. Get one from "
            "to_local or replicated"
        )
    if refused := special_kind(x) if isinstance(x, Tensor) else f"a {type(x).__name__}":
        raise TypeError(f"{name} takes a plain tensor, not {refused}")


def _then(send: _Send[Tensor], finish: Callable[[Tensor], _T]) -> _Send[_T]:
    def start(blocking: bool) -> Pending[_T]:
        pending = send(blocking)
        return Pending(lambda: finish(pending.wait()))

    return start


_api.keep_eager(__name__, [globals()[name] for name in __all__])
