"""Checks a transport: each collective must give on it what it gives on the process group."""

import functools
import itertools
import random
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import shardplug
from shardplug import Group, Transport
from shardplug_testing._check.result import CheckResult
from shardplug_testing._check.teams import Team, teams
from shardplug_testing._flaws import Difference, first_flaw
from shardplug_testing._pool import RankPool
from shardplug_testing._report import RankError, name_ranks

HOOK = "shardplug_transport"
_SUMS, _MOVES = ("all_reduce", "reduce_scatter"), ("all_gather", "all_to_all")
# The first `depth` of those that a transport accepts get every size, and the others a few.
_DTYPES = [
    getattr(torch, name)
    for names in (
        ("float32", "bfloat16", "int64", "float16", "float64", "complex64", "complex128", "bool"),
        ("int32", "int16", "int8", "uint8", "uint16", "uint32", "uint64"),
        ("float8_e4m3fn", "float8_e5m2"),
    )
    for name in names
]
_LARGE = 600_001  # elements on each rank: more than a MiB even at 16 bits, to overflow a buffer
_MARGIN = 3  # elements on each side of an input, which also leave it unaligned


@dataclass(frozen=True)
class Collective:
    """One call, on tensors that follow from it and the rank."""

    kind: str
    dtype: torch.dtype
    sizes: tuple[int, ...]
    """By rank. In an all-to-all they rotate with the sender, and an all-reduce takes their sum."""
    starters: tuple[int, ...] = ()
    """The ranks that start it and wait later. The others make the blocking call."""
    seed: int = 0
    device: str = "cpu"

    def __str__(self) -> str:
        sizes = f"sizes {list(self.sizes)}"
        if self.kind == "all_reduce":
            sizes = f"size {sum(self.sizes)}"
        elif self.kind == "all_to_all":
            sizes = f"sizes {[self.sent_by(rank) for rank in range(len(self.sizes))]}"
        how = f", by start_collective on {name_ranks(self.starters)}" if self.starters else ""
        where = f" on {self.device}" * (self.device != "cpu")
        return f"{self.kind} of {self.dtype}{where} with {sizes}{how}"

    def sent_by(self, rank: int) -> list[int]:
        # Not symmetric, so that what a rank sends cannot be taken for what it receives.
        return [*self.sizes[-rank:], *self.sizes[:-rank]]

    def buffer(self, rank: int) -> Tensor:
        """This rank's input, with a margin at both ends."""
        count = self.sizes[rank] if self.kind == "all_gather" else sum(self.sizes)
        return _values(count + 2 * _MARGIN, self.dtype, 1000 * self.seed + rank).to(self.device)

    def begin(self, group: Group, buffer: Tensor) -> Callable[[], Tensor]:
        """Call it on the part of `buffer` between the margins. The function gives the result."""
        x = buffer[_MARGIN:-_MARGIN]
        x = x.view(()) if len(x) == 1 else x.view(2, len(x) // 2) if len(x) % 2 == 0 else x
        received = [self.sent_by(rank)[group.rank] for rank in range(group.size)]
        special = {"all_reduce": [], "all_to_all": [self.sent_by(group.rank), received]}
        args = special.get(self.kind, [list(self.sizes)])
        if group.rank in self.starters:
            pending = getattr(group, f"start_{self.kind}")(x, *args)
            return lambda: pending.wait().flatten()
        result = getattr(group, self.kind)(x, *args).flatten().clone()
        return lambda: result


@dataclass(frozen=True)
class _Offer:
    """One rank's answer to the hook."""

    name: str | None = None
    dtypes: tuple[torch.dtype, ...] = ()
    device: str = "cpu"
    starts: bool = False
    """Whether it overrides `start_collective`."""

    def __str__(self) -> str:
        dtypes = ", ".join(map(str, self.dtypes)) or "nothing"
        return "no transport" if self.name is None else f"{self.name!r}, which accepts {dtypes}"


def offered_name(plugin: str, pools: Mapping[int, RankPool]) -> str:
    """The name of the first transport that the plugin offers, or else the plugin's own."""
    for team in _teams(pools):
        with team.pool:
            try:
                if name := team.run(_offer, plugin, "cpu")[0][0].name:
                    return name
            except RankError:
                break  # the check itself reports this
    return plugin


def check(plugin: str, pools: Mapping[int, RankPool], depth: int, result: CheckResult) -> None:
    """Fill in `result`."""
    where, offered, reasons = "", False, dict[str, None]()
    try:
        for team, device in [(each, device) for each in _teams(pools) for device in each.devices]:
            # On new ranks, as the hook runs once for a group, and may already have run on these.
            team.pool.close()
            with team.pool:
                where = f"on {team}, in {HOOK}"
                offers, warned = zip(*team.run(_offer, plugin, device), strict=True)
                reasons |= dict.fromkeys(warned[0])
                if len(set(offers)) > 1:
                    each = (f"\n  rank {r}: {x}" for r, x in zip(team.ranks, offers, strict=True))
                    raise Difference(f"all ranks must answer alike, but they offer{''.join(each)}")
                if offers[0].name is None:
                    continue
                result.op, offered = offers[0].name, True
                for batch in _batches(offers[0], len(team.ranks), depth):
                    what = batch[0] if len(batch) == 1 else f"{len(batch)} calls back to back"
                    where = f"on {team}, in {what}"
                    _judge(team, plugin, batch)
                    result.cases += len(batch)
                    result.device_cases += len(batch) * (device != "cpu")
                where = f"on {team}, in close"
                team.run(_close, plugin)
    except (RankError, Difference) as error:
        result.status, result.error = "failed", f"{str(error).rstrip()}\nThis was {where}"
        return
    if result.cases:
        result.status = "passed"
    elif offered:
        devices = " or ".join(_teams(pools)[0].devices).replace("cpu", "the CPU")
        result.notes.append(f"it accepts no tensors on {devices}, where the check runs")
    elif _teams(pools):
        result.notes += [f"{HOOK} offered none to these CPU ranks", *reasons]
    else:
        result.notes.append("a transport serves two or more ranks")


def _teams(pools: Mapping[int, RankPool]) -> list[Team]:
    return [team for team in teams(pools) if len(team.ranks) > 1]


def _batches(offer: _Offer, size: int, depth: int) -> Iterator[list[Collective]]:
    """Calls to make alone, the simplest first, and then a mixture to make back to back."""
    ranks, dtypes, kinds = tuple(range(size)), offer.dtypes, _SUMS + _MOVES
    even, unequal = (6,) * size, tuple(1 + 9 * rank**2 for rank in ranks)
    sparse = [tuple(7 * rank for rank in ranks), (0,) * size, (1,) + (0,) * (size - 1)]
    every = [even, unequal, *sparse, tuple(_LARGE + rank for rank in ranks)]
    seeds = itertools.count()  # one for each call, so that an earlier call's data is never right
    ways: list[tuple[int, ...]] = [(), ranks, ranks[:1]] if offer.starts else [()]
    for starters, thorough in zip(ways, (depth, 1, 0), strict=False):
        for at, dtype in enumerate(dtypes):
            for sizes, kind in itertools.product(every if at < thorough else [unequal], kinds):
                yield [Collective(kind, dtype, sizes, starters, next(seeds), offer.device)]
    pick, mixed = random.Random(0).choice, [even, unequal, *sparse, (20_001,) * size]
    # Blocking calls alone, and then mostly started ones, so that several are in flight.
    mixtures = [ways[:1], [*ways, ranks, ranks]] if offer.starts else [ways]
    for choices in mixtures if dtypes else []:
        calls = [(pick(kinds), pick(dtypes[:depth]), pick(mixed), pick(choices)) for _ in range(20)]
        # Each comes twice, since a repeat is the likeliest to reuse what the last call left.
        yield [Collective(*call, next(seeds), offer.device) for call in calls for _ in range(2)]


def _judge(team: Team, plugin: str, batch: list[Collective]) -> None:
    """Raise `Difference` for the first call that is wrong on any rank."""
    reports = zip(*team.run(_try_batch, plugin, batch), strict=True)
    for number, (call, report) in enumerate(zip(batch, reports, strict=True), 1):
        flaws, checksums = zip(*report, strict=True)
        which = f"\nIt was call {number}, the {call}" * (len(batch) > 1)
        for rank, flaw in zip(team.ranks, flaws, strict=True):
            if flaw:
                raise Difference(f"on rank {rank}, {flaw}{which}")
        if call.kind == "all_reduce" and len(set(checksums)) > 1:
            raise Difference(f"the sum does not have identical bits on every rank{which}")


@functools.cache
def _groups(process_group: Any, plugin: str) -> tuple[Group, Group, Any]:
    """A Group for the plugin's transport, a Group with none, and what the plugin offered.

    `group_of` is avoided, because it would let another plugin's transport come first.
    """
    store = process_group.get_group_store()
    group, native = (Group(process_group, dist.PrefixStore(x, store)) for x in ("test", "native"))
    transport = shardplug.op_table().plugins[plugin].hooks[HOOK](group)
    if not isinstance(transport, Transport | None):
        raise TypeError(f"{HOOK} must return a shardplug.Transport or None, not {transport!r}")
    if transport is not None:
        group.transport = _Soiling(transport)  # type: ignore[assignment]
    return group, native, transport


class _Soiling:
    """Hands a transport its `out` full of junk, as `torch.empty` does only now and then."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport

    def __getattr__(self, name: str) -> Any:
        method = getattr(self.transport, name)

        def soiling(*args: Any) -> Any:
            kind, out = args[:2] if name == "start_collective" else (name, args[0])
            if kind != "all_reduce":
                out.fill_(1)
            return method(*args)

        return soiling if name in (*_SUMS, *_MOVES, "start_collective") else method


def _offer(process_group: Any, plugin: str, device: str) -> tuple[_Offer, list[str]]:
    """What the plugin offers here, and the warnings in which it may say why it offers nothing."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        transport = _groups(process_group, plugin)[2]
    if transport is None:
        return _Offer(), [str(warning.message) for warning in caught]
    accepted = (x for x in _DTYPES if transport.accepts(torch.zeros(2, dtype=x, device=device)))
    starts = type(transport).start_collective is not Transport.start_collective
    return _Offer(transport.name, tuple(accepted), device, starts), []


def _close(process_group: Any, plugin: str) -> None:
    _groups(process_group, plugin)[2].close()


def _try_batch(process_group: Any, plugin: str, batch: list[Collective]) -> list[tuple[str, str]]:
    """For each call, this rank's flaw if it has one, and the checksum of its result."""
    group, native, _ = _groups(process_group, plugin)
    buffers, waits, afterwards = [call.buffer(group.rank) for call in batch], [], []
    for turn, (call, buffer) in enumerate(zip(batch, buffers, strict=True), 1):
        if turn % 3 == 0 and turn // 3 % group.size == group.rank:
            time.sleep(0.005)  # the others run ahead
        waits.append(call.begin(group, memory := buffer.clone()))
        afterwards.append(memory.clone())
        memory.zero_()  # the caller may reuse its memory as soon as a call returns
    results, report = [wait().clone() for wait in waits], []
    for call, buffer, result, after in zip(batch, buffers, results, afterwards, strict=True):
        if call.kind == "all_reduce":
            after[_MARGIN:-_MARGIN] = buffer[_MARGIN:-_MARGIN]
        expected = replace(call, starters=()).begin(native, buffer.to("cpu", copy=True))()
        flaw = _flaw(result.cpu(), expected, call)
        if shardplug.checksum(after) != shardplug.checksum(buffer):
            flaw = flaw or "it wrote to its input, or to the memory next to it"
        report.append((flaw, shardplug.checksum(result)))
    return report


def _flaw(ours: Tensor, native: Tensor, call: Collective) -> str:
    if shardplug.checksum(ours) == shardplug.checksum(native):
        return ""
    is_float = call.dtype.is_floating_point or call.dtype.is_complex
    # Only a sum of wide floats depends on its order: see `_values`.
    tolerance = None if is_float and call.dtype.itemsize > 2 and call.kind in _SUMS else 0
    if is_float and tolerance == 0 and call.kind in _SUMS and call.device != "cpu":
        # An accelerator may keep the sum in the dtype, which rounds it by up to 1 at each step.
        gap = (ours.float() - native.float()).abs()
        ours = ours.float().where(gap > len(call.sizes) ** 2, native.float())
    if not is_float or call.dtype.itemsize <= 2:  # torch cannot compare every dtype
        ours, native = (x.float() if is_float else x.long() for x in (ours, native))
    flaw = first_flaw({"the result": ours}, {"the result": native}, tolerance, tolerance)
    flaw = flaw.replace("from dense", "from the process group's")
    return flaw.replace("\nsharded:", "\ntransport:").replace("\ndense:", "\nprocess group:")


def _values(count: int, dtype: torch.dtype, seed: int) -> Tensor:
    """Random values that use the dtype's precision, so that a narrower detour changes them."""
    generator = torch.Generator().manual_seed(seed)
    if dtype is torch.bool:
        return torch.rand(count, generator=generator) < 0.3
    if not (dtype.is_floating_point or dtype.is_complex):
        return torch.randint(-(2**62), 2**62, (count,), generator=generator).to(dtype)
    if dtype.itemsize > 2:
        return torch.randn(count, dtype=dtype, generator=generator)
    # Whole numbers, whose sum is exact in float32, but is rounded if it is kept in the dtype.
    most = int(2 / torch.finfo(dtype).eps)
    return torch.randint(-most, most, (count,), generator=generator).to(dtype)
