"""Lets torch trace a module's Python on plain placeholders, so that it sees the dense program.

Torch then guards all that the graph depends on, and no local shape can leak into it.
"""

import functools
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._dynamo import eval_frame, exc

from shardplug import Group, Observer, full_tensor, op_table, settings
from shardplug.errors import UnsupportedOpError
from shardplug_compile.borders import groups_among
from shardplug_compile.placeholders import Placeholders
from shardplug_compile.program import Program, from_all_ranks
from shardplug_compile.status import Status

# On a placeholder, `full_tensor` does nothing, so it can be a node of the dense graph like any op.
# Torch would trace into `F.pad`, and so past the name under which it is implemented.
torch.compiler.allow_in_graph([full_tensor, torch.nn.functional.pad])

_RETURNS_TRANSPOSED = "it returns `.T`, `.mT`, `.H` or `.mH` of an input. Use `transpose`"
_ALONE = "another rank could not trace this module as one graph"


def must_be_eager(options: dict[str, Any]) -> bool:
    """Whether the compiler is off, or something must see each op."""
    off = options.get("disable") or eval_frame._stance.stance == "force_eager"
    watched = torch._C._len_torch_dispatch_stack() or Observer.any_hears_calls()
    return bool(off or watched or settings.check())


class Tracer:
    """Runs one module's calls through torch's compiler, or eagerly if torch cannot trace them."""

    def __init__(self, module: nn.Module, options: dict[str, Any]) -> None:
        self.module, self.options = module, options
        self.placeholders, self.status = Placeholders(module), Status(type(module).__name__)
        kind: Any = type(module)
        self.entry = _entry_for(kind)
        limits = {key: x for key, x in options.items() if "recompile" in key}
        self._traced = torch.compile(
            self.entry, backend=_backend, fullgraph=True, dynamic=False, **limits
        )
        self._untraceable: set[tuple[bool, bool]] = set()  # by training mode and grad mode
        self._lock = threading.RLock()

    def call(self, call: "ModuleCall", forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Return `forward(*args, **kwargs)`, and note in `call` which program ran."""
        if (modes := (self.module.training, torch.is_grad_enabled())) in self._untraceable:
            return forward(*args, **kwargs)
        failure = None
        try:
            if (result := self._run_traced(call, forward, args, kwargs)) is not NotImplemented:
                return result
        except (_TracedAlone, exc.TorchDynamoException, exc.FailOnRecompileLimitHit) as error:
            if call.program:
                raise
            if not isinstance(error, _TracedAlone):
                from_all_ranks([_ALONE], call.groups)
            if self.options.get("fullgraph"):
                raise
            failure = error
        finally:
            self.status.clear()
        result = forward(*args, **kwargs)  # a faulty call raises its own error here
        if isinstance(failure, exc.FailOnRecompileLimitHit):
            self._traced = torch._dynamo.run(self.entry)  # it keeps its graphs, and makes no more
            self.status.warn("it has as many graphs as torch's recompile_limit allows")
        elif failure:
            self._untraceable.add(modes)
            why = str(getattr(failure, "inner_exception", failure)).partition("\n\n")[0]
            self.status.warn(f"torch cannot trace it: {why}")
        return result

    def _run_traced(self, call: "ModuleCall", forward: Any, args: Any, kwargs: Any) -> Any:
        given = [list(args), dict(kwargs)]
        with _as_current(call), self._lock, self.placeholders.put_in(given):
            call.shards = list(self.placeholders.originals.values())
            # By default the compiler overlooks hooks that a module gets later, or alone has.
            with torch._dynamo.config.patch(skip_nnmodule_hook_guards=False):
                try:
                    given.append(self._traced(forward, *given))
                except RuntimeError as error:
                    # Torch computes such a result outside the graph, and so on a placeholder.
                    if "dispatch_on_subclass" in str(error).partition("\n")[0]:
                        raise exc.TorchDynamoException(_RETURNS_TRANSPOSED) from None
                    raise
        return given[-1]


class _TracedAlone(UnsupportedOpError):
    """This rank traced a module that another could not."""


@dataclass
class ModuleCall:
    """What a traced graph needs to know of the module call that runs it."""

    tracer: Tracer
    shards: Sequence[Tensor] = ()
    program: Program | None = None
    """It is set as the graph begins to run, after which the call cannot be made again."""
    inputs: Sequence[Tensor] = ()
    rewritten: Any = None
    """The function that torch made of the module's Python, which calls the graph."""

    @property
    def groups(self) -> list[Group]:
        return groups_among(self.shards)

    def repeat(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run the same program on new arguments, with no guards.

        The rewritten function only fetches the graph's inputs and stores its results, so it needs
        no placeholders.
        """
        with _as_current(self):
            return self.rewritten(forward, list(args), kwargs)


_current: ContextVar[ModuleCall] = ContextVar("call")


@contextmanager
def _as_current(call: ModuleCall) -> Iterator[None]:
    token = _current.set(call)
    try:
        yield
    finally:
        _current.reset(token)


def _announce() -> bool:
    """Show that tracing has begun. Torch calls this while it traces, and never again."""
    _current.get().tracer.status.show("tracing")
    return True


def _entry(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    # Torch runs a function as it is if its compiler is off, and placeholders have no values.
    if torch.compiler.is_dynamo_compiling() and _announce():
        return forward(*args, **kwargs)
    return NotImplemented


@functools.cache
def _entry_for(kind: Any) -> Callable[..., Any]:
    """A copy of `_entry` for one class, since torch keeps only a few graphs for each function.

    The copy claims to be in the class's module, because torch traces none of shardplug's files.
    """
    names, file = globals() | {"__name__": kind.__module__}, f"<compiled {kind.__name__}>"
    announce, entry = (
        types.FunctionType(function.__code__.replace(co_filename=file), names)
        for function in (_announce, _entry)
    )
    names["_announce"] = torch.compiler.assume_constant_result(announce)
    return entry


def _check_graph(graph: fx.GraphModule) -> None:
    """Raise unless one run of the graph on shards shows what every later run must do."""
    constants = (*graph.parameters(), *graph.buffers())
    if any(_current.get().tracer.placeholders.restore(x) is not x for x in constants):
        raise NotImplementedError("sharded tensors cannot be frozen into a compiled graph")
    if next(graph.children(), None) is not None:
        raise NotImplementedError("it holds a custom Function, a checkpoint or another subgraph")
    for node in graph.graph.nodes:
        values = torch.utils._pytree.tree_leaves(node.meta.get("example_value"))
        facts = (fact for x in values for fact in (x.shape if isinstance(x, Tensor) else [x]))
        if any(isinstance(fact, torch.SymInt | torch.SymFloat | torch.SymBool) for fact in facts):
            raise NotImplementedError(f"{node.name} is a number or has a shape that is not fixed")
        if node.target is getattr and not node.users and node.args[0].op == "placeholder":
            raise NotImplementedError(_RETURNS_TRANSPOSED)
        home = getattr(node.target, "__module__", None) or ""
        if home.startswith(("torch._C._autograd", "torch._C._functorch", "torch._functorch")):
            raise NotImplementedError("it uses `.data` or a torch.func transform")
    edges = [*graph.graph.find_nodes(op="placeholder"), *graph.graph.output_node().all_input_nodes]
    for node in edges:
        if not isinstance(node.meta.get("example_value"), Tensor):
            raise NotImplementedError(f"its graph takes or gives {node.name}, which is no tensor")


def _caller_in(file: str) -> Callable[..., Any]:
    """The nearest running function whose code is from this file."""
    frame: Any = sys._getframe(1)
    while frame.f_code.co_filename != file:
        frame = frame.f_back
    return types.FunctionType(frame.f_code, frame.f_globals)


def _backend(graph: fx.GraphModule, examples: list[Tensor]) -> Callable[..., Any]:
    """The backend for `torch.compile`. It keeps a `Program` for each way to shard the graph.

    Torch shares a graph between modules of one class, whose layouts and options may differ.
    """
    _check_graph(graph)
    _current.get().tracer.placeholders.are_suspect = True
    known: dict[Any, list[Program]] = {}

    def run(*given: Tensor) -> Any:
        if (call := _current.get()).program:  # see `ModuleCall.repeat`
            return call.program(given, call.tracer.status)
        tracer, ids = call.tracer, list(map(id, given))
        inputs = list(map(tracer.placeholders.originals.get, ids, given))
        kinds = tuple(map(tracer.placeholders.kinds.get, ids))
        # Another op table may have other implementations.
        programs = known.setdefault((op_table(), torch.is_inference_mode_enabled(), kinds), [])
        program = next((each for each in programs if each.options == tracer.options), None)
        if program is None:
            if from_all_ranks([], call.groups):
                raise _TracedAlone(_ALONE)
            programs.append(program := Program(graph, inputs, tracer.options))
        call.program, call.inputs = program, inputs
        call.rewritten = _caller_in(tracer.entry.__code__.co_filename)
        return program(inputs, tracer.status)

    return run
