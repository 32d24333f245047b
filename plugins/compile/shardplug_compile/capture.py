"""Lets torch trace a module's Python on plain placeholders, so that it sees the dense program.

Torch then guards all that the graph depends on, and no local shape can leak into it.
"""

import functools
import types
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._dynamo import exc

from shardplug import layout_of, op_table
from shardplug.errors import UnsupportedOpError
from shardplug.rules import replace_tensors
from shardplug_compile.borders import groups_of
from shardplug_compile.placeholders import Placeholders
from shardplug_compile.program import Program, warn_not_compiled


class CompiledForward:
    """Takes the place of a module's `forward`. A deep copy belongs to the module's copy."""

    def __init__(self, module: nn.Module, options: dict[str, Any]) -> None:
        if options.get("dynamic"):
            raise ValueError("compile_module compiles for fixed shapes, so it cannot be dynamic")
        torch.compile(module.forward, **options)  # refuses bad options now, and compiles nothing
        again = isinstance(module.forward, CompiledForward)
        self.__wrapped__: Any = module.forward.__wrapped__ if again else module.forward  # type: ignore[attr-defined]
        self.module, self.options = module, options
        self._gave_up = False

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_traced"}

    @functools.cached_property
    def _traced(self) -> Callable[..., Any]:
        kind: Any = type(self.module)
        entry = _entry_for(kind)
        return torch.compile(entry, backend=_backend, fullgraph=True, dynamic=False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._gave_up or torch._C._len_torch_dispatch_stack():  # a mode must see each op
            return self.__wrapped__(*args, **kwargs)
        call, why = _Invocation(self.options), None
        try:
            if (result := self._run_traced(call, args, kwargs)) is not NotImplemented:
                return result
        except (_TracedAlone, exc.TorchDynamoException, exc.FailOnRecompileLimitHit) as error:
            if call.started:
                raise
            if not isinstance(error, _TracedAlone):
                call.agree(traced=False)
            if self.options.get("fullgraph"):
                raise
            why = str(error).partition("\n\n")[0]
        result = self.__wrapped__(*args, **kwargs)  # a faulty call raises its own error here
        if why is not None:
            self._gave_up = True
            warn_not_compiled(f"torch cannot trace {type(self.module).__name__}: {why}")
        return result

    def _run_traced(self, call: "_Invocation", args: Any, kwargs: Any) -> Any:
        token, given = _current.set(call), [args, dict(kwargs)]
        # By default the compiler overlooks hooks that a module gets later, or alone has.
        guarding_hooks = torch._dynamo.config.patch(skip_nnmodule_hook_guards=False)
        try:
            with call.placeholders.put_in(self.module, given), guarding_hooks:
                result = self._traced(self.__wrapped__, *given)
                return replace_tensors(result, call.placeholders.restore, in_place=True)
        finally:
            _current.reset(token)


def _entry(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    # Torch runs a function as it is if its compiler is off, and placeholders have no values.
    return forward(*args, **kwargs) if torch.compiler.is_dynamo_compiling() else NotImplemented


@functools.cache
def _entry_for(kind: Any) -> Callable[..., Any]:
    """A copy of `_entry` for one class, since torch keeps only a few graphs for each function.

    The copy claims to be in the class's module, because torch traces none of shardplug's files.
    """
    code = _entry.__code__.replace(co_filename=f"<compiled {kind.__name__}>")
    return types.FunctionType(code, globals() | {"__name__": kind.__module__})


class _TracedAlone(UnsupportedOpError):
    """This rank traced a module that another could not."""


@dataclass
class _Invocation:
    """What a traced graph needs to know of the module call that runs it."""

    options: dict[str, Any]
    placeholders: Placeholders = field(default_factory=Placeholders)
    started: bool = False
    """Whether the graph has begun to run, so that the call cannot be made again."""

    def agree(self, traced: bool) -> None:
        """Code that branches on the rank may trace on some ranks only, and then all stay eager."""
        everywhere = traced
        for group in groups_of(self.placeholders.originals.values()):
            everywhere = all(group.exchange(everywhere))  # each axis passes on what it has heard
        if traced and not everywhere:
            raise _TracedAlone("another rank could not trace this module as one graph")


def _check(graph: fx.GraphModule) -> None:
    """Raise unless one run of the graph on shards shows what every later run must do."""
    constants = (*graph.parameters(), *graph.buffers())
    if any(_current.get().placeholders.restore(x) is not x for x in constants):
        raise NotImplementedError("sharded tensors cannot be frozen into a compiled graph")
    if next(graph.children(), None) is not None:
        raise NotImplementedError("it holds a custom Function, a checkpoint or another subgraph")
    for node in graph.graph.nodes:
        values = torch.utils._pytree.tree_leaves(node.meta.get("example_value"))
        facts = (fact for x in values for fact in (x.shape if isinstance(x, Tensor) else [x]))
        if any(isinstance(fact, torch.SymInt | torch.SymFloat | torch.SymBool) for fact in facts):
            raise NotImplementedError(f"{node.name} is a number or has a shape that is not fixed")
        home = getattr(node.target, "__module__", None) or ""
        if home.startswith(("torch._C._autograd", "torch._C._functorch", "torch._functorch")):
            raise NotImplementedError("it uses `.data` or a torch.func transform")


def _backend(graph: fx.GraphModule, examples: list[Tensor]) -> Callable[..., Any]:
    """Torch shares a graph between modules of one class, whose layouts and options may differ."""
    _check(graph)

    def run(*placeholders: Any) -> Any:
        call = _current.get()
        inputs = list(map(call.placeholders.restore, placeholders))
        layouts = ((type(x), layout_of(x)) for x in inputs)
        programs = _programs(op_table()).setdefault((graph, *layouts), [])
        program = next((p for p in programs if p.options == call.options), None)
        if program is None:
            call.agree(traced=True)
            programs.append(program := Program(graph, inputs, call.options))
        call.started = True
        return program(inputs)

    return run


_current: ContextVar[_Invocation] = ContextVar("call")


@functools.lru_cache(maxsize=1)
def _programs(table: object) -> dict[Any, list[Program]]:
    """The programs by graph and layouts. A new op table starts anew, as its rules may differ."""
    return {}
