"""Keeps old pickles loading, though the modules that they name have moved."""

import sys
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from typing import Any

# Each old module within `shardplug`, and a module that has its classes and functions now.
_MOVED = {
    "_collectives.counting": "shardplug",
    "_compile": "shardplug",
    "_compile.capture": "shardplug_compile.capture",
    "_interop": "shardplug",
    "_interop.conversions": "shardplug",
    "_sharder": "shardplug",
    "_sharding": "shardplug",
    "_sharding.apply": "shardplug",
    "_sharding.auto": "shardplug",
    "_sharding.outputs": "shardplug_modules.outputs",
    "_tensor.picture": "shardplug_debug._picture",
    "_tensor.tracing": "shardplug_debug._trace",
    "rules._run": "shardplug.rules",
    "testing._asserts": "shardplug.testing",
    "testing._pool": "shardplug.testing",
    "testing._report": "shardplug.testing",
    "testing._sweep": "shardplug.testing",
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
