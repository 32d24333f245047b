"""Torch's in-place random fills, as functions from random bits to values, element by element."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_MANTISSA = {torch.bfloat16: 8, torch.float16: 11, torch.float32: 24, torch.float64: 53}


class Distribution(NamedTuple):
    """One fill with its arguments. For a complex tensor, it gives each real and imaginary part."""

    transform: Callable[[Tensor], Tensor]
    bits: torch.dtype
    """What `transform` takes for each value: a random int32 or int64."""
    generator: torch.Generator | None


def distribution_of(fill: Callable[[Tensor], object], like: Tensor) -> Distribution | None:
    """What `fill` would draw into `like`, if it is a single call of one of the methods below.

    To find out, it runs `fill` on one element. That also has torch check the arguments.
    """
    sample = like.new_empty(1)
    with _Calls() as mode:
        fill(sample)
    if len(mode.calls) != 1:
        return None
    ((method, args, options),) = mode.calls
    if method not in _FILLS or args[0] is not sample:
        return None
    if any(isinstance(x, Tensor) for x in (*args[1:], *options.values())):
        return None
    generator = options.pop("generator", None)
    if "from" in options:
        options["from_"] = options.pop("from")
    if (transform := _FILLS[method](like.dtype, *args[1:], **options)) is None:
        return None
    # The remainder of a 32-bit number would favour the low values of a large range.
    is_wide = method is Tensor.random_ or like.dtype.to_real() is torch.float64
    return Distribution(transform, torch.int64 if is_wide else torch.int32, generator)


class _Calls(TorchFunctionMode):
    """Notes each torch call, and makes it."""

    def __init__(self) -> None:
        self.calls: list[tuple[Any, Any, dict[str, Any]]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls.append((func, args, dict(kwargs or {})))
        return func(*args, **(kwargs or {}))


def _as_float(bits: Tensor) -> Tensor:
    return bits.double() if bits.dtype is torch.int64 else bits.float()


def _unit(bits: Tensor) -> Tensor:
    """Uniform in (0, 1), from all but the sign. It is finest near 0, which makes the far tails."""
    size = _as_float(bits).abs_().add_(0.5).mul_(2.0 ** (1 - 8 * bits.itemsize))
    return size.clamp_(max=1 - torch.finfo(size.dtype).eps / 2)


def _uniform(dtype: torch.dtype, from_: float = 0.0, to: float = 1.0) -> Any:
    ends = torch.tensor([to, from_], dtype=dtype.to_real(), device="cpu")
    top = ends[0].nextafter(ends[1]).item()  # rounding must not reach `to`
    digits = max(_MANTISSA[dtype.to_real()], _MANTISSA[torch.float32])

    def transform(bits: Tensor) -> Tensor:
        unit = _as_float(bits & (2**digits - 1)).mul_(2.0**-digits)
        return unit.mul_(to - from_).add_(from_).clamp_(max=top)

    return transform


def _normal(dtype: torch.dtype, mean: float = 0.0, std: float = 1.0) -> Any:
    std /= math.sqrt(2) if dtype.is_complex else 1
    return lambda bits: (
        torch.special.ndtri(_unit(bits).div_(2)).copysign_(bits).mul_(std).add_(mean)
    )


def _log_normal(dtype: torch.dtype, mean: float = 1.0, std: float = 2.0) -> Any:
    return lambda bits: _normal(dtype, mean, std)(bits).exp_()


def _exponential(dtype: torch.dtype, lambd: float = 1.0) -> Any:
    return lambda bits: _unit(bits).log_().div_(-lambd)


def _cauchy(dtype: torch.dtype, median: float = 0.0, sigma: float = 1.0) -> Any:
    def transform(bits: Tensor) -> Tensor:
        size = _unit(bits).mul_(math.pi / 2).tan_().reciprocal_()
        return size.copysign_(bits).mul_(sigma).add_(median)

    return transform


def _geometric(dtype: torch.dtype, p: float) -> Any:
    return lambda bits: _unit(bits).log_().div_(math.log1p(-p)).ceil_()


def _bernoulli(dtype: torch.dtype, p: float = 0.5) -> Any:
    # Dropping a bit leaves room in the dtype for the bounds at which p is 0 and 1.
    return lambda bits: (bits >> 1) < round((p - 0.5) * 2 ** (8 * bits.itemsize - 1))


def _integers(dtype: torch.dtype, *args: int | None, **bounds: int | None) -> Any:
    """`random_()`, `random_(to)` and `random_(from, to)`."""
    bounds |= zip(("from_", "to") if len(args) + len(bounds) == 2 else ("to",), args, strict=False)
    if dtype.is_floating_point:
        least, most = -(2 ** _MANTISSA[dtype]), 2 ** _MANTISSA[dtype]
    else:
        least, most = (0, 1) if dtype is torch.bool else (-(2**63), torch.iinfo(dtype).max)
    low, high = bounds.get("from_") or 0, most + 1 if (to := bounds.get("to")) is None else to
    count = high - low
    if low < least or high > most + 1 or 2**63 < count < 2**64:
        return None  # torch has its own ways with bounds that the dtype or an int64 cannot hold
    if count == 2**64:
        return lambda bits: bits
    return lambda bits: (bits % count if count < 2**63 else bits & (count - 1)).add_(low)


_FILLS: dict[Any, Callable[..., Any]] = {
    Tensor.uniform_: _uniform,
    Tensor.normal_: _normal,
    Tensor.log_normal_: _log_normal,
    Tensor.exponential_: _exponential,
    Tensor.cauchy_: _cauchy,
    Tensor.geometric_: _geometric,
    Tensor.bernoulli_: _bernoulli,
    Tensor.random_: _integers,
}
