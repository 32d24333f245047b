"""Which rank serves which part of each feature, and the check that opens every look-up."""

import itertools
import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn, Self

import torch

from shardplug import Group, layout_of
from shardplug_recsys._inputs import Table
from shardplug_recsys._planner import TablePlan

_REFUSED = -1


class Route(NamedTuple):
    """One feature's use of the part of its table that one rank holds."""

    feature: int
    table: str
    rows: range
    columns: range
    grad_columns: range
    """The gradient's columns that the holder needs. For row-wise Adagrad, that is all of them."""
    has_all_rows: bool
    replicated: bool


class Router:
    """The fixed facts of a sharded collection. It holds no tensors, so copies share it."""

    def __init__(
        self,
        group: Group,
        plan: TablePlan,
        tables: Mapping[str, Table],
        features: Mapping[str, str],
        whole_grad_rows: bool,
    ) -> None:
        self.group = group
        self.widths = [tables[name].embedding_dim for name in features.values()]
        self.table_of = list(features.values())
        self.routes: list[list[Route]] = [[] for _ in range(group.size)]
        """By the rank that holds the part."""
        for feature, name in enumerate(features.values()):
            cut = plan.cuts[name]
            for rank, (rows, columns) in cut.parts().items():
                grads = range(cut.shape[1]) if whole_grad_rows else columns
                has_all_rows, replicated = len(rows) == cut.shape[0], cut.kind == "replicated"
                route = Route(feature, name, rows, columns, grads, has_all_rows, replicated)
                self.routes[rank].append(route)
        self._layouts = {name: _bare_layout(table) for name, table in tables.items()}
        self._what = f"looking up the features {list(features)}"
        self._identity = zlib.crc32(f"{features} {plan.cuts} {whole_grad_rows}".encode())
        self._serials = itertools.count()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a sharded collection cannot be pickled. Save its state_dict()")

    def check(self, tables: Mapping[str, Table]) -> None:
        """Raise if a table is not as the sharder left it."""
        for name, table in tables.items():
            if _bare_layout(table) is not self._layouts[name]:
                raise RuntimeError(
                    f"the table {name!r} is no longer cut as its collection's plan says. To load "
                    "values, do not pass assign=True. To move it, shard the collection again"
                )
        if len(devices := {str(table.weight.device) for table in tables.values()}) > 1:
            raise RuntimeError(f"a rank's tables must be on one device, not on {sorted(devices)}")

    def refuse(self, error: Exception) -> NoReturn:
        """Raise this rank's error, here and in the other ranks' `announce`."""
        self._greet([0] * self.group.size, _REFUSED)
        with self.group.agreeing(self._what):
            raise error

    def announce(self, sizes: Sequence[int], facts: Mapping[str, str]) -> tuple[list[int], int]:
        """Tell each rank how much it will be sent. Returns what they tell us, and a serial number.

        It raises on all ranks if one has refused its batch, or if they differ in their `facts`.
        """
        digest = zlib.crc32(repr(facts).encode(), self._identity)
        incoming, digests = self._greet(sizes, digest)
        if set(digests) != {digest}:
            with self.group.agreeing(self._what) as compared:
                compared.update({"the collection, by its digest": self._identity, **facts})
        return incoming, next(self._serials)

    def _greet(self, sizes: Sequence[int], digest: int) -> list[list[int]]:
        """Send each rank its size and our digest. Returns their sizes for us, and their digests."""
        # This message is as long for every collection, so that ranks in different ones can tell.
        pairs, twos = [[size, digest] for size in sizes], [2] * self.group.size
        received = self.group.all_to_all(torch.tensor(pairs, device="cpu"), twos, twos)
        return received.view(-1, 2).t().tolist()


def _bare_layout(table: Table) -> object:
    layout = layout_of(table.weight)
    return layout and layout.bare
