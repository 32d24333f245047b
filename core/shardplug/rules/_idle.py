"""Running a rule's op on a rank that has no share of the work."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardplug import _torch
from shardplug._tensor.calls import map_tensors
from shardplug.rules._choice import Operand
from shardplug.rules._dims import Dims, Label, place_of

_REFUSALS = (RuntimeError, IndexError, ValueError, ZeroDivisionError, Warning)


class OnEmptyShard:
    """Runs the op all the same, so that autograd saves what it does on the other ranks.

    If the kernel refuses empty input, it gets one block of zeros, which is cut from its results.
    """

    def __init__(
        self, op: Callable[..., Any], dims: Dims, label: Label, operands: list[Operand]
    ) -> None:
        self.op, self.dims, self.label, self.operands = op, dims, label, operands
        # A user's op may have effects, and must not run twice.
        self.may_lack_kernel = _torch.is_torchs_own(op) and all(x.meta.numel() for x in operands)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self.dims.pad:
            if self.may_lack_kernel:
                self._require_kernel(args, kwargs)
            try:
                return self.op(*args, **kwargs)
            except _REFUSALS:
                pass
        count = itertools.count()

        def emptied(out: Tensor) -> Tensor:
            place = place_of(self.label, self.dims.labels_of(next(count)) or ())
            if place is None or self.label in self.dims.summed:
                return out
            empty = out.narrow(place[0], 0, 0)
            return empty if out._is_view() else empty.clone()

        return map_tensors(emptied, self._run_padded(args, kwargs))

    def _require_kernel(self, args: Any, kwargs: Any) -> None:
        """Raise as the other ranks do if no kernel takes these dtypes. Empty input needs none."""
        try:
            with torch.no_grad(), _torch.without_dispatch_modes():
                self._run_padded(args, kwargs)
        except NotImplementedError:
            raise
        except _REFUSALS:  # it is the zeros that the op refuses
            pass
        self.may_lack_kernel = False

    def _run_padded(self, args: Any, kwargs: Any) -> Any:
        remaining = iter(self.operands)

        def padded(x: Tensor) -> Tensor:
            if (place := place_of(self.label, next(remaining).labels)) is None:
                return x
            shape = [place[1] if dim == place[0] else size for dim, size in enumerate(x.shape)]
            return torch.cat([x, x.new_zeros(shape)], place[0])

        args, kwargs = map_tensors(padded, (args, kwargs))
        return self.op(*args, **kwargs)
