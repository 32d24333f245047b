"""Differentiable collectives on plain tensors that differ by rank, for ops and sharders.

Each rank's result is its own, so the gradients are those of the sum of the ranks' losses. A *row*
is a slice along `dim`, and sizes count rows. Each collective returns a new tensor, and has a
`start_` form that returns a `Pending` instead.

With `check=True` the ranks first compare their calls, and tell each other their sizes. That makes
a start wait for every rank. With `check=False` the caller answers for all of that.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

from torch import Tensor

from shardplug import Group, Split
from shardplug.collectives import Pending
from shardplug_collectives import routes
from shardplug_collectives.calls import UNKNOWN, Sizes, calling, is_ours, require_plain

__all__ = [
    "all_gather",
    "all_reduce",
    "all_to_all",
    "broadcast",
    "depend_on",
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
]

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Send = Callable[[bool], Pending[_T]]
"""Starts a collective whose arguments have been checked. It is told whether to block."""


def _all_reduce(x: Tensor, group: Group, *, check: bool = True) -> _Send[Tensor]:
    """The sum of the ranks' tensors. Its gradient is summed too."""
    with calling("all_reduce", "all_reduce", x, group, None, check) as call:
        pass
    return call.send


def _all_gather(
    x: Tensor, group: Group, *, dim: int = 0, out_sizes: Sizes | None = None, check: bool = True
) -> _Send[Tensor]:
    """Every rank's rows, in rank order. Its gradient is reduce-scattered."""
    with calling("all_gather", "all_gather", x, group, dim, check) as call:
        call.sizes = [call.rows] * call.group.size
        call.out_sizes = [call.expected(None)] * call.group.size
        if out_sizes is not None:
            call.out_sizes = call.by_rank("out_sizes", out_sizes)
    return call.send


def _reduce_scatter(
    x: Tensor, group: Group, sizes: Sizes | None = None, *, dim: int = 0, check: bool = True
) -> _Send[Tensor]:
    """This rank's rows of the sum of the ranks' tensors, which are cut by `sizes` or evenly."""
    with calling("reduce_scatter", "reduce_scatter", x, group, dim, check) as call:
        call.cut(Split.even(call.rows, call.group).sizes if sizes is None else sizes)
        call.out_sizes = [call.sizes[call.group.rank]] * call.group.size
        call.facts["sizes"] = call.sizes
    return call.send


def _all_to_all(
    x: Tensor,
    group: Group,
    sizes: Sizes,
    *,
    dim: int = 0,
    out_sizes: Sizes | None = None,
    check: bool = True,
) -> _Send[tuple[Tensor, list[int]]]:
    """Send the next `sizes[i]` rows to rank i.

    Returns the rows that arrive, in rank order, and how many came from each rank.
    """
    with calling("all_to_all", "all_to_all", x, group, dim, check) as call:
        call.cut(sizes)
        if out_sizes is not None:
            call.out_sizes = call.by_rank("out_sizes", out_sizes)
        elif check:
            call.out_sizes = [UNKNOWN] * call.group.size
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
    if isinstance(x, Tensor) and not x.ndim and not is_ours(x):
        return _then(_broadcast(x[None], group, src_rank, check=check), lambda out: out[0].clone())
    with calling("broadcast", "all_gather", x, group, dim, check) as call:
        call.facts["src_rank"] = call.group.check_rank("src_rank", src_rank)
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
    with calling("send_receive", "all_to_all", x, group, dim, check) as call:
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
    with calling("shift", "all_to_all", x, group, dim, check) as call:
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
        require_plain("depend_on", tensor)
    return routes.depend_on(x, others) if x.is_floating_point() or x.is_complex() else x


def _then(send: _Send[Tensor], finish: Callable[[Tensor], _T]) -> _Send[_T]:
    def start(blocking: bool) -> Pending[_T]:
        pending = send(blocking)
        return Pending(lambda: finish(pending.wait()))

    return start
