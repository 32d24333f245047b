"""`auto_plan`: asks the installed sharders, and keeps the accounts. It knows no module type."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from shardplug._layout.budget import Budget
from shardplug._layout.metadata import ShardMetadata, TensorProperties
from shardplug._layout.specs import ShardingSpec
from shardplug._plan import ShardingPlan, format_bytes
from shardplug._plugins.registry import registry
from shardplug._runtime import group_of
from shardplug._sharder import Sharder
from shardplug._sharding import local, paths
from shardplug._tensor.sharded import layout_of
from shardplug.errors import PlanError

_Offer = tuple[str, nn.Module, Sharder]


def auto_plan(
    module: nn.Module,
    process_group: Any = None,
    *,
    memory_per_rank: int | None = None,
    world_size: int | None = None,
) -> ShardingPlan:
    """A plan from the installed sharders. What none of them splits stays whole, with a note.

    `memory_per_rank` limits the bytes of parameters and buffers; `PlanError` says if they cannot
    fit. With `world_size`, the plan is for that many ranks, and no process group is needed.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"expected an nn.Module to plan for, not a {type(module).__name__}")
    for name, value in (("memory_per_rank", memory_per_rank), ("world_size", world_size)):
        number = isinstance(value, int | float) and not isinstance(value, bool)
        if value is not None and not (number and value >= 1 and value % 1 == 0):
            raise ValueError(f"{name} must be a positive whole number or None, not {value!r}")
    if world_size is not None and process_group is not None:
        raise ValueError("give auto_plan a process_group or a world_size, not both")
    for path, x in paths.tensors_of(module).items():
        if nn.parameter.is_lazy(x):
            raise ValueError(f"{path!r} has no shape yet: run the module once before planning")
    limit = None if memory_per_rank is None else int(memory_per_rank)
    if world_size is None:
        group = group_of(process_group)
        ranks, process_group = tuple(group.ranks), group.process_group
    else:
        ranks = tuple(range(int(world_size)))

    offers, unclaimed = _offers(module, process_group)
    plan = _Draft(module, ranks, unclaimed).fill(offers, limit, tight=False)
    if limit is not None and _peak(plan) > limit:
        plan = min(plan, _Draft(module, ranks, unclaimed).fill(offers, limit, True), key=_peak)
        if _peak(plan) > limit:
            raise _shortfall(module, offers, plan, limit)
    return plan


def _offers(root: nn.Module, process_group: Any) -> tuple[list[_Offer], str]:
    """Whom to ask about what, in order, and why anything else stays whole."""
    names = dict.fromkeys(kind.name for kind in registry.sharders())
    sharders = [registry.sharder(name)(process_group=process_group, src_rank=0) for name in names]
    offers = [
        (path, module, sharder)
        for path, module in root.named_modules()
        for sharder in sharders
        if sharder.accepts(module)
    ]
    offers.sort(key=lambda offer: -offer[2].priority)
    # Other sharders take it that plain tensors are the same on every rank. Here they are not.
    if local.rank_local_paths(root) or any(sharder.rank_local for *_, sharder in offers):
        return [each for each in offers if each[2].rank_local], "each rank has a batch of its own"
    return offers, "no sharder splits it"


