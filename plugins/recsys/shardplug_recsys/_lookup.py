"""One look-up: ids go to the ranks that hold the rows, sums come back, and gradients follow.

That is three all-to-alls forward (sizes, ids, sums) and one backward, for any number of tables.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shardplug.errors import CollectiveError
from shardplug_recsys import _kernels
from shardplug_recsys._bags import Bags, singles
from shardplug_recsys._inputs import Table
from shardplug_recsys._optimizer import FusedOptimizer, SparseGradient, add_gradients
from shardplug_recsys._reading import Reading, together
from shardplug_recsys._router import Route, Router

# Weights travel among the ids, as integers with the same bits.
_BITS = {torch.float32: torch.int32, torch.float64: torch.int64}


class Request(NamedTuple):
    """Asks for the weighted sum of each bag's rows."""

    bags: Bags
    ascending: bool = False
    """Each bag is one id, in ascending order, so a run of them goes to each holder."""


class _Order(NamedTuple):
    """The part of a request that takes one route."""

    route: Route
    bags: Bags
    first: int = 0
    """The place of its first bag in the request."""


def look_up(
    router: Router,
    tables: Mapping[str, Table],
    requests: Sequence[Request],
    optimizer: FusedOptimizer | None,
) -> Sequence[Tensor]:
    """A (bags, width) tensor for each feature's request. All ranks call it together."""
    lookup = _Lookup(router, tables, optimizer)
    lookup.send(requests)
    if not lookup.trained:
        return lookup.answers()
    if optimizer is None:
        inputs = [_kernels.local(tables[name].weight) for name in lookup.trained]
    else:  # the tables stay out of the graph, and so never get a `.grad`
        inputs = [torch.empty(0, device=lookup.device, requires_grad=True)]
    return _Differentiable.apply(lookup, *inputs)


