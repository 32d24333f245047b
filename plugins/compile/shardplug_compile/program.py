"""One graph of the dense program, as it runs for one layout of each input."""

import operator
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from shardplug import Group, layout_of
from shardplug.errors import UnsupportedOpError, WaitWarning
from shardplug_compile.borders import groups_among, is_guarded, local_tensor, summed
from shardplug_compile.layers import Section, sections
from shardplug_compile.piece import Piece
from shardplug_compile.recorder import is_ordinary, memory_of
from shardplug_compile.rehearsal import outside_checkpoints, rehearse
from shardplug_compile.status import Status

_Run = Callable[..., Sequence[Tensor]]


def from_all_ranks(reasons: list[str], groups: Sequence[Group]) -> list[str]:
    """Gather each rank's first reason, if it has any, over all the axes."""
    # Ranks compile at their own pace, so a long wait here is no mistake.
    with warnings.catch_warnings(action="ignore", category=WaitWarning):
        for group in groups:  # each axis passes on what it has heard
            reasons = [reason for heard in group.exchange(reasons[:1]) for reason in heard]
    return reasons


@dataclass
class _Stage:
    """A section, with the places of its inputs and outputs in the list of a run's values."""

    section: Section
    inputs: list[int]
    outputs: slice
    last_uses: list[int]
    grad_mode: bool | None
    run: _Run | None = None


class Program:
    """Runs the graph's sections in turn. Each is compiled when a call first reaches it."""

    def __init__(
        self, graph: fx.GraphModule, inputs: Sequence[Tensor], options: dict[str, Any]
    ) -> None:
        self.options = options
        self._groups = groups_among(inputs)
        self._pieces: dict[Hashable, _Run] = {}
        held, parts = graph.graph.find_nodes(op="get_attr"), list(sections(graph.graph))
        self._constants = [operator.attrgetter(node.target)(graph) for node in held]
        made = (node for part in parts for node in part.outputs)
        nodes = [*graph.graph.find_nodes(op="placeholder"), *held, *made]
        places = {node: at for at, node in enumerate(nodes)}
        results = graph.graph.output_node().args[0]
        self._results = [places[node] for node in results]  # type: ignore[union-attr]
        last = {places[node]: part for part in parts for node in part.inputs}
        self._stages, end = [], len(inputs) + len(held)
        for part in parts:
            reads, start, end = [places[n] for n in part.inputs], end, end + len(part.outputs)
            done = [at for at in reads if last[at] is part and at >= len(inputs)]
            done = [at for at in done if at not in self._results]
            self._stages.append(_Stage(part, reads, slice(start, end), done, part.grad_mode()))
        self._blanks = [None] * (len(nodes) - len(inputs) - len(held))

    def __call__(self, inputs: Sequence[Tensor], status: Status) -> list[Tensor]:
        values: list[Any] = [*inputs, *self._constants, *self._blanks]
        with self._restoring_modes():
            for stage in self._stages:
                given = list(map(values.__getitem__, stage.inputs))
                if stage.run is None:
                    stage.run = self._prepare(stage, given, status)
                values[stage.outputs] = stage.run(*given)
                if stage.grad_mode is not None:
                    torch.set_grad_enabled(stage.grad_mode)
                for at in stage.last_uses:
                    values[at] = None
        return [values[at] for at in self._results]

    def _prepare(self, stage: _Stage, inputs: Sequence[Tensor], status: Status) -> _Run:
        number = self._stages.index(stage)
        key = stage.section.code(), torch.is_grad_enabled(), _recording_key(inputs)
        if key not in self._pieces:
            status.show(f"compiling part {number + 1} of {len(self._stages)}")
            with outside_checkpoints():
                self._pieces[key] = self._compile(stage.section.module(), inputs, status)
        run = self._pieces[key]
        # As in an eager call, the spot checks see the data at the start and near the end.
        is_watched = stage in (self._stages[0], self._stages[-1]) and isinstance(run, Piece)
        return self._watched(run, inputs) if is_watched else run

    def _compile(self, graph: fx.GraphModule, inputs: Sequence[Tensor], status: Status) -> _Run:
        recording = rehearse(graph, inputs)
        # An eager rank also compares and checks, so all must be eager if one is.
        if obstacles := from_all_ranks(recording.obstacles, self._groups):
            self._report_uncompiled(obstacles[0], status)
            return lambda *inputs: list(map(summed, graph(*inputs)))
        piece = Piece(recording, inputs, self.options)
        failures = [f"the compiler failed: {piece.failure}"] if piece.failure else []
        if failures := from_all_ranks(failures, self._groups):
            self._report_uncompiled(failures[0], status, piece.failure)
        return piece

    def _report_uncompiled(self, why: str, status: Status, cause: Exception | None = None) -> None:
        """Warn that a piece is not compiled, or raise if the user asked for one whole graph."""
        if self.options.get("fullgraph"):
            raise UnsupportedOpError(f"cannot compile this module as one graph: {why}") from cause
        status.warn(why)

    def _watched(self, run: _Run, inputs: Sequence[Tensor]) -> _Run:
        """Show the spot checks a piece as one op, on the inputs that each axis does not cut."""
        watchers = []
        for group in groups_among(inputs):
            alike = [at for at, x in enumerate(inputs) if group not in groups_among([x])]
            alike.sort(key=lambda at: isinstance(inputs[at], nn.Parameter))  # the batch is first
            watchers += [(group.spot_checks, alike)] if group.spot_checks else []
        device = next((x.device for x in inputs if layout_of(x)), None)

        def watched(*inputs: Any) -> Sequence[Tensor]:
            for checks, places in watchers:
                local = [local_tensor(inputs[at]) for at in places]
                checks.note_op(torch.compile, local, device)
            return run(*inputs)

        return watched

    @contextmanager
    def _restoring_modes(self) -> Iterator[None]:
        grad_mode, autocast = torch.is_grad_enabled(), _autocast_depth()
        casting = {kind: torch.is_autocast_enabled(kind) for kind in ("cpu", "cuda")}
        try:
            yield
        except Exception as error:
            torch.set_grad_enabled(grad_mode)  # in a graph, `no_grad` is two calls and no block
            while _autocast_depth() > autocast:  # and so is `autocast`, on torch 2.11
                torch.autocast_decrement_nesting()
                torch.clear_autocast_cache()
            for kind, enabled in casting.items():
                torch.set_autocast_enabled(kind, enabled)
            for group in self._groups:  # if the others did not fail, they must not wait
                group.report_error(error)
            raise


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _recording_key(inputs: Sequence[Tensor]) -> Hashable:
    """All that a recording depends on. It is global, so that the ranks share the same pieces."""
    if not all(map(is_ordinary, inputs)):
        return None
    memories = list(map(memory_of, inputs))
    return tuple(
        (
            layout_of(x) or (x.shape, x.stride()),
            is_guarded(x),
            x.dtype,
            x.device,
            x.requires_grad,
            first,
        )
        for x, first in zip(inputs, map(memories.index, memories), strict=True)
    )
