"""The collections of tables. Sharding keeps the module, and gives it a `Router`."""

from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardplug_recsys import _kernels
from shardplug_recsys._bags import Bags, singles
from shardplug_recsys._inputs import Feature, Table, read_bags, read_ids
from shardplug_recsys._lookup import Request, look_up
from shardplug_recsys._optimizer import FusedOptimizer
from shardplug_recsys._planner import TablePlan
from shardplug_recsys._reading import Reading, together
from shardplug_recsys._router import Router

#: What to ask the tables for, and how to make a feature's output from the answer.
_Job = tuple[Request, Callable[[Tensor], Tensor]]


class Collection(nn.Module):
    """Named tables, and the features that use them."""

    _kind: ClassVar[type[Table]]

    rank_local = False
    plan: TablePlan | None = None
    """Where the tables are, once they are sharded."""
    optimizer: FusedOptimizer | None = None
    """The optimizer that runs in backward, if the sharder was given one."""
    _router: Router | None = None

    def __init__(
        self, tables: Mapping[str, Table], features: Mapping[str, str] | None = None
    ) -> None:
        super().__init__()
        if not isinstance(tables, Mapping | nn.ModuleDict) or not tables:
            raise TypeError(f"tables must be a dict with at least one nn.{self._kind.__name__}")
        self._features = dict({name: name for name in tables} if features is None else features)
        names: dict[int, str] = {}
        for name, table in tables.items():
            if not isinstance(table, self._kind):
                raise TypeError(
                    f"the table {name!r} must be an nn.{self._kind.__name__}, "
                    f"not a {type(table).__name__}"
                )
            if hasattr(self, name):
                raise ValueError(f"a table cannot be called {name!r}, which is an attribute's name")
            if (first := names.setdefault(id(table), name)) != name:
                raise ValueError(
                    f"{first!r} and {name!r} are the same table. List it once, and pass "
                    f"features={{{first!r}: {first!r}, {name!r}: {first!r}}}"
                )
            if name not in self._features.values():
                raise ValueError(f"no feature uses the table {name!r}. Add one to `features`")
            self.add_module(name, table)
        for feature, name in self._features.items():
            if name not in tables:
                raise ValueError(
                    f"the feature {feature!r} uses the table {name!r}, but the tables are "
                    f"{list(tables)}"
                )

    @property
    def features(self) -> Mapping[str, str]:
        """The table of each feature, in the order of the output."""
        return MappingProxyType(self._features)

    def __getitem__(self, name: str) -> Table:
        """The table of that name."""
        return self._modules[name]  # type: ignore[return-value]

    def __iter__(self) -> Iterator[str]:
        """The names of the tables."""
        used = set(self._features.values())
        return (name for name in self._modules if name in used)

    def _tables(self) -> dict[str, Table]:
        return {name: self[name] for name in self}

    def averages_gradients(self, ranks: set[int]) -> bool:
        """Tells DistributedDataParallel over these ranks to skip the replicated tables too."""
        if self._router is None:
            return False
        own = set(self._router.group.ranks)
        if self.optimizer is not None and ranks - own:
            raise RuntimeError(
                f"DistributedDataParallel over ranks {sorted(ranks)} cannot average tables that a "
                f"fused optimizer updates over ranks {sorted(own)}. Shard them over the same "
                "ranks, or use optimizer=None"
            )
        return ranks <= own

    def _feature_list(self) -> list[Feature]:
        return [Feature(name, table, self[table]) for name, table in self._features.items()]

    def _run(self, router: Router, prepare: Callable[[], Iterator[Reading[_Job]]]) -> list[Tensor]:
        """Each feature's output. If `prepare` refuses this rank's batch, all ranks raise."""
        tables = self._tables()
        try:
            router.check(tables)
            requests, finishes = zip(*together(prepare()), strict=True)
        except Exception as error:
            router.refuse(error)
        answers = look_up(router, tables, requests, self.optimizer)
        return [finish(answer) for finish, answer in zip(finishes, answers, strict=True)]


