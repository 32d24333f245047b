"""Running an op that couples a label: its own implementation serves that label's axis."""

import itertools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from shardplug import _torch
from shardplug._layout.layout import Layout
from shardplug._layout.split import Split
from shardplug._tensor.calls import map_tensors
from shardplug._tensor.sharded import full_tensor, layout_of, no_view, tag, to_local
from shardplug.rules._choice import Operand, in_elements
from shardplug.rules._dims import Dims, Label, Labels, place_of


class OnLine:
    """An op from local tensors to local tensors, which dispatches over one axis in between.

    The ranks of that axis, a line of the mesh, hold the same part of every other label. So to the
    op's implementation they hold a smaller tensor that has only this axis.
    """

    def __init__(
        self,
        op: Callable[..., Any],
        dims: Dims,
        label: Label,
        split: Split,
        operands: list[Operand],
    ) -> None:
        self.op, self.dims, self.label, self.split, self.operands = op, dims, label, split, operands

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        remaining, count = iter(self.operands), itertools.count()
        pairs: list[tuple[Operand, Tensor, Tensor]] = []

        def joined(local: Tensor) -> Tensor:
            operand, x = next(remaining), local
            if layout := self._layout(local, operand.labels):
                x = tag(x.view(x.shape) if x.is_contiguous() else x.contiguous(), layout)
            pairs.append((operand, local, x))
            return x

        def part(out: Tensor) -> Tensor:
            # Each line may choose another layout for its result, and all must end with one.
            layout = self._layout(out, self.dims.labels_of(next(count)) or ())
            for operand, local, x in pairs:
                if out is x and operand.written:
                    return local
            with _torch.with_dispatch():
                local = to_local(out, layout) if layout else full_tensor(out)
            return no_view(local) if local._is_view() and not out._is_view() else local

        args, kwargs = map_tensors(joined, (args, kwargs))
        with _torch.with_dispatch():
            result = self.op(*args, **kwargs)
        for operand, local, x in pairs:
            if operand.written and not _torch.shares_storage(local, x):
                local.copy_(x)
        return map_tensors(part, result)

    def _layout(self, x: Tensor, labels: Labels) -> Layout | None:
        """The line's layout for a tensor with these labels, given either all of it or a part."""
        if (place := place_of(self.label, labels)) is None:
            return None
        layout = layout_of(x)
        shape, split = list(layout.shape if layout else x.shape), in_elements(self.split, place[1])
        shape[place[0]] = split.length
        return Layout(shape, place[0], split)
