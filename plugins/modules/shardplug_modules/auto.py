"""`auto_plan`: merges the sharders' proposals and counts their bytes. It knows no module type."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

import shardplug
from shardplug import (
    Budget,
    Layout,
    Sharder,
    ShardingPlan,
    ShardingSpec,
    format_bytes,
    special_kind,
)
from shardplug.errors import PlanError
from shardplug_modules import checks, paths
from shardplug_modules.special import nbytes

#: A module's path, the module, and a sharder that accepts it.
_Offer = tuple[str, nn.Module, Sharder]


def auto_plan(
    module: nn.Module,
    process_group: Any = None,
    *,
    memory_per_rank: int | None = None,
    world_size: int | None = None,
) -> ShardingPlan:
    """Make a plan from the installed sharders. What none of them splits stays whole, with a note.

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
        group = shardplug.group_of(process_group)
        ranks, process_group = tuple(group.ranks), group.process_group
    else:
        ranks = tuple(range(int(world_size)))

    offers, unclaimed = _offers(module, process_group)
    plan = _Draft(module, ranks, unclaimed).fill(offers, limit, tight=False)
    if limit is not None and _peak(plan) > limit:
        tighter = _Draft(module, ranks, unclaimed).fill(offers, limit, tight=True)
        plan = min(plan, tighter, key=_peak)
        if _peak(plan) > limit:
            error = _shortfall(module, offers, plan, limit)
            error.closest = plan
            raise error
    return plan


def _offers(root: nn.Module, process_group: Any) -> tuple[list[_Offer], str]:
    """Return the offers in the order to try them, and the note for a tensor that none splits."""
    table = shardplug.op_table()
    names = dict.fromkeys(kind.name for kind in table.sharders)
    sharders = [table.sharder(name)(process_group=process_group, src_rank=0) for name in names]
    offers = [
        (path, module, sharder)
        for path, module in root.named_modules()
        for sharder in sharders
        if sharder.accepts(module)
    ]
    offers.sort(key=lambda offer: -offer[2].priority)
    # Ordinary sharders need all ranks to have the same batch, so they cannot mix with these.
    if shardplug.rank_local_modules(root) or any(sharder.rank_local for *_, sharder in offers):
        return [each for each in offers if each[2].rank_local], "each rank has a batch of its own"
    return offers, "no sharder splits it"


