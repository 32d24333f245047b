"""Keeps old pickles loading, though the modules that they name have moved."""

import sys
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from typing import Any

# Each old module within `shardplug`, and a module that has its classes and functions now.
_MOVED = {
    **dict.fromkeys(
        ("_collectives.counting", "_compile", "_sharder", "_tensor.create"), "shardplug"
    ),
    **dict.fromkeys(("_interop", "_interop.conversions"), "shardplug"),
    **dict.fromkeys(("_sharding", "_sharding.apply", "_sharding.auto"), "shardplug"),
    **{f"testing._{name}": "shardplug.testing" for name in ("asserts", "pool", "report", "sweep")},
    "_compile.capture": "shardplug_compile.capture",
    "_sharding.outputs": "shardplug_modules.outputs",
    "_tensor.picture": "shardplug_debug._picture",
    "_tensor.random": "shardplug.rules",
    "_tensor.tracing": "shardplug_debug._trace",
    "rules._run": "shardplug.rules",
}


class _Importer:
    """Imports an old name as an empty package that looks up its attributes in the new module."""

    def find_spec(self: Any, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        if package != "shardplug" or old not in _MOVED:
            return None
        return ModuleSpec(name, self, loader_state=_MOVED[old], is_package=True)

    def create_module(self, spec: ModuleSpec) -> None:
        return None  # Python then makes an ordinary module

    def exec_module(self, module: Any) -> None:
        module.__getattr__ = partial(getattr, import_module(module.__spec__.loader_state))


sys.meta_path.insert(0, _Importer())
