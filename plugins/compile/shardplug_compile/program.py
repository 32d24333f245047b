"""One graph of the dense program, as it runs for one layout of each input."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx, nn

from shardplug import layout_of, rules, settings
from shardplug.errors import FallbackWarning, UnsupportedOpError
from shardplug_compile.borders import (
    groups_of,
    is_guarded,
    to_locals,
    to_sharded,
)
from shardplug_compile.lowering import Lowering


def warn_not_compiled(why: str) -> None:
    warnings.warn(f"compile_module leaves a module eager: {why}", FallbackWarning, stacklevel=2)


class Program:
    """Runs a graph eagerly at its first call, which shows what to compile for the later ones."""

    def __init__(
        self, graph: fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any]
    ) -> None:
        self.graph, self.options = graph, options
        self._groups = groups_of(inputs)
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
                group.report_error(error)
            raise

    def _eager(self, inputs: Sequence[Any]) -> Any:
        return self.graph(*inputs)

    def _first(self, inputs: Sequence[Any]) -> Any:
        if self._groups and settings.check():
            return self._eager(inputs)  # a compiled graph would check nothing
        in_checkpoint = torch._C._autograd._top_saved_tensors_default_hooks(False)
        if not in_checkpoint or any(map(is_guarded, inputs)):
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
        # To the spot checks the graph is one op, on the plain inputs that reach a sharded op.
        checks = self._groups[0].spot_checks if self._groups else None
        nodes = enumerate(self.graph.graph.find_nodes(op="placeholder"))
        plain = [at for at, node in nodes if node in lowering.feeding and not layout_of(inputs[at])]
        plain.sort(key=lambda at: isinstance(inputs[at], nn.Parameter))  # the batch comes first
        device = next((x.device for x in inputs if layout_of(x)), None)

        def run(inputs: Sequence[Any]) -> Any:
            if checks:
                checks.note_op(torch.compile, [inputs[at] for at in plain], device)
            return tuple(map(to_sharded, compiled(*to_locals(inputs)), layouts))

        self._run = run
        return outputs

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


@contextmanager
def _rehearsal(inputs: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Copies of the inputs, for a run that leaves no mark."""
    devices = list({x.device for x in inputs if not (x.is_cpu or x.is_meta)})
    with (
        torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cpu"),
        torch.autograd.graph.saved_tensors_hooks(lambda x: None, lambda x: x),
    ):
        with torch.enable_grad():
            copies = list(map(_copy, inputs))
        yield copies


def _copy(x: Tensor) -> Tensor:
    """A copy that is no leaf. It keeps the strides, on which the choice of a view may depend."""
    layout = layout_of(x)
    return _Copy.apply(x) if layout is None else rules.View(layout, _Copy.apply)(x)


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        if x.layout is not torch.strided:
            return x.clone()
        memory = x.untyped_storage().clone()
        return x.new_empty(0).set_(memory, x.storage_offset(), x.shape, x.stride())
