"""The sharder: checks a collection, has it planned, and cuts its tables."""

import copy
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from torch.distributed import ProcessGroup

import shardplug
from shardplug import Budget, Group, Layout, ShardingPlan, Split
from shardplug.errors import PlanError
from shardplug_recsys import _kernels
from shardplug_recsys._collections import Collection
from shardplug_recsys._inputs import Table
from shardplug_recsys._optimizer import RULES, FusedOptimizer
from shardplug_recsys._planner import KINDS, Needs, Placement, TablePlan, plan_tables
from shardplug_recsys._router import Router

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class EmbeddingBagSharder(shardplug.Sharder):
    """Spreads a collection's embedding tables over the ranks, each of which has its own batch.

    `optimizer` is "sgd", "adagrad" or "rowwise_adagrad" to update the tables in backward, or None
    to leave gradients for a stock optimizer. `placement` is one for all tables, or a dict for some:
    "table_wise", "row_wise", "column_wise", "replicated", a rank, or each rank's number of rows.
    The rest is planned from `bag_lengths`, each feature's mean, and `memory_per_rank`.
    """

    name = "embedding-bags"
    module_types = (Collection,)
    rank_local = True

    def __init__(
        self,
        optimizer: str | None = None,
        lr: float | None = None,
        *,
        eps: float = 1e-10,
        placement: Placement | Mapping[str, Placement] | None = None,
        bag_lengths: Mapping[str, float] | None = None,
        memory_per_rank: int | None = None,
        process_group: ProcessGroup | None = None,
        src_rank: int | None = 0,
    ) -> None:
        super().__init__(process_group, src_rank)
        if optimizer is not None and optimizer not in RULES:
            raise ValueError(f"optimizer must be None or one of {RULES}, not {optimizer!r}")
        if (optimizer is None) != (lr is None):
            raise ValueError(f"give both an optimizer, one of {RULES}, and its lr, or neither")
        if lr is not None and not _at_least(lr, 0):
            raise ValueError(f"lr must be a number, 0 or more, not {lr!r}")
        if not _at_least(eps, 1e-37):  # float32 must hold it, or a zero gradient gives 0 / 0
            raise ValueError(f"eps must be a number above 0, not {eps!r}")
        if memory_per_rank is not None and not _at_least(memory_per_rank, 1):
            raise ValueError(f"memory_per_rank must be a number of bytes, not {memory_per_rank!r}")
        lengths = {} if bag_lengths is None else bag_lengths
        if not (isinstance(lengths, Mapping) and all(_at_least(n, 0) for n in lengths.values())):
            raise ValueError(f"bag_lengths must map features to numbers of ids, not {lengths!r}")
        self.optimizer, self.lr, self.eps, self.placement = optimizer, lr, eps, placement
        self.bag_lengths = dict(lengths)
        self.memory_per_rank = None if memory_per_rank is None else int(memory_per_rank)

    def __repr__(self) -> str:
        names = ("optimizer", "lr", "placement", "memory_per_rank")
        given = (f"{name}={x!r}" for name in names if (x := getattr(self, name)) is not None)
        return f"{type(self).__name__}({', '.join(given)})"

    def plan(self, module: nn.Module, world_size: int | None = None) -> TablePlan:
        """Where `shard` would put the tables. With `world_size`, it needs no process group."""
        if world_size is None:
            world_size = shardplug.group_of(self.process_group).size
        if type(world_size) is not int or world_size < 1:
            raise ValueError(f"world_size must be a positive integer, not {world_size!r}")
        limit = self.memory_per_rank
        plan = plan_tables(self._needs(module, world_size), [0] * world_size, limit)
        if limit is not None and (peak := max(plan.bytes_per_rank)) > limit:
            remedy = "use more ranks" + ", or leave placement open" * (self.placement is not None)
            raise PlanError(
                f"the tables do not fit in {limit:,} bytes on each of {world_size} ranks: they are "
                f"{peak - limit:,} bytes short on the fullest, and take "
                f"{sum(plan.bytes_per_rank):,} in all with the optimizer's state. Allow {peak:,} "
                f"bytes a rank, or {remedy}. The closest plan is:\n{plan}"
            )
        return plan

    def propose(self, module: nn.Module, budget: Budget) -> ShardingPlan | None:
        if not isinstance(module, Collection) or module.plan is not None:
            return None
        try:
            needs = self._needs(module, len(budget.ranks))
        except _UnsupportedError as error:
            notes = {path: str(error) for path, _ in module.named_parameters()}
            return ShardingPlan({}, notes=notes)
        plan = plan_tables(needs, budget.used, budget.memory_per_rank, budget.portions)
        sharder = copy.copy(self)
        sharder.placement = plan.placement
        return ShardingPlan({"": sharder}, bytes_per_rank=plan.bytes_per_rank)

    def shard(self, module: nn.Module) -> nn.Module:
        group = shardplug.group_of(self.process_group)
        with group.agreeing(type(self).__name__) as facts:
            plan = self.plan(module, group.size)
            assert isinstance(module, Collection)
            if module.optimizer is not None and module.optimizer.state:
                raise ValueError(
                    "this collection's fused optimizer has state, which sharding it again would "
                    "drop. Shard a new collection, and load both state_dicts into it"
                )
            tables, features = module._tables(), dict(module.features)
            facts.update(
                optimizer=[self.optimizer, self.lr, self.eps], features=[*features.items()]
            )
            for name, table in tables.items():
                if others := set(shardplug.groups_of(table.weight)) - {group}:
                    raise ValueError(
                        f"the table {name!r} is already split over ranks "
                        f"{list(others.pop().ranks)}, and a collection can have only one axis. "
                        "Shard it before anything else splits its tables"
                    )
                facts[f"the placement of {name!r}"] = plan.placement[name]
                facts[f"the table {name!r}"] = repr(table)
        # Set first, so that shard_module leaves each rank's generator alone.
        was_local, module.rank_local = module.rank_local, True
        try:
            self._cut(module, plan, group)
        except BaseException:
            module.rank_local = was_local
            raise
        module.plan, module.optimizer = plan, None
        whole_grad_rows = self.optimizer == "rowwise_adagrad"
        module._router = Router(group, plan, tables, features, whole_grad_rows)
        if self.optimizer is not None and self.lr is not None:
            weights = {name: table.weight for name, table in tables.items()}
            module.optimizer = FusedOptimizer(
                module._router, weights, self.optimizer, self.lr, self.eps
            )
        return module

    def _cut(self, module: Collection, plan: TablePlan, group: Group) -> None:
        """Give each table the layout that the plan says."""
        tables = module._tables()
        # Tables that some rank does not have whole, and so cannot simply keep as a replica.
        lacking = [
            name
            for name, table in tables.items()
            if table.weight.is_meta or shardplug.layout_of(table.weight)
        ]
        lacking = [name for names in group.exchange(lacking) for name in names]
        specs = {}
        for name, cut in plan.cuts.items():
            if cut.kind != "replicated":
                split = Split(zip(cut.sizes, range(group.size), strict=True), group)
                specs[f"{name}.weight"] = Layout(cut.shape, cut.dim, split).sharding_spec
            elif name in lacking:
                # Filled in its turn on one rank, so that no table's values depend on the plan.
                specs[f"{name}.weight"] = Layout.owned(cut.shape, 0, group).sharding_spec
        shardplug.shard_module(module, ShardingPlan(specs), self.src_rank, group.process_group)
        for name, table in tables.items():
            if plan.cuts[name].kind == "replicated" and name in lacking:
                whole = shardplug.full_tensor(table.weight.detach())
                table.weight = nn.Parameter(whole, table.weight.requires_grad)
            _kernels.prefer_huge_pages(_kernels.local(table.weight))

    def _needs(self, module: nn.Module, ranks: int) -> dict[str, Needs]:
        """Check a collection against the options, and describe its tables for the planner."""
        if not isinstance(module, Collection):
            raise TypeError(
                f"{type(self).__name__} shards an EmbeddingBagCollection or an "
                f"EmbeddingCollection, not a {type(module).__name__}"
            )
        tables, wishes = module._tables(), self.placement
        _check_tables(module, tables)
        if not isinstance(wishes, Mapping):
            wishes = {} if wishes is None else dict.fromkeys(tables, wishes)
        for what, keys, known in (
            ("placement names the table", wishes, tables),
            ("bag_lengths names the feature", self.bag_lengths, module.features),
        ):
            if unknown := [key for key in keys if key not in known]:
                raise ValueError(f"{what} {unknown[0]!r}, but there are only {list(known)}")
        ids: Counter[str] = Counter()
        for feature, name in module.features.items():
            # In hundredths. Sending a bag's sum costs about as much as reading one more row.
            ids[name] += round(100 * (self.bag_lengths.get(feature, 1) + 1))
        needs = {}
        for name, table in tables.items():
            (rows, columns), dtype = table.weight.shape, table.weight.dtype
            state = _kernels.wide(dtype).itemsize
            needs[name] = Needs(
                shape=(rows, columns),
                itemsize=dtype.itemsize,
                state_per_value=state * (self.optimizer == "adagrad"),
                state_per_row=state * (self.optimizer == "rowwise_adagrad"),
                work=ids[name] * columns * dtype.itemsize,
                frozen=not table.weight.requires_grad,
                placement=_checked_placement(name, wishes.get(name), rows, ranks),
            )
        return needs


