"""How much of each split a rank gets, where the ranks differ in speed or memory."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

# A rank with no room still has a portion, so that portions can be divided by.
_LEAST = 1e-6


def limits_of(value: Any, count: int) -> list[int] | None:
    """`memory_per_rank`, as a number of bytes for each rank."""
    if value is None:
        return None
    values = _by_rank("memory_per_rank", value, count) if _is_list(value) else [value] * count
    if not all(_is_positive(each) and each % 1 == 0 for each in values):
        raise ValueError(
            "memory_per_rank must be a positive whole number of bytes, a list with one for each "
            f"rank, or None, not {value!r}"
        )
    return list(map(int, values))


def speeds_of(value: Any, count: int) -> list[float]:
    """`speed_per_rank`, as fractions of their sum."""
    values = [1] * count if value is None else value
    if not (_is_list(values) and all(map(_is_positive, _by_rank("speed_per_rank", values, count)))):
        raise ValueError(
            f"speed_per_rank must be a list with a positive number for each rank, not {value!r}"
        )
    return _normalised(list(map(float, values)))


def within(speeds: Sequence[float], caps: Sequence[float]) -> list[float]:
    """Portions that follow the speeds, except that none is over its cap if that can be helped."""
    if sum(max(cap, 0) for cap in caps) <= 1:
        return _normalised(caps) if max(caps) > 0 else list(speeds)
    portions, left, rate = list(speeds), 1.0, sum(speeds)
    for at in sorted(range(len(caps)), key=lambda at: caps[at] / speeds[at]):
        portions[at] = max(min(caps[at], left * speeds[at] / rate), 0)
        left, rate = left - portions[at], rate - speeds[at]
    return _normalised(portions)


def _normalised(values: Sequence[float]) -> list[float]:
    values = [max(value / max(values), _LEAST) for value in values]
    return [value / sum(values) for value in values]


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _is_positive(value: Any) -> bool:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return is_number and 0 < value < math.inf


def _by_rank(name: str, values: Sequence[Any], count: int) -> Sequence[Any]:
    if len(values) != count:
        raise ValueError(f"{name} has {len(values)} numbers, but the plan is for {count} ranks")
    return values