class EmbeddingBagCollection(Collection):
    """`nn.EmbeddingBag` tables, looked up together.

    `features` maps each feature to its table. By default each table serves the feature of its own
    name.
    """

    _kind = nn.EmbeddingBag

    def forward(self, batch: Any) -> Tensor:
        """Every feature's pooled rows, side by side: (samples, sum of widths).

        `batch` is a `KeyedJaggedTensor`, or maps each feature to its table's arguments:
        `(ids, offsets)`, `(ids, offsets, weights)` or 2-D ids.
        """
        features = self._feature_list()
        tables: list[Any] = [feature.table for feature in features]
        if self._router is None:
            return torch.cat(list(map(_pool_unsharded, tables, read_bags(batch, features))), 1)
        outputs = self._run(
            self._router, lambda: map(_pooling_job, tables, read_bags(batch, features))
        )
        return torch.cat(outputs, 1)


class EmbeddingCollection(Collection):
    """`nn.Embedding` tables, for sequences that are not pooled. `features` is as for bags."""

    _kind = nn.Embedding

    def forward(self, batch: Any) -> dict[str, Tensor]:
        """Each feature's rows: the shape of its ids, and then the table's width.

        `batch` is a `KeyedJaggedTensor`, or maps each feature to ids of any shape.
        """
        features = self._feature_list()
        tables = [feature.table for feature in features]
        if self._router is None:
            rows = [
                table(ids) for table, ids in zip(tables, read_ids(batch, features), strict=True)
            ]
        else:
            rows = self._run(
                self._router, lambda: map(_sequence_job, tables, read_ids(batch, features))
            )
        return dict(zip(self._features, rows, strict=True))


def _pool_unsharded(table: nn.EmbeddingBag, bags: Bags) -> Tensor:
    if not bags.batch:  # torch's kernels do not all take a batch of none
        return _empty_bags(table.weight[:0], bags)
    offsets = bags.offsets if table.include_last_offset else bags.offsets[:-1]
    return table(bags.ids, offsets, bags.weights)


def _empty_bags(no_rows: Tensor, bags: Bags) -> Tensor:
    """The zeros that bags without ids give, connected to whatever needs a gradient."""
    zero = no_rows.sum() + (0 if bags.weights is None else bags.weights.sum())
    return zero.expand(bags.batch, no_rows.shape[1])


def _pooling_job(table: nn.EmbeddingBag, bags: Bags) -> Reading[_Job]:
    ids, offsets, weights = bags
    dtype = table.weight.dtype
    learns_weights = weights is not None and weights.requires_grad and torch.is_grad_enabled()
    if table.mode == "max" or learns_weights:
        # Their gradients depend on the rows themselves, so fetch those and pool them here.
        request, places, padding = yield from _distinct(ids, table.padding_idx)

        def pool(rows: Tensor) -> Tensor:
            if not len(ids):
                return _empty_bags(rows[:0].to(dtype), bags)
            return F.embedding_bag(
                places,
                rows.to(dtype),
                offsets[:-1],
                mode=table.mode,
                per_sample_weights=weights,
                padding_idx=padding,
            )

        return request, pool

    bags = Bags(ids, offsets, None if weights is None else weights.detach())
    if table.padding_idx is not None:
        bags = yield from _kernels.select(bags, range(table.num_embeddings), skip=table.padding_idx)
    if table.mode == "sum":
        return Request(bags), lambda sums: sums.to(dtype)
    lengths = bags.offsets.diff().clamp_(min=1)[:, None]
    return Request(bags), lambda sums: (sums / lengths).to(dtype)


def _sequence_job(table: Table, ids: Tensor) -> Reading[_Job]:
    request, places, padding = yield from _distinct(ids, table.padding_idx)
    return request, lambda rows: F.embedding(places, rows, padding).to(table.weight.dtype)


def _distinct(ids: Tensor, padding: int | None) -> Reading[tuple[Request, Tensor, int | None]]:
    """Request each row only once. Also say where each id and the padding are in the answer."""
    flat = ids.flatten() if padding is None else F.pad(ids.flatten(), (0, 1), value=padding)
    rows, order, offsets = yield from _kernels.distinct(flat)
    runs = torch.repeat_interleave(offsets.diff(), output_size=len(flat))
    places = torch.empty_like(runs).scatter_(0, order, runs)
    if padding is not None:
        (padding,) = yield places[-1:]
    return Request(singles(rows), ascending=True), places[: ids.numel()].view(ids.shape), padding
