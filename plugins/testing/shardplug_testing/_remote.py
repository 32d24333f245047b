"""Runs one pytest test on a rank."""

import ast
import inspect
import pickle
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType
from typing import Any

import pytest


class _RewritingLoader(SourceFileLoader):
    """Loads a module with pytest's assert statements, which show their operands."""

    def get_code(self, fullname: str) -> CodeType:
        # pytest has no public way to rewrite a module outside its own process.
        from _pytest.assertion.rewrite import rewrite_asserts

        source = Path(self.path).read_bytes()
        tree = ast.parse(source, self.path)
        rewrite_asserts(tree, source, self.path)
        return compile(tree, self.path, "exec", dont_inherit=True)


class _Finder:
    """Finds the modules that pytest imported by file, under the names that it gave them."""

    def __init__(self) -> None:
        self.files: dict[str, str | list[str]] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        place = self.files.get(name)
        if isinstance(place, str):
            return spec_from_file_location(name, place, loader=_RewritingLoader(name, place))
        if place is None:
            return None
        namespace = ModuleSpec(name, None, is_package=True)
        namespace.submodule_search_locations = place
        return namespace


_finder = _Finder()


def load_test(files: dict[str, str | list[str]], module: str, path: Sequence[str]) -> Any:
    """The function or method at `path` in `module`."""
    _finder.files.update(files)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    test: Any = import_module(module)
    for name in path:
        test = getattr(test, name)
        test = test() if inspect.isclass(test) else test
    return test


def run_test(test: Callable[..., object], arguments: dict[str, bytes]) -> tuple[str, str] | None:
    """Call a test. Returns ("skip" or "xfail", reason) if it asks for that."""
    values = {name: pickle.loads(data) for name, data in arguments.items()}
    try:
        if (result := test(**values)) is not None:
            raise TypeError(f"a test must return None, but this one returned {result!r}")
    except pytest.skip.Exception as skipped:
        return "skip", str(skipped)
    except pytest.xfail.Exception as expected:
        return "xfail", str(expected)
    finally:
        if "monkeypatch" in values:
            values["monkeypatch"].undo()
    return None
