"""Running a rule's op on a rank that has no share of the work."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardplug import _torch
from shardplug._tensor.calls import map_tensors
from shardplug.rules._choice import Operand
from shardplug.rules._dims import Dims, Label, base, place_of, width

_REFUSALS = (RuntimeError, IndexError, ValueError, ZeroDivisionError, Warning)
# Enough of a dim for torch to pick its usual kernel. Tiny products have kernels of their own.
_SAMPLE_BLOCKS = 32


class OnEmptyShard:
    """Runs the op all the same, so that autograd saves what it does on the other ranks.

    If the kernel refuses empty input, it gets one block of zeros for each of the empty `labels`,
    which is cut from its results.
    """

    def __init__(
        self, op: Callable[..., Any], dims: Dims, labels: list[Label], operands: list[Operand]
    ) -> None:
        self.op, self.dims, self.labels, self.operands = op, dims, labels, operands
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
            labels, empty = self.dims.labels_of(next(count)) or (), out
            for label in self.labels:
                if label not in self.dims.summed and (place := place_of(label, labels)):
                    empty = empty.narrow(place[0], 0, 0)
            return empty if empty is out or out._is_view() else empty.clone()

        return map_tensors(emptied, self._run_padded(args, kwargs))

    def _require_kernel(self, args: Any, kwargs: Any) -> None:
        """Raise as the other ranks do if no kernel takes these dtypes. Empty input needs none."""
        try:
            with torch.no_grad(), _torch.without_dispatch_modes():
                self._run_padded(*self._sample(args, kwargs))
        except NotImplementedError:
            raise
        except _REFUSALS:  # it is the zeros that the op refuses
            pass
        self.may_lack_kernel = False

    def _sample(self, args: Any, kwargs: Any) -> Any:
        """The call, with only the start of each dim that the rule lets a rank hold a part of."""
        dims, remaining = self.dims, iter(self.operands)
        outputs = [dims.output] if dims.outputs is None else dims.outputs

        def shortened(x: Tensor) -> Tensor:
            for dim, label in enumerate(next(remaining).labels[: x.ndim]):
                in_outputs = all(place_of(base(label), each or ()) for each in outputs)
                if label is not None and in_outputs and base(label) not in dims.coupled:
                    x = x.narrow(dim, 0, min(x.shape[dim], _SAMPLE_BLOCKS * width(label)))
            return x

        return map_tensors(shortened, (args, kwargs))

    def _run_padded(self, args: Any, kwargs: Any) -> Any:
        remaining = iter(self.operands)

        def padded(x: Tensor) -> Tensor:
            labels = next(remaining).labels
            for at, block in filter(None, (place_of(label, labels) for label in self.labels)):
                shape = [block if dim == at else size for dim, size in enumerate(x.shape)]
                x = torch.cat([x, x.new_zeros(shape)], at)
            return x

        args, kwargs = map_tensors(padded, (args, kwargs))
        return self.op(*args, **kwargs)
