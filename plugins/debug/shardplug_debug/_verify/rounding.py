"""Tells a wrong value from one that is only rounded differently.

No fixed tolerance can: a sum that cancels keeps the rounding of its large terms. So an element that
misses a tight tolerance gets a second chance. The dense op runs again on slightly changed operands,
and the element may be off by about as much as its dense value then moves.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardplug import Box, Layout, Ranks
from shardplug_debug._verify.dense import Part

# What some elements may be off by, from their dense values, their values in a run on other inputs,
# and the whole tensor from that run.
_Allowance = Callable[[Tensor, Tensor, Tensor], Tensor]
_NUDGES = 12  # one random change may happen to leave an element where it is, but not all of these
_SHARDS = 4  # how many ranks' shards are scaled, one at a time
_SHAKES = 4  # runs on inputs that are changed by much more than rounding


@dataclass(frozen=True)
class Precision:
    """How exact a call can be, going by the coarsest dtype that takes part in it."""

    eps: float
    tolerance: float

    @classmethod
    def of(cls, tensors: Iterable[Tensor], dtypes: Iterable[torch.dtype]) -> "Precision":
        floats = [x for x in tensors if _is_inexact(x)]
        dtypes = [torch.float64, *dtypes, *(x.dtype for x in floats)]
        eps = max(torch.finfo(dtype).eps for dtype in dtypes)
        if eps > 1e-6:  # half precision, whose kernels add up in float32
            return cls(eps, 2 * eps)
        if eps < 1e-10:
            return cls(eps, 2**-36)
        # An accelerator may multiply in TF32.
        return cls(eps, 2**-15 if all(x.is_cpu for x in floats) else 2**-10)


def compare(
    found: Mapping[str, Part],
    expected: Mapping[str, Tensor],
    precision: Precision,
    inputs: Sequence[Part],
    rerun: Callable[[Sequence[Tensor]], Mapping[str, Tensor]],
    is_random: bool,
) -> str | None:
    """A sentence on the first of this rank's parts that rounding cannot explain, or None.

    `rerun` computes `expected` from `inputs`, which are whole but still name their layouts.
    """
    suspects = [
        suspect
        for name, part in found.items()
        for box, piece in _pieces(part).items()
        if (suspect := _Suspect.of(name, box, piece, expected[name], precision))
    ]
    exact = [suspect for suspect in suspects if not _is_inexact(suspect.dense)]
    if suspects and not exact:
        for changed, allowance in _probes(inputs, precision, is_random):
            try:
                moved = rerun(changed)
            except Exception:  # the op may refuse another dtype, or values outside its domain
                continue
            if not (suspects := [each for each in suspects if each.remains(moved, allowance)]):
                break
    return (exact or suspects)[0].describe() if suspects else None


def are_close(x: Tensor, other: Tensor, precision: Precision) -> bool:
    """Whether two tensors differ, as a whole, only as those from different devices may."""
    if not _is_inexact(x):
        return x.equal(other)
    x, other = _wide(x.to_dense()), _wide(other.to_dense())
    size = _sizes(other).double().norm()
    return bool(_gap(x, other).double().norm() <= precision.tolerance * size)


@dataclass
class _Suspect:
    """The elements of one box of a value that rounding has not explained so far."""

    name: str
    box: Box
    shape: torch.Size
    at: Tensor
    """Their positions in the flattened box."""
    sharded: Tensor
    dense: Tensor
    slack: Tensor
    """What each may be off by in any case."""

    @classmethod
    def of(
        cls, name: str, box: Box, piece: Tensor, whole: Tensor, precision: Precision
    ) -> "_Suspect | None":
        if piece.is_meta:
            return None
        ours, dense = piece.to_dense(), box.of(whole.detach().to_dense())
        if ours.dtype is not torch.complex32 and ours.equal(dense):
            return None
        ours, dense = _wide(ours).flatten(), _wide(dense).flatten()
        if not _is_inexact(dense):
            wrong, slack = ours != dense, torch.zeros_like(dense)
        else:
            info = torch.finfo(piece.dtype)
            slack = precision.tolerance * (_sizes(dense) + _small_size(dense))
            slack += 4 * info.tiny * info.eps  # below that, numbers underflow
            wrong = _gap(ours, dense) > slack
            if piece.dtype is torch.float16 and not whole.to_dense().isfinite().all():
                # Where an overflow spreads depends on the order of a sum. A loss scaler skips it.
                wrong &= ours.isfinite() & dense.isfinite()
        at = wrong.nonzero()[:, 0]
        return cls(name, box, whole.shape, at, ours[at], dense[at], slack[at]) if len(at) else None

    def remains(self, values: Mapping[str, Tensor], allowance: _Allowance) -> bool:
        """Drop the elements that a run on other inputs explains. Returns whether any are left."""
        if (whole := values.get(self.name)) is not None and whole.shape == self.shape:
            whole = whole.detach().to_dense()
            extra = allowance(self.dense, _wide(self.box.of(whole).flatten()[self.at]), whole)
            left = _gap(self.sharded, self.dense) > self.slack + extra
            self.at, self.sharded = self.at[left], self.sharded[left]
            self.dense, self.slack = self.dense[left], self.slack[left]
        return len(self.at) > 0

    def describe(self) -> str:
        inexact = _is_inexact(self.dense)
        gaps = _gap(self.sharded, self.dense) if inexact else _gap(*map(_real, self._both))
        worst = int(gaps.argmax())
        ours, dense = (x[worst].item() for x in self._both)
        inside = torch.unravel_index(self.at[worst], self.box.sizes) if self.shape else ()
        index = [offset + int(step) for offset, step in zip(self.box.offsets, inside, strict=True)]
        gap, digits = float(gaps[worst]), ".7g" if inexact else ""
        share = f" ({100 * gap / abs(dense):.3g}%)" if dense and gap < float("inf") else ""
        count = f", in {len(self.at):,} of {self.box.numel():,} elements" if index else ""
        return (
            f"{self.name} is off by {'up to ' * bool(index)}{gap:.3g}{share}{count}: "
            f"{f'at {index} ' * bool(index)}it is {ours:{digits}}, and dense gives {dense:{digits}}"
        )

    @property
    def _both(self) -> tuple[Tensor, Tensor]:
        return self.sharded, self.dense


def _probes(
    inputs: Sequence[Part], precision: Precision, is_random: bool
) -> Iterator[tuple[list[Tensor], _Allowance]]:
    """Changed inputs, each with how to turn the change in the result into an allowed error.

    Values only shrink, so that they stay in the op's domain.
    """
    generator = torch.Generator().manual_seed(0)

    def shrunk(amount: float) -> list[Tensor]:
        def shrink(x: Tensor) -> Tensor:
            noise = torch.rand(x.shape, generator=generator, device="cpu").to(x.device)
            wide = _wide(x)
            return torch.empty_like(x).copy_(wide * (1 - amount * noise.to(wide.real.dtype)))

        return [shrink(x) if _can_change(x) else x for x, _ in inputs]

    def scaled(x: Tensor, layout: Layout | None, axis: Ranks, rank: int) -> Tensor:
        if layout and (part := layout.along(axis)) and _can_change(x):
            x = x.clone()
            for box in part.boxes_by_rank[rank]:
                box.of(x).copy_(_wide(box.of(x)) * (1 - precision.tolerance))
        return x

    def sensitivity(dense: Tensor, moved: Tensor, whole: Tensor) -> Tensor:
        return 2 * _gap(moved, dense)

    for _ in range(_NUDGES // 2):
        yield shrunk(precision.tolerance), sensitivity
    # A long sum may be inexact in the dense op itself. In float64 it would draw other values.
    if not is_random:
        doubles = [_double(x) if _is_inexact(x) else x for x, _ in inputs]
        yield doubles, lambda dense, moved, _: 4 * _gap(moved, dense)
    # The ranks' terms of a sum may be far larger than the sum, and each is rounded.
    for axis in dict.fromkeys(axis for _, layout in inputs if layout for axis in layout.groups):
        for rank in range(min(axis.size, _SHARDS)):
            yield [scaled(x, layout, axis, rank) for x, layout in inputs], sensitivity
    for _ in range(_NUDGES // 2):
        yield shrunk(precision.tolerance), sensitivity
    # A saturated op, such as a softmax near 0 and 1, still rounds as it does on ordinary inputs.
    # That allowance is capped by the inputs' sizes, since the result may be huge, as it is with a
    # mask's -1e38 or after a division by a tiny number.
    sizes = [float(_sizes(x).max()) if _can_change(x) else 0 for x, _ in inputs]

    def usual_rounding(dense: Tensor, moved: Tensor, whole: Tensor) -> Tensor:
        own = 8 * precision.eps * _sizes(moved).clamp(max=max(sizes))
        others = min(float(_sizes(whole).max()), min(filter(None, sizes), default=0))
        return own.clamp(min=min(precision.tolerance, 16 * precision.eps) * others)

    for _ in range(_SHAKES):
        yield shrunk(1), usual_rounding
    for at in [at for at, size in enumerate(sizes) if size > 1][:_SHAKES]:
        tamed = [x for x, _ in inputs]
        tamed[at] = (_wide(tamed[at]) / sizes[at]).to(tamed[at].dtype)
        yield tamed, usual_rounding


def _sizes(x: Tensor) -> Tensor:
    """The absolute values, with 0 for those that are not finite."""
    return _wide(x).abs().nan_to_num(0, 0, 0)


def _small_size(flat: Tensor) -> float:
    """A size that nine in ten finite elements reach. The mean could be that of a mask's -1e38."""
    sample = flat[:: len(flat) // 997 + 1].abs()
    sample = sample[sample.isfinite()]
    return sample.kthvalue(len(sample) // 10 + 1).values.item() if len(sample) else 0


def _pieces(part: Part) -> dict[Box, Tensor]:
    if part.layout:
        return part.layout.pieces(part.local.to_dense())
    return {Box.whole(part.local.shape): part.local}


def _gap(x: Tensor, other: Tensor) -> Tensor:
    """The distance, which is 0 between equal infinities or NaNs, and infinite between others."""
    same = (x == other) | (x.isnan() & other.isnan())
    return (x - other).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)


def _is_inexact(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def _can_change(x: Tensor) -> bool:
    return _is_inexact(x) and x.layout is torch.strided and x.numel() > 0 and not x.is_meta


def _wide(x: Tensor) -> Tensor:
    """The tensor in single precision at least, which has every op."""
    if not _is_inexact(x) or x.dtype.to_real().itemsize >= 4:
        return x
    return x.to(torch.complex64 if x.is_complex() else torch.float32)


def _double(x: Tensor) -> Tensor:
    return x.to(torch.complex128 if x.is_complex() else torch.float64)


def _real(x: Tensor) -> Tensor:
    return x.cpu().double()