class _UnsupportedError(ValueError):
    """A collection that works only unsharded."""


def _check_tables(module: Collection, tables: Mapping[str, Table]) -> None:
    """A sharded look-up reads the weights directly, so refuse whatever else a table would do."""
    owners: dict[int, str] = {}
    for name, table in tables.items():
        first = owners.setdefault(id(table.weight), name)
        faults = {
            "max_norm": table.max_norm is not None,
            "scale_grad_by_freq": table.scale_grad_by_freq,
            "a forward method of its own": type(table).forward is not module._kind.forward,
            "a weight that is computed": not isinstance(table.weight, nn.Parameter),
            "hooks": any(x for key, x in vars(table).items() if key in _HOOKS),
            "no values": not table.weight.numel(),
            f"the dtype {table.weight.dtype}": not table.weight.is_floating_point(),
            "an unknown mode": getattr(table, "mode", "sum") not in ("sum", "mean", "max"),
            f"the weight of {first!r} (to share a table, pass features=)": first != name,
        }
        if fault := next((fault for fault, found in faults.items() if found), None):
            raise _UnsupportedError(f"the table {name!r} cannot be sharded, as it has {fault}")
    if len(list(module.parameters())) > len(tables):
        raise _UnsupportedError(
            "a collection cannot be sharded if it has parameters beside its tables' weights, as "
            "nothing would average their gradients. Move them to its parent"
        )


def _checked_placement(name: str, wish: Any, rows: int, ranks: int) -> Placement | None:
    if wish is None or wish in KINDS or (type(wish) is int and 0 <= wish < ranks):
        return wish
    counts = isinstance(wish, Sequence) and all(type(n) is int and n >= 0 for n in wish)
    if counts and len(wish) == ranks and sum(wish) == rows:
        return tuple(wish)
    raise ValueError(
        f"cannot place the table {name!r} as {wish!r}. Give one of {KINDS}, a rank from 0 to "
        f"{ranks - 1}, or {ranks} numbers of rows that add up to {rows}"
    )


def _at_least(value: object, least: float) -> bool:
    return isinstance(value, int | float) and math.isfinite(value) and value >= least
