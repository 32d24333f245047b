"""What each rank sends in a spot check, and the error that the ranks' reports lead to."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardplug import _streams
from shardplug._collectives.group import Group
from shardplug._drift import fingerprint
from shardplug._drift.fingerprint import checksum
from shardplug.errors import MismatchError

# Every report has one size, so that ranks which are in different checks can still exchange theirs.
MOST_TENSORS = 3
_TEXT_BYTES = 768
_DIGEST = slice(_TEXT_BYTES, _TEXT_BYTES + 8)
BYTES = _DIGEST.stop + MOST_TENSORS * fingerprint.LENGTH * 8

_SAME_BATCH = (
    "A plain tensor must be the same on every rank. Give all ranks the same batch, with no "
    "DistributedSampler and no trainer that deals out batches, or join batches that differ with "
    "shardplug.from_local(batch, 0)"
)
_SAME_SEED = (
    "Seed torch alike on all ranks, and draw the same random values on each: a shuffled loader or "
    "dropout that only one rank runs also moves its generator"
)
_SAME_STEPS = (
    "Every rank must take the same steps. If one skips a batch, as after catching an error, all "
    "must skip it: agree on that first, with an all-reduce"
)


class Facts(NamedTuple):
    """What a rank reports beside its fingerprints."""

    stage: str
    """Whether it is at an op, at a module's return or in a backward pass."""
    place: str
    """Where it is, for messages. It is not compared, since an op's name may hold an address."""
    tensors: list[str]
    """The dtype and shape of each tensor."""
    steps: int
    """How many optimizer steps it has taken on the group's shards."""
    plugins: int
    generator: int
    seed: int | None
    """The seed of the random values that a module has just drawn, if it drew any."""
    new_parameters: bool


class Checksums:
    """The quick first round of a check on the CPU. Ranks that agree bit for bit send no reports."""

    _UNSURE = bytes(8)
    _MOST_BYTES = 2**21  # of a tensor; a fingerprint reads only part of a larger one

    def __init__(self, group: Group) -> None:
        self._group = group
        # They are made once, as even the smallest torch op is slow with cold caches.
        self._mine, self._all = bytearray(8 * group.size), bytearray(8 * group.size)
        self._tensors = [torch.frombuffer(x, dtype=torch.uint8) for x in (self._all, self._mine)]

    def agree(self, facts: object, tensors: Sequence[Tensor], sure: bool) -> bool:
        """Whether all ranks have the same facts and bits. A rank that is not `sure` vetoes that."""
        mine = self._UNSURE
        if sure and all(x.is_cpu and x.nbytes <= self._MOST_BYTES for x in tensors):
            sums = [checksum(x) for x in tensors]
            mine = hashlib.blake2b(repr((facts, sums)).encode(), digest_size=8).digest()
        self._mine[:] = mine * self._group.size
        self._group._share(*self._tensors)
        return mine != self._UNSURE and self._all == self._mine


def packed(
    facts: Facts, digest: Tensor | None, tensors: Sequence[Tensor], device: torch.device
) -> Tensor:
    """A report, as `BYTES` bytes on `device`. `digest` is that of the indices since the last."""
    text = json.dumps(facts).encode().ljust(_TEXT_BYTES).ljust(BYTES, b"\0")
    report = _streams.upload(torch.frombuffer(bytearray(text), dtype=torch.uint8), device)
    if digest is not None:
        report[_DIGEST].view(torch.int64).copy_(digest)
    prints = report[_DIGEST.stop :].view(torch.float64).view(MOST_TENSORS, -1)
    for row, x in zip(prints, tensors, strict=False):
        found = fingerprint.fingerprint(x)
        row.copy_(_streams.upload(found, device) if found.is_cpu else found)
    return report


def judge(reports: bytes, group: Group) -> bool:
    """Raise if the ranks have drifted apart. Returns whether any of them has new parameters."""
    first = reports[:BYTES]
    facts, prints = _unpacked(first)
    new_parameters = facts.new_parameters
    for rank in range(1, group.size):
        if (report := reports[rank * BYTES : (rank + 1) * BYTES]) != first:
            other_facts, other_prints = _unpacked(report)
            _compare_progress(facts, other_facts, rank, group)
            _compare_tensors(facts, other_facts, rank, prints, other_prints)
            if report[_DIGEST] != first[_DIGEST]:
                raise MismatchError(
                    f"the ranks have drifted apart: before {facts.place}, a sharded op got plain "
                    f"indices or ids that differ between ranks 0 and {rank}. {_SAME_BATCH}"
                )
            new_parameters |= other_facts.new_parameters
    return new_parameters


def _unpacked(report: bytes) -> tuple[Facts, Sequence[Any]]:
    return Facts(*json.loads(report[:_TEXT_BYTES])), memoryview(report[_DIGEST.stop :]).cast("d")


def _compare_progress(ours: Facts, theirs: Facts, rank: int, group: Group) -> None:
    """Ranks in different places would pair up the wrong collectives, so that breaks the group."""
    if ours.stage != theirs.stage:
        group.give_up(
            f"the ranks are out of step: rank 0 is at {ours.place}, but rank {rank} is at "
            f"{theirs.place}. {_SAME_STEPS}"
        )
    if ours.steps != theirs.steps:
        group.give_up(
            f"the ranks are out of step: rank 0 has taken {ours.steps} optimizer steps, but rank "
            f"{rank} has taken {theirs.steps}. {_SAME_STEPS}"
        )
    if ours.plugins != theirs.plugins:
        raise MismatchError(
            f"ranks 0 and {rank} have different plugins by now, so they may serve an op "
            "differently. Register and unregister the same plugins on every rank"
        )


def _compare_tensors(
    ours: Facts, theirs: Facts, rank: int, prints: Sequence[float], others: Sequence[float]
) -> None:
    start = f"the ranks have drifted apart: at {ours.place},"
    remedy = _SAME_BATCH
    if ours.generator != theirs.generator:
        remedy += f". The ranks' random generators differ too, which may be the cause. {_SAME_SEED}"
    if ours.tensors != theirs.tensors:
        raise MismatchError(
            f"{start} rank 0 has plain tensors of {', '.join(ours.tensors)}, but rank {rank} has "
            f"{', '.join(theirs.tensors)}. {remedy}"
        )
    for index, tensor in enumerate(ours.tensors):
        run = slice(index * fingerprint.LENGTH, (index + 1) * fingerprint.LENGTH)
        if how := fingerprint.difference(prints[run], others[run]):
            raise MismatchError(
                f"{start} a plain tensor of {tensor} differs between ranks 0 and {rank} {how}. "
                f"{remedy}"
            )
    if ours.seed != theirs.seed and None not in (ours.seed, theirs.seed):
        raise MismatchError(
            f"{start} the module has drawn random values, as dropout does, from the seed "
            f"{ours.seed} on rank 0 and from {theirs.seed} on rank {rank}. {_SAME_SEED}"
        )
