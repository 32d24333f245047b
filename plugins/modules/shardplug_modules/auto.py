"""`auto_plan`: merges the sharders' proposals and counts their bytes. It knows no module type."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
from shardplug_modules import checks, paths, portions
from shardplug_modules.special import nbytes

#: A module's path, the module, and a sharder that accepts it.
_Offer = tuple[str, nn.Module, Sharder]
#: The arguments and keywords of a call.
_Call = tuple[tuple[Any, ...], dict[str, Any]]
_MOST_ATTEMPTS = 5


def auto_plan(
    module: nn.Module,
    process_group: Any = None,
    *,
    memory_per_rank: int | Sequence[int] | None = None,
    world_size: int | None = None,
    example_inputs: Any = None,
    speed_per_rank: Sequence[float] | None = None,
) -> ShardingPlan:
    """Make a plan from the installed sharders. What none of them splits stays whole, with a note.

    `example_inputs` is a tensor, a tuple of arguments or a dict of keywords. With it, the plan
    comes from a trace of that call, whatever the module. `memory_per_rank` limits the bytes of
    parameters and buffers, and may be a list by rank; `PlanError` says if they cannot fit. Within
    it, the ranks' shares follow `speed_per_rank`. With `world_size`, the plan is for that many
    ranks, and no process group is needed.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"expected an nn.Module to plan for, not a {type(module).__name__}")
    number = isinstance(world_size, int | float) and not isinstance(world_size, bool)
    if world_size is not None and not (number and world_size >= 1 and world_size % 1 == 0):
        raise ValueError(f"world_size must be a positive whole number or None, not {world_size!r}")
    if world_size is not None and process_group is not None:
        raise ValueError("give auto_plan a process_group or a world_size, not both")
    for path, x in paths.tensors_of(module).items():
        if nn.parameter.is_lazy(x):
            raise ValueError(f"{path!r} has no shape yet: run the module once before planning")
    if world_size is None:
        group = shardplug.group_of(process_group)
        ranks, process_group = tuple(group.ranks), group.process_group
    else:
        ranks = tuple(range(int(world_size)))
    limits = portions.limits_of(memory_per_rank, len(ranks))
    speeds = portions.speeds_of(speed_per_rank, len(ranks))
    call = _as_call(example_inputs)

    offers, unclaimed = _offers(module, process_group, call is not None)
    attempts = _attempts(lambda: _Draft(module, ranks, unclaimed, call), offers, limits, speeds)
    closest = next(attempts)
    while limits and _excess(closest, limits) > 0:
        if (plan := next(attempts, None)) is None:
            error = _shortfall(module, offers, closest, limits, call)
            error.closest = closest
            raise error
        closest = min(closest, plan, key=lambda plan: _excess(plan, limits))
    return closest


def _as_call(inputs: Any) -> _Call | None:
    """`example_inputs`, as arguments and keywords."""
    if inputs is None:
        return None
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    if not isinstance(inputs, Tensor | tuple | list):
        raise TypeError(
            "example_inputs must be a tensor, a tuple of arguments or a dict of keywords, not a "
            f"{type(inputs).__name__}"
        )
    return (inputs,) if isinstance(inputs, Tensor) else tuple(inputs), {}


def _attempts(
    new_draft: Callable[[], "_Draft"],
    offers: list[_Offer],
    limits: list[int] | None,
    speeds: list[float],
) -> Iterator[ShardingPlan]:
    """Plans to try, the fastest first.

    On unequal ranks, work is moved to those with room before the sharders are told to split more.
    """
    unequal = len(set(limits or ())) > 1 or len(set(speeds)) > 1
    shares = speeds
    for tight in (False, True):
        margins = [0] * len(speeds)
        for attempt in range(_MOST_ATTEMPTS if unequal else 1):
            draft = new_draft()
            yield draft.fill(offers, limits, tight, shares)
            assert limits
            split = sum(draft.held) - draft.whole * len(speeds)
            if not (unequal and split):
                break
            # Units such as heads do not divide exactly, so a rank that is still over gets less.
            for at, held in enumerate(draft.held) if attempt else ():
                if held > limits[at]:
                    margins[at] += held - limits[at] + (split << attempt) // 2000
            free = (limit - draft.whole - x for limit, x in zip(limits, margins, strict=True))
            last, shares = shares, portions.within(speeds, [each / split for each in free])
            if shares == last and attempt:
                break


