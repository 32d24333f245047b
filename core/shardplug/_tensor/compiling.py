"""Makes `torch.compile` break its graph at sharded ops, and leave them to ordinary dispatch.

Left alone, it would trace a ShardedTensor as the local tensor that it is. Its compiler takes
seconds to import, so it is told only once somebody else imports it.
"""

import inspect
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from shardplug import _torch
from shardplug._tensor.guards import GuardedTensor
from shardplug._tensor.partial import PartialTensor
from shardplug._tensor.sharded import ShardedTensor


class _AfterImport:
    """An import finder that calls a function once one module has been imported."""

    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name, self._then = name, then

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_then_call(module: ModuleType) -> None:
            execute(module)
            sys.meta_path.remove(self)
            self._then()

        loader.exec_module = execute_then_call
        return spec


def keep_eager(api: Sequence[Any]) -> None:
    """Never trace our tensors, or anything that these functions and classes' methods call."""

    def tell() -> None:
        tensors = [ShardedTensor, GuardedTensor, PartialTensor]
        classes = [*tensors, *filter(inspect.isclass, api)]
        members = [*api, *(member for cls in classes for member in vars(cls).values())]
        functions = (getattr(member, "__func__", member) for member in members)
        own = [
            f for f in functions if inspect.isfunction(f) and "shardplug" in f.__code__.co_filename
        ]
        _torch.exclude_from_compiler("shardplug", tensors, own)

    if _torch.COMPILER in sys.modules:
        tell()
    else:
        sys.meta_path.insert(0, _AfterImport(_torch.COMPILER, tell))
