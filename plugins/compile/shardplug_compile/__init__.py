"""Compiling a sharded module to local ops and collectives, with no dispatch left between them.

`tracer` has torch trace the module as if it were dense, and `layers` cuts that graph where it
repeats. `rehearsal` runs each distinct piece once on the shards, while `recorder` writes down the
ATen ops of this rank. `backend` compiles those, and `program` runs the pieces in turn. `capture`
has the `forward` that starts all this, and `loop` its quicker form for decoding.
"""

from typing import Any, TypeVar

from torch import nn

import shardplug
from shardplug_compile.parts import parts_to_compile

__all__ = ["compile_module"]

_M = TypeVar("_M", bound=nn.Module)


def compile_module(module: _M, **options: Any) -> _M:
    """Compile the module's `forward` in place. `options` are those of `torch.compile`.

    The first call with new shapes compiles. What cannot be compiled runs eagerly with a warning,
    or raises with `fullgraph=True`.
    """
    from shardplug_compile.capture import CompiledForward  # torch's compiler is slow to import

    if not isinstance(module, nn.Module):
        raise TypeError(f"compile_module needs an nn.Module, not {type(module).__name__}")
    for part in parts_to_compile(module):
        part.forward = CompiledForward(part, options)
        for hook in shardplug.op_table().hooks("shardplug_module_compiled").values():
            hook(part)
    return module