class _Draft:
    """An unfinished plan. `unclaimed` is the note for a parameter that no sharder splits."""

    def __init__(self, root: nn.Module, ranks: tuple[int, ...], unclaimed: str = "") -> None:
        self.ranks, self.unclaimed = ranks, unclaimed
        self.tensors = paths.distinct_tensors(root)
        self.undecided = {id(x): x for x in self.tensors.values()}
        self.held = [0] * len(ranks)  # each rank's bytes of the tensors that are decided
        self.plan: dict[str, ShardingSpec | Sharder | str] = {}
        self.outputs: dict[str, ShardingSpec] = {}
        self.local_outputs: list[str] = []
        self.notes: dict[str, str] = {}
        self.root_refusal = ""
        for x in self.tensors.values():
            if (layout := shardplug.layout_of(x)) and (own := self._own_cut(layout)):
                self._settle(x, own.shards)

    def _own_cut(self, layout: Layout) -> Layout | None:
        """The part of a layout that these ranks make. One on other axes can take a further cut."""
        within = (axis for axis in layout.groups if {*axis.ranks} <= {*self.ranks})
        return next(map(layout.along, within), None)

    def _share(self, x: Tensor, size: int) -> int:
        """The most that a rank has of `size` bytes of `x`, going by its cuts over other axes."""
        for _, split in layout.cuts if (layout := shardplug.layout_of(x)) else ():
            if split.length and not {*split.group.ranks} <= {*self.ranks}:
                size = -(-size * max(split.sizes) // split.length)
        return size

    def fill(self, offers: Sequence[_Offer], limit: int | None, tight: bool) -> ShardingPlan:
        """Ask each sharder in turn, and return the finished plan."""
        # Until it is planned, a tensor counts as evenly split if some sharder may split it.
        offered = {id(x) for _, module, _ in offers for x in paths.tensors_of(module).values()}
        guess = {
            key: self._share(x, nbytes(x)) // (len(self.ranks) if key in offered else 1)
            for key, x in self.undecided.items()
        }
        for path, module, sharder in offers:
            inside = {id(x) for x in paths.tensors_of(module).values()}
            # Once all its parameters are decided, a module is not offered again for its buffers.
            deciding = set(map(id, module.parameters())) or inside
            if self.undecided.keys().isdisjoint(deciding):
                continue
            rest = sum(guess[key] for key in self.undecided if key not in inside)
            budget = Budget(self.ranks, [held + rest for held in self.held], limit, tight)
            try:
                if (proposal := sharder.propose(module, budget)) is not None:
                    self._accept(path, module, proposal)
            except Exception as error:
                error.add_note(f"This was {type(sharder).__name__}.propose on {path!r}.")
                raise
        if self.root_refusal and not self.plan:
            raise PlanError(self.root_refusal)
        for path, x in self.tensors.items():
            if id(x) in self.undecided:
                self._settle(x)
                if isinstance(x, nn.Parameter):
                    kind = special_kind(x)
                    self.notes[path] = f"it is {kind}" if kind else self.unclaimed
        order = {path: index for index, path in enumerate(self.tensors)}
        notes = dict(sorted(self.notes.items(), key=lambda note: order.get(note[0], -1)))
        outputs = self.outputs or None, self.local_outputs or None
        return ShardingPlan(self.plan, *outputs, notes=notes, bytes_per_rank=self.held)

    def _accept(self, prefix: str, module: nn.Module, proposal: ShardingPlan) -> None:
        """Take the parts of a proposal that concern what is still undecided."""
        if not isinstance(proposal, ShardingPlan):
            raise TypeError(f"propose must return a ShardingPlan or None, not {proposal!r}")
        tensors, modules = paths.tensors_of(module), paths.modules_of(module)
        # If one tensor cannot be sharded, those that go with it, such as its bias, stay whole too.
        if any(special_kind(x) for _, x, _ in checks.specs_in(module, proposal)):
            return
        before, sizes = set(self.undecided), proposal.bytes_per_rank
        for key, value in proposal.plan.items():
            if isinstance(value, ShardingSpec):
                for path in paths.find_tensors(module, key, tensors):
                    self._plan_spec(paths.join(prefix, path), tensors[path], value)
            else:
                for path in paths.find_modules(module, key, modules, "shard"):
                    self._plan_sharder(paths.join(prefix, path), modules[path], value, sizes)
                    if sizes and paths.join(prefix, path) in self.plan:
                        sizes = [0] * len(sizes)  # they are the bytes of all its sharders
        for path, note in proposal.notes.items():
            x = tensors.get(path)
            if x is not None and id(x) in self.undecided:  # a note and no spec: it stays whole
                self._settle(x)
            # A note is kept if this proposal decided what it is about.
            if len(self.undecided) < len(before) and (x is None or id(x) in before):
                self.notes[paths.join(prefix, path)] = note
        if len(self.undecided) < len(before):
            for key, spec in (proposal.output_plan or {}).items():
                self.outputs[paths.join(prefix, key)] = spec
            for key in proposal.return_local_tensor or ():
                self.local_outputs.append(paths.join(prefix, key))

    def _plan_spec(self, path: str, x: Tensor, spec: ShardingSpec) -> None:
        """Plan a spec for a tensor, unless it is already decided."""
        if id(x) in self.undecided:
            self.plan[path] = spec
            metadata = spec.build_metadata(x.shape, shardplug.TensorProperties(x.dtype))
            self._settle(x, metadata.shards_metadata)

    def _plan_sharder(
        self, path: str, module: nn.Module, sharder: Sharder | str, sizes: Sequence[int] | None
    ) -> None:
        """Plan a sharder for a module, unless a part of it is already decided."""
        if not path:
            self.root_refusal = (
                f"a sharder would replace this {type(module).__name__}, which it cannot do "
                "to the root. Wrap it in a parent, such as nn.ModuleDict"
            )
            return
        inside = paths.distinct_tensors(module).values()
        if any(id(x) not in self.undecided for x in inside):
            return
        self.plan[path] = sharder
        if sizes is None:
            self.notes[path] = "its sharder does not say what it takes, so it counts as whole"
            sizes = [sum(nbytes(x) for x in inside)] * len(self.ranks)
        if len(sizes) != len(self.ranks):
            raise ValueError(f"bytes_per_rank needs {len(self.ranks)} numbers, not {sizes!r}")
        self.held = [old + new for old, new in zip(self.held, sizes, strict=True)]
        for x in inside:
            del self.undecided[id(x)]

    def _settle(self, x: Tensor, shards: Iterable[shardplug.ShardMetadata] | None = None) -> None:
        """Count a tensor as decided: cut into `shards`, or else whole on every rank."""
        del self.undecided[id(x)]
        if shards is None:
            size = self._share(x, nbytes(x))
            self.held = [held + size for held in self.held]
        for shard in shards or ():
            if (rank := shard.placement.rank()) not in self.ranks:
                raise ValueError(f"{shard} is not on one of the ranks {list(self.ranks)}")
            size = math.prod(shard.shard_sizes) * x.element_size()
            self.held[self.ranks.index(rank)] += self._share(x, size)


def _peak(plan: ShardingPlan) -> int:
    return max(plan.bytes_per_rank or [0])


def _shortfall(root: nn.Module, offers: list[_Offer], plan: ShardingPlan, limit: int) -> PlanError:
    """Return the error for a plan that is too big. It names a number of ranks that fits, if any."""
    sizes = plan.bytes_per_rank or ()
    count, peak, remedy = len(sizes), _peak(plan), "More ranks would not help"
    for _ in range(12):
        # The next count to try assumes that everything can be split, so it is a lower bound.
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
