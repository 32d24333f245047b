"""The rule for elementwise ops."""

from typing import Any

from torch import Tensor

from shardplug import _torch
from shardplug._layout.layout import Layout
from shardplug._plugins.marker import sharded_op
from shardplug._tensor import moves
from shardplug._tensor.calls import Args, Kwargs, map_tensors, tensors_in, written
from shardplug._tensor.runners import Arguments, Rule, Runner
from shardplug._tensor.sharded import ShardedTensor, layout_of, tag
from shardplug.rules import _labelled
from shardplug.rules._dims import Dims, broadcast
from shardplug.rules._labelled import Op


def elementwise(op: Op, **options: Any) -> Op:
    """Each element of the result depends on the same element of the broadcast tensors."""

    def describe(*args: Any, **kwargs: Any) -> Dims:
        tensors = list(tensors_in((args, kwargs)))
        output, labels = broadcast(*(x.shape for x in tensors))
        inputs = dict(zip(tensors, labels, strict=True))
        for x in written(op, args, kwargs):
            if inputs[x] != output:
                raise RuntimeError(
                    f"output with shape {list(x.shape)} doesn't match the broadcast shape"
                )
        return Dims(inputs, output, like=next((x for x in tensors if inputs[x] == output), None))

    def prepare(args: Args, kwargs: Kwargs) -> Runner | None:
        layouts: list[Any] = list(map(layout_of, tensors_in((args, kwargs))))
        if _torch.is_torchs_own(op) and _are_cut_alike(layouts):
            return _CutAlikeRunner(op, layouts)
        return _labelled.prepare(op, describe, op, args, kwargs)

    return sharded_op(op, **options)(Rule(prepare, reads_numbers=False))


def _are_cut_alike(layouts: list[Layout | None]) -> bool:
    first = layouts[0]
    # Only the owner's part of a 0-dim tensor is 0-dim, as `masked_fill` needs its value to be.
    if not first or (not first.shape and len(layouts) > 1):
        return False
    return all(layout and layout.bare is first.bare for layout in layouts)


class _CutAlikeRunner(Runner):
    """Operands that are all cut alike need no labels, so this also serves those of a grid."""

    def __init__(self, op: Op, layouts: list[Layout]) -> None:
        self._op, self.layout = op, layouts[0].fresh
        self._result_layout = None if self.layout.order else self.layout
        # Kernels keep the order of their operands' memory, so only other orders can need a copy.
        self._verify = not all(layout.is_contiguous for layout in layouts)

    def _wrap(self, result: Any, given: Arguments, moved: Arguments) -> Any:
        def wrap(out: Tensor) -> Tensor:
            if isinstance(out, ShardedTensor):  # the op was in place
                return out
            return tag(moves.in_memory_order(out, self.layout), self.layout)

        return map_tensors(wrap, result)

    def run_local(self, args: Args, kwargs: Kwargs) -> Any:
        def finish(out: Tensor) -> Tensor:
            in_place = any(out is x for x in tensors_in((args, kwargs)))
            return out if in_place else moves.in_memory_order(out, self.layout)

        return map_tensors(finish, self._op(*args, **kwargs))
