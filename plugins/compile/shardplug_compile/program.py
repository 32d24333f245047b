"""One graph of the dense program, as it runs for one layout of each input."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx, nn

from shardplug import _torch
from shardplug._tensor.guards import GuardedTensor
from shardplug._tensor.moves import Step
from shardplug._tensor.operands import watcher
from shardplug._tensor.sharded import group_in, layout_of, owning_group
from shardplug.errors import FallbackWarning, UnsupportedOpError
from shardplug_compile.borders import locals_of, tagged
from shardplug_compile.lowering import Lowering


def warn_not_compiled(why: str) -> None:
    warnings.warn(f"compile_module leaves a module eager: {why}", FallbackWarning, stacklevel=2)


class Program:
    """Its first call runs eagerly, and shows what to compile."""

    def __init__(
        self, graph: fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any]
    ) -> None:
        self.graph, self.options = graph, options
        self._groups = list(dict.fromkeys(filter(None, map(owning_group, inputs))))
        self._run: Callable[[Sequence[Any]], Any] = self._first

    def __call__(self, inputs: Sequence[Any]) -> Any:
        grad_mode, autocast = torch.is_grad_enabled(), _autocast_depth()
        casting = {kind: torch.is_autocast_enabled(kind) for kind in ("cpu", "cuda")}
        try:
            return self._run(inputs)
        except Exception as error:
            torch.set_grad_enabled(grad_mode)  # in a graph, `no_grad` is two calls and no block
            while _autocast_depth() > autocast:  # and so is `autocast`, on torch 2.11
                torch.autocast_decrement_nesting()
                torch.clear_autocast_cache()
            for kind, enabled in casting.items():
                torch.set_autocast_enabled(kind, enabled)
            for group in self._groups:  # if the others did not fail, they must not wait
                group.health.record(error)
            raise

    def _eager(self, inputs: Sequence[Any]) -> Any:
        return self.graph(*inputs)

    def _first(self, inputs: Sequence[Any]) -> Any:
        if any(group.checking for group in self._groups):
            return self._eager(inputs)  # a compiled graph would check nothing
        if not _torch.hooks_saved_tensors() or GuardedTensor in map(type, inputs):
            return self._learn(inputs)
        # A checkpoint will repeat this call, and the two must save the same tensors.
        with _rehearsal(inputs) as copies:
            self._learn(copies)
        return self._run(inputs)

    def _learn(self, inputs: Sequence[Any]) -> Any:
        """Run eagerly, and decide how to run from now on."""
        lowering = Lowering(self.graph, inputs)
        outputs = lowering.run(*inputs)
        obstacles = self._obstacles(lowering)
        if self.options.get("fullgraph") and (why := obstacles + lowering.breaks):
            raise UnsupportedOpError(f"cannot compile this module as one graph: {why[0]}")
        if obstacles:
            self._run = self._eager
            warn_not_compiled(obstacles[0])
            return outputs
        local = fx.GraphModule(self.graph, lowering.local)
        options: dict[str, Any] = self.options | {"dynamic": False}
        compiled = torch.compile(local.forward, **options)
        layouts = list(map(layout_of, outputs))
        watch = self._watcher(lowering, inputs)

        def run(inputs: Sequence[Any]) -> Any:
            watch(inputs)
            return tuple(map(tagged, compiled(*locals_of(inputs)), layouts))

        self._run = run
        return outputs

    def _watcher(self, lowering: Lowering, inputs: Sequence[Any]) -> Callable[..., None]:
        """To the spot checks, the graph is one op. Its operands are what reaches a sharded op."""
        nodes = self.graph.graph.find_nodes(op="placeholder")
        places = [at for at, node in enumerate(nodes) if node in lowering.feeding]
        places.sort(key=lambda at: isinstance(inputs[at], nn.Parameter))  # the batch comes first
        operands = _picked(inputs, places)
        group = group_in(operands, None)
        watch = group and watcher(torch.compile, operands, {}, group)
        return lambda inputs: watch(_picked(inputs, places), {}) if watch else None

    def _obstacles(self, lowering: Lowering) -> list[str]:
        """Why the graph must stay eager. All ranks must do the same, or collectives would cross."""
        if len(self._groups) != 1:
            return ["its tensors are on several process groups"] if self._groups else []
        reports = self._groups[0].exchange([lowering.obstacles, lowering.breaks])
        found = [obstacle for obstacles, _ in reports for obstacle in obstacles]
        if any(breaks != lowering.breaks for _, breaks in reports):
            found.append("the ranks would break its graph in different places")
        return found


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _picked(inputs: Sequence[Any], places: list[int]) -> tuple[Any, ...]:
    return tuple(inputs[at] for at in places)


@contextmanager
def _rehearsal(inputs: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Copies of the inputs, for a run that leaves no mark."""
    devices = list({x.device for x in inputs if not (x.is_cpu or x.is_meta)})
    with (
        torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cpu"),
        torch.autograd.graph.saved_tensors_hooks(lambda x: None, lambda x: x),
    ):
        with _torch.as_local(), torch.enable_grad():
            copies = [tagged(Step.apply(x, _twin, _twin), layout_of(x)) for x in inputs]
        yield copies


def _twin(x: Tensor) -> Tensor:
    """A copy with the same strides, on which the choice of a view may depend."""
    if x.layout is not torch.strided:
        return x.clone()
    memory = x.untyped_storage().clone()
    return x.new_empty(0).set_(memory, x.storage_offset(), x.shape, x.stride())
