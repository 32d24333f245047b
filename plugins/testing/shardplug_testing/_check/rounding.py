"""Tells rounding from faults in half precision, where no fixed tolerance can."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from shardplug_testing._calls import Calls
from shardplug_testing._flaws import HALVES, first_flaw
from shardplug_testing._sweep import Case

_DRAWS = 4  # of rounding errors in the inputs, to see how far they move each result
_MARGIN = 4


def is_rounding(calls: Calls, case: Case) -> bool:
    """Whether a case is about as near to the float64 result as half precision lets it be.

    An element may be off by a few times the sum of dense's own largest error, and of how far
    rounding the inputs moves it. The latter allows for sums whose terms cancel.
    """
    eps = max(torch.finfo(x.dtype).eps for x in calls.tensors.values() if x.dtype in HALVES)
    generator = torch.Generator().manual_seed(0)

    def widened(x: Tensor) -> Tensor:
        return x.double() if x.is_floating_point() else x

    def shaken(x: Tensor) -> Tensor:
        noise = torch.rand(x.shape, generator=generator, dtype=torch.float64).to(x.device) - 0.5
        return x.double() * (1 + eps * noise) if x.is_floating_point() else x

    dense, found = calls.observe_dense(), calls.observe(case)
    try:
        exact = calls.observe_dense(widened)
    except RuntimeError:  # an argument such as `dtype=` may rule float64 out
        exact = dense
    try:
        near = [calls.observe_dense(shaken) for _ in range(_DRAWS)]
    except RuntimeError:  # or noise may move a value out of the op's domain
        near = []
    # One run may happen to round well, so dense's own error is also taken on nearby inputs.
    runs = [(dense, exact), *_nearby_runs(calls, eps)]
    for name, ours in found.items():
        if _are_alike(ours, dense.get(name), exact.get(name)) and ours.dtype is dense[name].dtype:
            others = [each[name] for each in near if _are_alike(ours, each.get(name))]
            pairs = [
                (a[name], b[name]) for a, b in runs if _are_alike(ours, a.get(name), b.get(name))
            ]
            error = max((a.double() - b).abs().nan_to_num(0, 0).max() for a, b in pairs)
            close = _is_close(ours.detach(), dense[name], exact[name], others, error, eps)
            if name.startswith("the gradient") and _nears_overflow(exact[name], ours.dtype):
                close |= ~(ours.isfinite() & dense[name].isfinite())
            found[name] = dense[name].where(close, ours.detach())
    return not any(calls.group.exchange(bool(first_flaw(found, dense))))


def _nearby_runs(calls: Calls, eps: float) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Dense results on slightly changed inputs, each in their own dtypes and in float64."""

    def observe(seed: int, wide: bool) -> dict[str, Any]:
        generator = torch.Generator().manual_seed(seed)

        def changed(x: Tensor) -> Tensor:
            if not x.is_floating_point():
                return x
            noise = torch.rand(x.shape, generator=generator).to(x.device)
            x = (x * (1 + _MARGIN * eps * noise)).to(x.dtype)
            return x.double() if wide else x

        return calls.observe_dense(changed)

    with contextlib.suppress(RuntimeError):
        yield from ((observe(seed, False), observe(seed, True)) for seed in range(_DRAWS))


def _are_alike(*values: Any) -> bool:
    """Whether all are floating-point tensors of one shape, and not empty."""
    floats = all(isinstance(x, Tensor) and x.is_floating_point() and x.numel() for x in values)
    return floats and all(x.layout is torch.strided and x.shape == values[0].shape for x in values)


def _nears_overflow(exact: Tensor, dtype: torch.dtype) -> bool:
    """Whether a rank's term of this gradient could overflow, as it is not kept in float32."""
    return bool(exact.abs().nan_to_num(0).max() > torch.finfo(dtype).max / 16)


def _is_close(
    ours: Tensor, dense: Tensor, exact: Tensor, near: list[Tensor], error: Tensor, eps: float
) -> Tensor:
    def gap(x: Tensor) -> Tensor:
        return (x.double() - exact).abs().nan_to_num(0, 0)

    size = exact.double().abs().nan_to_num(0, 0)
    moved = torch.stack([eps * size, *map(gap, near)]).amax(0)
    # The mean stands in where a few draws happen to leave an element almost where it was.
    slack = _MARGIN * (error + moved.clamp(min=moved.mean()))
    # Dense torch sets no standard where it overflows on the way, or has no digit right.
    overflowed = ~dense.isfinite() & ~ours.isfinite() & exact.isfinite()
    return ((ours.double() - exact).abs() <= slack) | overflowed | (error > 4 * size.max() > 0)
