"""Has torch trace a module's Python on plain stand-ins, so that it sees the dense program.

Torch then guards all that the graph depends on, and no local shape can leak into it.
"""

import functools
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

import torch
from torch import Tensor, fx, nn

from shardplug import _torch
from shardplug._compile.program import Program, warn_not_compiled
from shardplug._plugins.registry import registry
from shardplug._sharding.nested import replace_tensors
from shardplug._tensor.partial import PartialTensor
from shardplug._tensor.sharded import ShardedTensor, full_tensor, layout_of, owning_group
from shardplug.errors import UnsupportedOpError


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
        if self._gave_up:
            return self.__wrapped__(*args, **kwargs)
        call, why = _Call(self.options), None
        try:
            with call.standing_in(self.module):
                given = replace_tensors((args, kwargs), call.stand_in)
                result = self._traced(self.__wrapped__, *given)
            if result is not NotImplemented:
                return replace_tensors(result, call.real)
        except _TRACING_ERRORS as error:
            if call.started:
                raise
            if not isinstance(error, _TracedAlone):
                call.compare(traced=False)
            if self.options.get("fullgraph"):
                raise
            why = str(error).partition("\n\n")[0]
        result = self.__wrapped__(*args, **kwargs)  # if the call was at fault, this says how
        if why is not None:
            self._gave_up = True
            warn_not_compiled(f"torch cannot trace {type(self.module).__name__}: {why}")
        return result


def _entry(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    # Torch runs a function as it is if its compiler is off, and stand-ins have no values.
    return forward(*args, **kwargs) if torch.compiler.is_dynamo_compiling() else NotImplemented


@functools.cache
def _entry_for(kind: Any) -> Callable[..., Any]:
    """Torch keeps a few graphs for each code object, and traces none in shardplug's own files."""
    code = _entry.__code__.replace(co_filename=f"<compiled {kind.__name__}>")
    return types.FunctionType(code, globals() | {"__name__": kind.__module__})


class _TracedAlone(UnsupportedOpError):
    pass


_TRACING_ERRORS: tuple[type[Exception], ...] = (_TracedAlone, *_torch.tracing_errors())


class _Call:
    """The stand-ins of one call."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options
        self.started = False
        """Whether the traced graph has begun to run, so that the call cannot be made again."""
        self._stand_ins: dict[int, Tensor] = {}
        self._reals: dict[int, Tensor] = {}
        self._grads: dict[int, Tensor | None] = {}

    def stand_in(self, x: Any) -> Any:
        """A plain tensor with the shape and attributes of a sharded one, and no memory."""
        if not isinstance(x, ShardedTensor):
            return full_tensor(x) if isinstance(x, PartialTensor) else x
        if id(x) not in self._stand_ins:
            new = _blank(x.shape, x.dtype, x.device).detach().requires_grad_(x.requires_grad)
            if isinstance(x, nn.Parameter):
                new.__class__ = nn.Parameter
                new.grad = self._grads[id(new)] = self.stand_in(x.grad)
            new.__dict__ = vars(x)
            self._stand_ins[id(x)], self._reals[id(new)] = new, x
        return self._stand_ins[id(x)]

    def real(self, x: Any) -> Any:
        return self._reals.get(id(x), x)

    def compare(self, traced: bool) -> None:
        """Code that branches on the rank may trace on some ranks only, and then all stay eager."""
        groups = dict.fromkeys(filter(None, map(owning_group, self._reals.values())))
        answers = [answer for group in groups for answer in group.exchange(traced)]
        if traced and not all(answers):
            raise _TracedAlone("another rank could not trace this module as one graph")

    @contextmanager
    def standing_in(self, module: nn.Module) -> Iterator[None]:
        """Swap the module's sharded parameters and buffers for stand-ins, and back."""
        tables = [table for part in module.modules() for table in _torch.tensor_tables(part)]
        token = _current.set(self)
        try:
            _swap(tables, self.stand_in)
            yield
            for x in self._stand_ins.values():
                if _torch.has_hooks(x) or x.grad is not self._grads.get(id(x)):
                    raise RuntimeError(
                        "a compiled module cannot hook or set a sharded input's grad"
                    )
        finally:
            _current.reset(token)
            _swap(tables, self.real)
            for stand_in in self._stand_ins.values():
                stand_in.__class__ = _Expired


def _swap(tables: list[dict[str, Any]], change: Callable[[Any], Any]) -> None:
    for table in tables:
        for name, value in table.items():
            table[name] = change(value)


@functools.lru_cache(maxsize=256)
@torch.inference_mode(False)
def _blank(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty((), dtype=dtype, device=device).expand(shape)


class _Expired(Tensor):
    """A stand-in after its call, in case the module's code has kept it."""

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            "a compiled module kept one of its sharded inputs or parameters, and so has only a "
            "stand-in for it. Keep a clone(), or compile a part of the module that keeps nothing"
        )


def _backend(graph: fx.GraphModule, examples: list[Tensor]) -> Callable[..., Any]:
    """Torch shares a graph between modules of one class, whose layouts and options may differ."""
    constants = (*graph.parameters(), *graph.buffers())
    if any(_current.get().real(x) is not x for x in constants):
        raise NotImplementedError("sharded tensors cannot be frozen into a compiled graph")
    if next(graph.children(), None) is not None:
        raise NotImplementedError("it holds a custom Function, a checkpoint or another subgraph")

    def run(*stand_ins: Any) -> Any:
        call = _current.get()
        inputs = list(map(call.real, stand_ins))
        layouts = ((type(x), layout_of(x)) for x in inputs)
        programs = _programs.setdefault((graph, *layouts), [])
        program = next((p for p in programs if p.options == call.options), None)
        if program is None:
            call.compare(traced=True)
            programs.append(program := Program(graph, inputs, call.options))
        call.started = True
        return program(inputs)

    return run


_current: ContextVar[_Call] = ContextVar("call")
_programs: dict[Any, list[Program]] = {}
registry.on_change(_programs.clear)