def _offers(root: nn.Module, process_group: Any, traced: bool) -> tuple[list[_Offer], str]:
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
    if traced:  # by the sharder that has hints for a part of the model, if there is one
        tracers = (each for *_, each in offers if isinstance(each, shardplug.TracingSharder))
        offers.insert(0, ("", root, next(tracers, None) or shardplug.TracingSharder(process_group)))
    offers.sort(key=lambda offer: -offer[2].priority)
    # Ordinary sharders need all ranks to have the same batch, so they cannot mix with these.
    if shardplug.rank_local_modules(root) or any(sharder.rank_local for *_, sharder in offers):
        return [each for each in offers if each[2].rank_local], "each rank has a batch of its own"
    return offers, "no sharder splits it"


class _Draft:
    """An unfinished plan. `unclaimed` is the note for a parameter that no sharder splits."""

    def __init__(
        self, root: nn.Module, ranks: tuple[int, ...], unclaimed: str, call: _Call | None
    ) -> None:
        self.ranks, self.unclaimed, self.call = ranks, unclaimed, call
        self.whole = 0  # the part of `held` that every rank has
        self.tensors = paths.distinct_tensors(root)
        self.undecided = {id(x): x for x in self.tensors.values()}
        self.held = [0] * len(ranks)  # each rank's bytes of the tensors that are decided
        self.plan: dict[str, ShardingSpec | Sharder | str] = {}
        self.outputs: dict[str, ShardingSpec | None] = {}
        self.local_outputs: list[str] = []
        self.notes: dict[str, str] = {}
        self.root_refusal = ""  # the error to raise if a sharder for the root is all there is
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

    def fill(
        self, offers: Sequence[_Offer], limits: list[int] | None, tight: bool, shares: list[float]
    ) -> ShardingPlan:
        """Ask each sharder in turn, and return the finished plan."""
        uneven = tuple(shares) if len(set(shares)) > 1 else None
        # Sharders know one limit, so what a smaller rank lacks counts as used once memory is short.
        limit = max(limits) if limits else None
        lacking = [max(limits) - own for own in limits] if limits and tight else [0] * len(shares)
        # Until it is planned, a tensor counts as split if some sharder may split it.
        offered = {id(x) for _, module, _ in offers for x in paths.tensors_of(module).values()}
        sizes = {key: self._share(x, nbytes(x)) for key, x in self.undecided.items()}
        for path, module, sharder in offers:
            inside = {id(x) for x in paths.tensors_of(module).values()}
            # Once all its parameters are decided, a module is not offered again for its buffers.
            deciding = set(map(id, module.parameters())) or inside
            if self.undecided.keys().isdisjoint(deciding):
                continue
            rest = self.undecided.keys() - inside
            split, whole = (
                sum(map(sizes.__getitem__, x)) for x in (rest & offered, rest - offered)
            )
            used = [
                held + lacks + whole + round(split * share)
                for held, lacks, share in zip(self.held, lacking, shares, strict=True)
            ]
            call = None if path else self.call
            budget = Budget(self.ranks, used, limit, tight, portions=uneven, example_inputs=call)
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
            self.whole += size
        for shard in shards or ():
            if (rank := shard.placement.rank()) not in self.ranks:
                raise ValueError(f"{shard} is not on one of the ranks {list(self.ranks)}")
            size = math.prod(shard.shard_sizes) * x.element_size()
            self.held[self.ranks.index(rank)] += self._share(x, size)


def _peak(plan: ShardingPlan) -> int:
    return max(plan.bytes_per_rank or [0])


def _excess(plan: ShardingPlan, limits: list[int]) -> int:
    """The most bytes by which a rank is over its limit."""
    return max(held - limit for held, limit in zip(plan.bytes_per_rank or (), limits, strict=True))


def _shortfall(
    root: nn.Module, offers: list[_Offer], plan: ShardingPlan, limits: list[int], call: _Call | None
) -> PlanError:
    """Return the error for a plan that is too big. It names a number of ranks that fits, if any."""
    sizes, limit = plan.bytes_per_rank or (), limits[0]
    if len(set(limits)) > 1:
        given, needed = (", ".join(map(format_bytes, each)) for each in (limits, sizes))
        return PlanError(
            f"{type(root).__name__} does not fit on ranks of {given}: the closest plan needs "
            f"{needed}, which on one rank is {format_bytes(_excess(plan, limits))} too much. Raise "
            "the limits, or add a rank"
        )
    count, peak, remedy = len(sizes), _peak(plan), "More ranks would not help"
    for _ in range(12):
        # The next count to try assumes that everything can be split, so it is a lower bound.
        count, last = max(count + 1, -(-count * peak // limit)), peak
        if count > 1024:
            break
        try:
            draft = _Draft(root, tuple(range(count)), "", call)
            peak = _peak(draft.fill(offers, [limit] * count, True, [1 / count] * count))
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