class _Differentiable(torch.autograd.Function):
    """Puts a look-up whose ids have been sent into the autograd graph."""

    @staticmethod
    def forward(ctx: Any, lookup: "_Lookup", *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.lookup, answers = lookup, lookup.answers()
        pairs = zip(answers, lookup.router.table_of, strict=True)
        ctx.mark_non_differentiable(*(x for x, name in pairs if name not in lookup.trained))
        return tuple(answers)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.lookup.backward(grads)


class _Lookup:
    """One call's state on this rank, from `send` through `answers` to `backward`."""

    def __init__(
        self, router: Router, tables: Mapping[str, Table], optimizer: FusedOptimizer | None
    ) -> None:
        self.router, self.group, self.optimizer = router, router.group, optimizer
        self.parts: dict[str, Tensor] = {}  # what this rank holds of each table
        self.trained: dict[str, None] = {}  # the tables that get gradients, as an ordered set
        self.facts: dict[str, str] = {}  # what the ranks must agree on
        for name, table in tables.items():
            part = self.parts[name] = _kernels.local(table.weight).detach()
            if trained := torch.is_grad_enabled() and table.weight.requires_grad:
                self.trained[name] = None
            gradients = "with gradients" if trained else "without gradients"
            self.facts[f"the table {name!r}"] = f"{part.dtype} {gradients}"
        self.device = part.device
        wide = any(part.dtype is torch.float64 for part in self.parts.values())
        self.dtype = torch.float64 if wide else torch.float32

    def send(self, requests: Sequence[Request]) -> None:
        """Exchange ids. Afterwards `sent` and `received` list the orders for each other rank."""
        me, ranks = self.group.rank, range(self.group.size)
        self.batches = [request.bags.batch for request in requests]
        try:
            routes = [self._routes(me, holder) for holder in ranks]
            found = iter(together(_order(x, requests[x.feature]) for each in routes for x in each))
            self.sent = [[next(found) for _ in each] for each in routes]
            runs = self._pack(self.sent)
        except Exception as error:
            self.router.refuse(error)
        sizes = [sum(x.shape[0] for x in run) for run in runs]
        incoming, self.serial = self.router.announce(sizes, self.facts)
        with self._breaking_group_on_error():
            data = self.group.all_to_all(
                torch.cat([x for run in runs for x in run]), sizes, incoming
            )
            self.received = together(
                self._unpack(run, self._routes(source, me))
                for source, run in enumerate(data.split(incoming))
            )

    def answers(self) -> list[Tensor]:
        """Pool the rows that each rank asked for, and assemble the answers to this one."""
        with self._breaking_group_on_error():
            asked, awaited = self._answered(self.received), self._answered(self.sent)
            sizes, incoming = (
                [sum(x.bags.batch * len(x.route.columns) for x in orders) for orders in by_rank]
                for by_rank in (asked, awaited)
            )
            data = self._empty(sum(sizes))
            # Table by table, so that rows which several ranks ask for are still in the cache.
            blocks = sorted(_blocks(data, asked), key=lambda pair: pair[0].route.feature)
            for (route, bags, _), block in blocks:
                block.copy_(_kernels.pool(self.parts[route.table], bags))
            data = self.group.all_to_all(data, sizes, incoming)

        answers: dict[int, Tensor] = {}
        for (route, bags, first), block in _blocks(data, awaited):
            shape = self.batches[route.feature], self.router.widths[route.feature]
            if route.feature not in answers:
                if block.shape == shape:
                    answers[route.feature] = block
                    continue
                answers[route.feature] = block.new_zeros(shape)
            _window(answers[route.feature], first, bags.batch, route.columns).add_(block)
        return [answers[feature] for feature in range(len(self.batches))]

    def backward(self, grads: Sequence[Tensor]) -> list[Tensor | None]:
        """Send gradients to the holders. Returns the parts' gradients, unless they are fused."""
        with self._breaking_group_on_error():
            sent, received = (
                [[x for x in orders if x.route.table in self.trained] for orders in by_rank]
                for by_rank in (self.sent, self.received)
            )
            # Each run starts with the serial number, as two look-ups may have the same sizes.
            sizes, incoming = (
                [1 + sum(x.bags.batch * len(x.route.grad_columns) for x in run) for run in by_rank]
                for by_rank in (sent, received)
            )
            data, serial = self._empty(sum(sizes)), self.serial % 2**20
            for orders, run in zip(sent, data.split(sizes), strict=True):
                run[0].fill_(serial)
                for (route, bags, first), block in _blocks(run[1:], [orders], for_grads=True):
                    block.copy_(
                        _window(grads[route.feature], first, bags.batch, route.grad_columns)
                    )
            runs = self.group.all_to_all(data, sizes, incoming).split(incoming)
            if set(torch.stack([run[0] for run in runs]).tolist()) != {serial}:
                self.group.give_up(
                    "the ranks ran backward through different calls of an embedding collection. "
                    "Every rank must do so for the same calls, in the same order"
                )

        found: dict[str, list[SparseGradient]] = {name: [] for name in self.trained}
        for orders, run in zip(received, runs, strict=True):
            for (route, bags, _), block in _blocks(run[1:], [orders], for_grads=True):
                first = route.columns.start - route.grad_columns.start
                found[route.table].append(SparseGradient(bags, block, first, 1 / self.group.size))
        if self.optimizer is not None:
            self.optimizer._step_after_backward(self.parts, found)
            return [None]
        return [*together(_dense_gradient(self.parts[name], each) for name, each in found.items())]

    def _routes(self, source: int, holder: int) -> list[Route]:
        """The routes on which the rank `source` sends ids to the rank `holder`."""
        # A replica needs other ranks' ids only to make the same update.
        return [
            route
            for route in self.router.routes[holder]
            if source == holder or not route.replicated or route.table in self.trained
        ]

    def _answered(self, by_rank: list[list[_Order]]) -> list[list[_Order]]:
        """The orders that get an answer. Each rank answers itself from a replicated table."""
        return [
            [x for x in orders if rank == self.group.rank or not x.route.replicated]
            for rank, orders in enumerate(by_rank)
        ]

    def _pack(self, by_rank: list[list[_Order]]) -> list[list[Tensor]]:
        """Encode each rank's orders as int64: the sizes, then their ids, offsets and weights."""
        runs: list[list[Tensor]] = [[] for _ in by_rank]
        for run, orders in zip(runs, by_rank, strict=True):
            for _, (ids, offsets, weights), _ in orders:
                bits = (
                    ids[:0] if weights is None else weights.to(self.dtype).view(_BITS[self.dtype])
                )
                run += [ids, offsets, bits.long()]
        # All the sizes go to the device in one copy, as each copy makes the host wait.
        sizes = [array.shape[0] for run in runs for array in run]
        heads = torch.tensor(sizes, dtype=torch.int64, device=self.device).split([*map(len, runs)])
        return [[head, *run] for head, run in zip(heads, runs, strict=True)]

    def _unpack(self, run: Tensor, routes: list[Route]) -> Reading[list[_Order]]:
        """The reverse of `_pack`."""
        count = 3 * len(routes)
        arrays = run[count:].split((yield run[:count])) if routes else ()
        orders = []
        for index, route in enumerate(routes):
            ids, offsets, bits = arrays[3 * index : 3 * index + 3]
            weights = bits.to(_BITS[self.dtype]).view(self.dtype) if bits.shape[0] else None
            orders.append(_Order(route, Bags(ids, offsets, weights)))
        return orders

    def _empty(self, size: int) -> Tensor:
        return torch.empty(size, dtype=self.dtype, device=self.device)

    @contextmanager
    def _breaking_group_on_error(self) -> Iterator[None]:
        """Break the group if this rank fails between collectives, so that no other waits for it."""
        try:
            yield
        except CollectiveError:
            raise
        except Exception as error:
            self.group.give_up(f"a look-up on rank {self.group.rank} ended in {error!r}")


def _order(route: Route, request: Request) -> Reading[_Order]:
    """The ids of a request that are among a route's rows, counted from the first of those."""
    if route.has_all_rows:
        return _Order(route, request.bags)
    if not request.ascending:
        return _Order(route, (yield from _kernels.select(request.bags, route.rows)))
    ids = request.bags.ids
    ends = route.rows.start, route.rows.stop
    first, last = yield torch.stack(
        [torch.searchsorted(ids, ids.new_full((), end)) for end in ends]
    )
    return _Order(route, singles(ids[first:last] - route.rows.start), first)


def _blocks(
    data: Tensor, by_rank: list[list[_Order]], for_grads: bool = False
) -> Iterator[tuple[_Order, Tensor]]:
    """Each order, with its (bags, columns) block of a flat buffer."""
    at = int(data.storage_offset())
    for orders in by_rank:
        for order in orders:
            columns = order.route.grad_columns if for_grads else order.route.columns
            batch, width = order.bags.batch, len(columns)
            yield order, data.as_strided((batch, width), (width, 1), at)
            at += batch * width


def _window(x: Tensor, first: int, count: int, columns: range) -> Tensor:
    return x[first : first + count, columns.start : columns.stop]


def _dense_gradient(part: Tensor, gradients: list[SparseGradient]) -> Reading[Tensor]:
    """The sum of the gradients, in the shape of `part`."""
    total = torch.zeros(part.shape, dtype=_kernels.wide(part.dtype), device=part.device)
    yield from add_gradients(total, gradients, 1)
    return total.to(part.dtype)
