"""Decides when the layers of one root are gathered and dropped.

A gather is a collective, so all that is decided here follows from events that every rank has: the
calls of layers, and the gradients of their outputs. What a rank saves or frees plays no part.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardplug import Group, layout_of
from shardplug_parallel.stored.gather import Gather


@dataclass(eq=False)
class Layer:
    """The parameters that one module's calls gather together."""

    holders: list[dict[str, Any]]
    """The `_parameters` of that module and of those inside it. Their contents may change."""
    gathers_again: bool = True
    """Whether the backward pass has a use for the values."""


class Schedule:
    """Expects the layers in the order of the last run, and gathers one ahead.

    A *run* is one outermost call of a module, or the recomputations of one backward pass.
    """

    def __init__(
        self, group: Group, dtype: torch.dtype | None, layers: Sequence[Layer], overlaps: bool
    ) -> None:
        self.group, self.dtype, self.overlaps = group, dtype, overlaps
        self._orders = {False: list(layers), True: list(layers[::-1])}  # by whether in backward
        self._run: list[Layer] = []
        self._pass = -1  # the id of the run's backward pass
        self._ahead: Gather | None = None
        self._held: list[Gather] = []
        self.returned: Gather | None = None
        """The gather of the layer that returned last, which the next layer's backward starts."""
        self._wait_number: int | None = None  # the sequence number of the latest `_Wait` node

    def __deepcopy__(self, memo: dict[int, Any]) -> "Schedule":
        return Schedule(self.group, self.dtype, deepcopy(self._orders[False], memo), self.overlaps)

    def stored_in(self, layer: Layer) -> list[Tensor]:
        """A layer's parameters that the group stores, each once."""
        found = {id(x): x for holder in layer.holders for x in holder.values()}
        return [x for x in found.values() if self._stores(x)]

    def _stores(self, x: Tensor | None) -> bool:
        layout = layout_of(x)
        return bool(layout and layout.cuts and layout.roles.get(self.group) == "storage")

    def gather(self, layer: Layer, is_gathered: Callable[[Tensor], bool]) -> Gather:
        """Start the gathers for a layer that is being called, and for the next. Return its own."""
        if (now := torch._C._current_graph_task_id()) != self._pass:
            self.end_run()
            self._pass = now
        if now < 0:
            self.hold()  # whatever an earlier backward pass has left
        parameters = [x for x in self.stored_in(layer) if not is_gathered(x)]
        own, self._ahead = self._ahead, None
        if own is None or not own.serves(parameters):
            own = Gather(parameters, self.group, self.dtype, self.overlaps)
            own.start()
        following = self._after(layer)
        self._run.append(layer)
        upcoming = self.stored_in(following) if following and own.overlaps else []
        # A running layer may write to a parameter that it shares with the next.
        if not any(map(is_gathered, upcoming)) and {*map(id, upcoming)}.isdisjoint(
            map(id, parameters)
        ):
            self._ahead = Gather(upcoming, self.group, self.dtype, self.overlaps)
            self._ahead.start()
        return own

    def _after(self, layer: Layer) -> Layer | None:
        order, at = self._orders[self._pass >= 0], len(self._run)
        if order[at : at + 1] != [layer]:
            at = order.index(layer) if layer in order else len(order)
        return order[at + 1] if at + 1 < len(order) else None

    def end_run(self) -> None:
        """Learn the run's order. Nothing that was gathered for it is used later."""
        if self._run:
            self._orders[self._pass >= 0] = self._run
        self._run, self._ahead, self.returned, self._wait_number = [], None, None, None

    def hold(self, *gathers: Gather | None) -> None:
        """Have these gathers under way for the backward pass, in this order, and drop the rest."""
        wanted = [each for each in gathers if each is not None]
        for other in self._held:
            if other not in wanted:
                other.drop()
        self._held = wanted
        for each in wanted:
            each.start()

    def delay(self, waits: Any) -> None:
        """Have a layer's `_Wait` node run only after the backward pass of the layer before it.

        The engine runs nodes by falling sequence number, so each takes that of the one before.
        """
        before, self._wait_number = self._wait_number, waits._sequence_nr()
        if before is not None:
            waits._set_sequence_nr(before)
