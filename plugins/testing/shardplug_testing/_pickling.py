"""Pickles what a test might pass to its ranks, lambdas and torch's functions included."""

import contextlib
import io
import pkgutil
import sys
from typing import Any

import cloudpickle  # type: ignore[import-untyped]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # Some of torch's functions would be copied or refused, and ops are told apart by identity.
        in_torch = callable(value) and str(getattr(value, "__module__", "")).startswith("torch.")
        if in_torch and not isinstance(value, type):
            with contextlib.suppress(AttributeError, TypeError, ValueError):
                name = sys.modules["torch"].overrides.resolve_name(value)
                name = "torch:" + (name[6:] if name.startswith("torch.") else f"ops.{name}")
                if pkgutil.resolve_name(name) is value:
                    return pkgutil.resolve_name, (name,)
        return super().reducer_override(value)


def dumps(value: object) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()
