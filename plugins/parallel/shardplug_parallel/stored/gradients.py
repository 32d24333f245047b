"""Connects gathered parameters to the stored ones in the autograd graph.

    shards -> _Wait -> _Start -> gathered parameters -> _Term -> work that differs by rank

Work that differs by rank gives only a *term* of a gradient, which `_Term` puts aside. Work that all
ranks repeat gives a whole gradient. At the end of a layer's backward pass, `_Start` cuts the whole
gradients and starts to reduce-scatter the terms. `_Wait` hands on the results a layer later.
"""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor

import shardplug
from shardplug import Group, PartialTensor, collectives
from shardplug.collectives import Pending
from shardplug_parallel.stored.gather import Gather, unseen
from shardplug_parallel.stored.parcels import start_sums, unflatten


class Gradients:
    """The gradients of one call's parameters, on their way to the shards."""

    def __init__(self, gather: Gather) -> None:
        self.gather = gather
        self.trained = [at for at, x in enumerate(gather.parameters) if x.requires_grad]
        self.sums_at_once = False
        """Whether a hook on a gathered parameter must see its whole gradient."""
        # Both are keyed by backward pass, since one may fail, or run inside another.
        self._terms: dict[int, dict[tuple[Group, ...], dict[int, Tensor]]] = {}
        self._started: dict[int, list[tuple[list[int], list[Group], Pending[list[Tensor]]]]] = {}

    def connect(self) -> tuple[list[Tensor], Any]:
        """The gathered parameters as the layer is to see them, and the node that waits, if any."""
        gather, waits = self.gather, None
        # They need gradients even under no_grad, as parameters do: the layer may switch that off.
        with unseen(), torch.enable_grad():
            aliases = [x.data for x in gather.values()]
            if self.trained:
                token = _Wait.apply(self, *(gather.parameters[at] for at in self.trained))
                waits = token.grad_fn
                for at, x in zip(self.trained, _Start.apply(token, self, aliases), strict=True):
                    aliases[at] = x
            for at, layout in enumerate(gather.layouts):
                if rest := layout.without(gather.group):
                    aliases[at] = shardplug.from_layout(aliases[at], rest.with_strides(None))
        for at in self.trained:
            collectives.take_terms(aliases[at], partial(self._term_alias, waits, at, ()))
        return aliases, waits

    def _term_alias(self, waits: Any, at: int, axes: Any, x: Tensor, group: Group) -> Tensor:
        axes = (*axes, group)
        alias = _Term.apply(x, partial(self._put_aside, waits, at, axes))
        collectives.take_terms(alias, partial(self._term_alias, waits, at, axes))
        return alias

    def _put_aside(self, waits: Any, at: int, axes: Any, term: Tensor) -> Tensor | None:
        """Keep a term for `start`, or sum it now if the gathered parameter's gradient is wanted."""
        if self.sums_at_once or torch.is_grad_enabled() or not _will_run(waits):
            return shardplug.full_tensor(PartialTensor.from_local(term.to_dense(), axes[-1]))
        terms = self._terms.setdefault(_this_pass(), defaultdict(dict))[axes]
        terms[at] = terms[at] + term if at in terms else term.to_dense()
        return None

    def start(self, grads: tuple[Tensor | None, ...]) -> None:
        """Start to bring the whole gradients, and the terms that were put aside, to the shards."""
        group, lines = self.gather.group, self.gather.lines
        self.gather.drop()
        wholes = {at: x.to_dense() for at, x in zip(self.trained, grads) if x is not None}  # noqa: B905
        started = self._started[_this_pass()] = []
        for axes, found in [((), wholes), *self._terms.pop(_this_pass(), {}).items()]:
            places = sorted(found)
            tensors, cuts = [found[at] for at in places], [lines[at] for at in places]
            if group in axes:
                pending = start_sums(tensors, cuts, self.gather.overlaps)
            else:
                pending = Pending(list(map(shardplug.to_local, tensors, cuts)).copy)
            started.append((places, [axis for axis in axes if axis is not group], pending))

    def finish(self) -> list[Tensor | None]:
        """The gradient of each trained parameter's shard, or None if it was not used."""
        grads: dict[int, Tensor] = {}
        for places, other_axes, pending in self._started.pop(_this_pass(), ()):
            dtypes = [self.gather.parameters[at].dtype for at in places]
            shards = list(map(Tensor.to, pending.wait(), dtypes))
            for axis in other_axes:
                shards = _summed(shards, axis)
            for at, shard in zip(places, shards, strict=True):
                grads[at] = grads[at] + shard if at in grads else shard
        return list(map(grads.get, self.trained))


def _summed(terms: list[Tensor], group: Group) -> list[Tensor]:
    """The sum of each term over the ranks, by one all-reduce."""
    flat = group.all_reduce(torch.cat([x.flatten() for x in terms]))
    sums = unflatten(flat, [x.shape for x in terms])
    return [(x if y.is_complex() else x.real).to(y.dtype) for x, y in zip(sums, terms, strict=True)]


_this_pass = torch._C._current_graph_task_id
_will_run = torch._C._will_engine_execute_node


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: Gradients, *parameters: Tensor) -> Tensor:
        ctx.gradients = gradients
        ctx.set_materialize_grads(False)
        return parameters[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        return None, *ctx.gradients.finish()


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, token: Tensor, gradients: Gradients, values: list[Tensor]) -> Any:
        ctx.gradients = gradients
        ctx.set_materialize_grads(False)
        return tuple(values[at] for at in gradients.trained)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, None, None]:
        ctx.gradients.start(grads)
        return None, None, None


class _Term(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, take: Any) -> Tensor:
        ctx.take = take
        ctx.set_materialize_grads(False)
        return x.detach()

    @staticmethod
    def backward(ctx: Any, term: Tensor | None) -> tuple[Tensor | None, None]:
        return None if term is None else ctx.take(term), None
