"""Hands a recording to torch's compiler, as one function that autograd can go through."""

import functools
import operator
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch._guards import TracingContext, tracing
from torch._higher_order_ops.effects import with_effects
from torch._ops import OpOverload
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from shardplug_compile.rehearsal import Recording

Compiled = Callable[..., Sequence[Tensor]]

# An error in compiling the backward graph must come now, while the eager ops can still stand in.
# And a donated buffer would forbid `retain_graph`.
_AUTOGRAD = {"force_non_lazy_backward_lowering": True, "donated_buffer": False}


def uses_inductor(options: dict[str, Any]) -> bool:
    return options.get("backend") in (None, "inductor")


@functools.cache
def _suits_cpp(op: Any) -> bool:
    """Whether inductor's C++ wrapper, which needs no Python between kernels, can call this op.

    It loses the class of an error that Python raises, and crashes on a list of one result.
    """
    if not isinstance(op, OpOverload) or op.is_view:
        return True
    if any(isinstance(each.type, torch.ListType) for each in op._schema.returns):
        return False
    prefix = op.name().replace("::", "/") + "/"
    keys = {key.removeprefix(prefix) for key in torch.library._impls if key.startswith(prefix)}
    return op.namespace == "aten" or keys <= {"Meta"}


def as_module(recording: Recording) -> fx.GraphModule:
    """The recorded ops, uncompiled. Its backward pass is the recorded one too."""
    forward = fx.GraphModule({}, recording.forward)
    if recording.backward is None:
        return forward
    backward, flags = fx.GraphModule({}, recording.backward), recording.differentiable

    class Recorded(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
            values = forward(*inputs)
            results = tuple(x.detach() for x in values[: len(flags)])
            ctx.save_for_backward(*values[len(flags) :])
            ctx.mark_non_differentiable(*compress(results, map(operator.not_, flags)))
            return results

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
            seeds = [x.contiguous() for x in compress(grads, flags)]
            found = backward(*ctx.saved_tensors, *seeds)
            return *found, *[None] * (len(ctx.needs_input_grad) - len(found))

    def recorded(*inputs: Tensor) -> tuple[Tensor, ...]:
        return Recorded.apply(*inputs)

    # The compiler traces through the Function, and so is free to recompute what eager code saves.
    graph = fx.Graph()
    count = len(recording.forward.find_nodes(op="placeholder"))
    call = graph.call_function(recorded, tuple(graph.placeholder(f"x{at}") for at in range(count)))
    results = [graph.call_function(operator.getitem, (call, at)) for at in range(len(flags))]
    graph.output(tuple(results))
    return fx.GraphModule({}, graph)


def compile_recording(
    recording: Recording, inputs: Sequence[Tensor], options: dict[str, Any]
) -> Compiled:
    """Compile for local tensors that have the shapes and strides of `inputs`."""
    mode, extra = options.get("mode"), options.get("options") or {}
    if uses_inductor(options):
        nodes = (node for graph in recording.graphs() for node in graph.nodes)
        in_cpp = all(x.is_cpu for x in inputs) and all(_suits_cpp(node.target) for node in nodes)
        # `Piece` checks the strides of the inputs itself.
        defaults = {"cpp_wrapper": True, "size_asserts": False} if in_cpp else {}
        backend: Any = torch._TorchCompileInductorWrapper(mode, defaults | extra, False)
    else:
        backend = torch._TorchCompileWrapper(options["backend"], mode, extra, False)
    tracked = recording.backward is not None
    needs_grad = dict(enumerate(recording.needs_grad if tracked else ()))
    fake = FakeTensorMode(shape_env=ShapeEnv())  # without one, inductor keeps nothing on disk
    with torch.inference_mode(False), torch.set_grad_enabled(tracked), torch._C._DisableAutocast():
        with fake:
            examples = [
                torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
                for x in inputs
            ]
        for at, x in enumerate(examples):
            x.requires_grad_(needs_grad.get(at, False))
        # Torch keeps no graph with ordered ops on disk, though its key covers their order.
        cached = mock.patch.object(with_effects, "_cacheable", True)
        with tracing(TracingContext(fake)), torch._functorch.config.patch(_AUTOGRAD), cached:
            compiled = backend(as_module(recording), examples)
    # Torch adds a wrapper that turns tracing off. It is off already wherever this runs.
    return getattr(compiled, "_torchdynamo_orig_callable", compiled)