class _Draft:
    def __init__(self, root: nn.Module, ranks: tuple[int, ...], unclaimed: str = "") -> None:
        self.ranks, self.unclaimed = ranks, unclaimed
        self.tensors = paths.distinct(paths.tensors_of(root))
        self.open = {id(x): x for x in self.tensors.values()}
        self.held = [0] * len(ranks)
        self.plan: dict[str, ShardingSpec | Sharder | str] = {}
        self.outputs: dict[str, ShardingSpec] = {}
        self.local_outputs: list[str] = []
        self.notes: dict[str, str] = {}
        self.wants_root = ""
        for x in self.tensors.values():
            if layout := layout_of(x):
                self._settle(x, layout.shards)

    def fill(self, offers: Sequence[_Offer], limit: int | None, tight: bool) -> ShardingPlan:
        # Until it is planned, a tensor counts as evenly split if some sharder may split it.
        offered = {id(x) for _, module, _ in offers for x in paths.tensors_of(module).values()}
        guess = {
            key: x.nbytes // (len(self.ranks) if key in offered else 1)
            for key, x in self.open.items()
        }
        for path, module, sharder in offers:
            inside = {id(x) for x in paths.tensors_of(module).values()}
            # Buffers stay open, and are no reason to ask again about a module that has its plan.
            if not any(key in self.open for key in [*map(id, module.parameters())] or inside):
                continue
            rest = sum(guess[key] for key in self.open if key not in inside)
            budget = Budget(self.ranks, [held + rest for held in self.held], limit, tight)
            try:
                if (proposal := sharder.propose(module, budget)) is not None:
                    self._accept(path, module, proposal)
            except Exception as error:
                error.add_note(f"This was {type(sharder).__name__}.propose on {path!r}.")
                raise
        if self.wants_root and not self.plan:
            raise PlanError(self.wants_root)
        for path, x in self.tensors.items():
            if id(x) in self.open:
                self._settle(x)
                if isinstance(x, nn.Parameter):
                    self.notes[path] = self.unclaimed
        order = {path: index for index, path in enumerate(self.tensors)}
        notes = dict(sorted(self.notes.items(), key=lambda note: order.get(note[0], -1)))
        outputs = self.outputs or None, self.local_outputs or None
        return ShardingPlan(self.plan, *outputs, notes=notes, bytes_per_rank=self.held)

    def _accept(self, prefix: str, module: nn.Module, proposal: ShardingPlan) -> None:
        """Take the parts of a proposal that concern what is still open."""
        if not isinstance(proposal, ShardingPlan):
            raise TypeError(f"propose must return a ShardingPlan or None, not {proposal!r}")
        tensors, modules = paths.tensors_of(module), paths.modules_of(module)
        before = set(self.open)

        def full(path: str) -> str:
            return f"{prefix}.{path}".strip(".")

        for key, value in proposal.plan.items():
            is_spec = isinstance(value, ShardingSpec)
            if not (found := paths.matches(key, tensors if is_spec else modules)):
                raise paths.no_match(module, key, is_spec)
            for path in found:
                if isinstance(value, ShardingSpec):
                    if id(x := tensors[path]) in self.open:
                        self.plan[full(path)] = value
                        properties = TensorProperties(x.dtype)
                        self._settle(x, value.build_metadata(x.shape, properties).shards_metadata)
                elif not full(path):
                    self.wants_root = (
                        f"a sharder would replace this {type(module).__name__}, which it cannot do "
                        "to the root. Wrap it in a parent, such as nn.ModuleDict"
                    )
                else:
                    self._hand_over(full(path), modules[path], value, proposal.bytes_per_rank)
        for path, note in proposal.notes.items():
            if path in tensors and id(tensors[path]) in self.open:
                self._settle(tensors[path])
            if id(tensors[path]) in before if path in tensors else before != set(self.open):
                self.notes[full(path)] = note
        if before != set(self.open):
            self.outputs |= {full(key): x for key, x in (proposal.output_plan or {}).items()}
            self.local_outputs += map(full, proposal.return_local_tensor or ())

    def _hand_over(
        self, path: str, module: nn.Module, sharder: Sharder | str, sizes: Sequence[int] | None
    ) -> None:
        inside = paths.distinct(paths.tensors_of(module)).values()
        if any(id(x) not in self.open for x in inside):
            return
        self.plan[path] = sharder
        if sizes is None:
            self.notes[path] = "its sharder does not say what it takes, so it counts as whole"
            sizes = [sum(x.nbytes for x in inside)] * len(self.ranks)
        if len(sizes) != len(self.ranks):
            raise ValueError(f"bytes_per_rank needs {len(self.ranks)} numbers, not {sizes!r}")
        self.held = [old + new for old, new in zip(self.held, sizes, strict=True)]
        for x in inside:
            del self.open[id(x)]

    def _settle(self, x: Tensor, shards: Iterable[ShardMetadata] | None = None) -> None:
        del self.open[id(x)]
        if shards is None:
            self.held = [held + x.nbytes for held in self.held]
        for shard in shards or ():
            if (rank := shard.placement.rank()) not in self.ranks:
                raise ValueError(f"{shard} is not on one of the ranks {list(self.ranks)}")
            self.held[self.ranks.index(rank)] += math.prod(shard.shard_sizes) * x.element_size()


def _peak(plan: ShardingPlan) -> int:
    return max(plan.bytes_per_rank or [0])


def _shortfall(root: nn.Module, offers: list[_Offer], plan: ShardingPlan, limit: int) -> PlanError:
    """The error, with a number of ranks that was tried and fits, if there is one."""
    sizes = plan.bytes_per_rank or ()
    count, peak, remedy = len(sizes), _peak(plan), "More ranks would not help"
    for _ in range(12):
        # As if everything could be split, which makes it a lower bound.
        count, last = max(count + 1, -(-count * peak // limit)), peak
        if count > 1024:
            break
        try:
            peak = _peak(_Draft(root, tuple(range(count))).fill(offers, limit, tight=True))
        except PlanError:
            continue
        if peak <= limit:
            remedy = f"So would {count} ranks, with {format_bytes(peak)} on the fullest"
        if peak <= limit or (peak >= last and count > 4 * len(sizes)):
            break
    return PlanError(
        f"{type(root).__name__} does not fit on {len(sizes)} rank{'s' * (len(sizes) > 1)} of "
        f"{format_bytes(limit)}: the fullest needs {format_bytes(_peak(plan))}, which is "
        f"{format_bytes(_peak(plan) - limit)} too much. A limit of {_peak(plan)} bytes would fit. "
        f"{remedy}"
    )
