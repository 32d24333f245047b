"""Compares what a sharded call and a dense one gave, and puts the first difference into words."""

from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch import Tensor

from shardplug.rules import container_items

# (rtol, atol). Looser than torch's, because shards are summed in another order.
_TOLERANCES = {
    torch.float16: (1e-2, 1e-2),
    torch.bfloat16: (5e-2, 5e-2),
    torch.float32: (1e-4, 1e-5),
    torch.float64: (1e-9, 1e-10),
}
HALVES = (torch.float16, torch.bfloat16)
UNKNOWN = object()  # an observation that this rank cannot make


class Difference(AssertionError):
    """Every rank agrees that a sharded call differs from dense, unlike after a plain `assert`."""

    def __init__(self, flaw: str, where: str = "") -> None:
        super().__init__(flaw + where)
        self.flaw = flaw


def snapshot(value: Any) -> Any:
    """A copy that later calls cannot change, as they would a buffer that the function reuses."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    return value.copy() if isinstance(value, numpy.ndarray) else value


def named_leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """What is inside nested containers, under names such as "inputs[0]['mask']"."""
    if (items := container_items(value)) is None:
        yield name, value
    for key, item in items or ():
        yield from named_leaves(item, f"{name}[{key!r}]")


def first_flaw(
    found: dict[str, Any],
    expected: dict[str, Any],
    rtol: float | None = None,
    atol: float | None = None,
) -> str:
    """A sentence about the first observation that differs, or "" if none does."""
    for name in expected | found:
        ours, dense = found.get(name, "nothing"), expected.get(name, "nothing")
        if ours is UNKNOWN or dense is UNKNOWN:
            continue
        if isinstance(dense, float | complex) and isinstance(ours, type(dense)):
            # A number gets float32's tolerance, but need not fit in a float32.
            precision = torch.tensor(dense).dtype
            ours, dense = (torch.tensor(numpy.asarray(x)) for x in (ours, dense))
            flaw = _tensor_flaw(ours, dense, precision, rtol, atol)
        elif isinstance(dense, numpy.ndarray) and isinstance(ours, numpy.ndarray):
            ours, dense = torch.tensor(ours), torch.tensor(dense)
            flaw = _tensor_flaw(ours, dense, dense.dtype, rtol, atol)
        elif isinstance(dense, Tensor) and isinstance(ours, Tensor):
            flaw = _tensor_flaw(ours, dense, dense.dtype, rtol, atol)
        else:
            same = type(ours) is type(dense) and ours == dense
            flaw = "" if same else f"is {ours!r}, but dense gives {dense!r}"
        if flaw:
            return f"{name} {flaw}"
    return ""


def _tensor_flaw(
    ours: Tensor, dense: Tensor, precision: torch.dtype, rtol: float | None, atol: float | None
) -> str:
    ours, dense = ours.detach().to_dense(), dense.detach().to_dense()
    alike = ours.dtype is dense.dtype and ours.device == dense.device
    if alike and dense.dtype is not torch.complex32 and torch.equal(ours, dense):
        return ""  # a quick way out, as assert_close is slow
    usual_rtol, usual_atol = _TOLERANCES.get(precision.to_real(), (0, 0))
    rtol, atol = usual_rtol if rtol is None else rtol, usual_atol if atol is None else atol
    try:
        torch.testing.assert_close(ours, dense, rtol=rtol, atol=atol, equal_nan=True)
    except AssertionError as error:
        values = f"\nsharded: {ours}\ndense: {dense}" if dense.numel() <= 64 else ""
        return f"differs from dense. {error}{values}"
    return ""
