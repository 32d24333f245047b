"""The object that `compile_module` puts in the place of a module's `forward`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardplug_compile.loop import Loop
from shardplug_compile.tracer import ModuleCall, Tracer, must_be_eager


class CompiledForward:
    """Runs the module's own `forward` compiled. A deep copy of it belongs to the module's copy."""

    def __init__(self, module: nn.Module, options: dict[str, Any]) -> None:
        if options.get("dynamic"):
            raise ValueError("compile_module compiles for fixed shapes, so it cannot be dynamic")
        torch.compile(module.forward, **options)  # refuses bad options now, and compiles nothing
        again = isinstance(module.forward, CompiledForward)
        self.__wrapped__: Any = module.forward.__wrapped__ if again else module.forward  # type: ignore[attr-defined]
        self.module, self.options = module, options

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("__wrapped__", "module", "options")}

    @functools.cached_property
    def _tracer(self) -> Tracer:
        return Tracer(self.module, self.options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if must_be_eager(self.options):
            return self.__wrapped__(*args, **kwargs)
        return self._tracer.call(ModuleCall(self._tracer), self.__wrapped__, args, kwargs)

    def in_a_loop(self) -> Callable[..., Any]:
        """A `forward` for one loop, between whose calls no global and no class is changed."""
        return Loop(self._tracer, self.__wrapped__)
