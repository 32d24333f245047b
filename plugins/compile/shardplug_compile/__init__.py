"""Compiling a sharded module to local ops and all-reduces, with no dispatch left between them.

`capture` has torch trace the module as if it were dense. `lowering` runs that graph once on the
shards and writes down what this rank did, which `program` has torch compile.
"""

from typing import Any, TypeVar

from torch import nn

__all__ = ["compile_module"]

_M = TypeVar("_M", bound=nn.Module)


def compile_module(module: _M, **options: Any) -> _M:
    """Compile the module's `forward` in place. `options` are those of `torch.compile`.

    The first call with new shapes runs eagerly, and later ones compiled. An op that moves data or
    has no rule breaks the graph, or raises with `fullgraph=True`.
    """
    from shardplug_compile.capture import CompiledForward  # torch's compiler is slow to import

    if not isinstance(module, nn.Module):
        raise TypeError(f"compile_module needs an nn.Module, not {type(module).__name__}")
    module.forward = CompiledForward(module, options)
    return module
