"""What the ranks report at the end of `Group.agreeing`, and the error that the reports lead to.

An error travels as text and the names of its classes. A rank looks those names up among the
exception classes that it already has, so a report can never make it import anything.
"""

import functools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from shardplug.errors import MismatchError

ErrorClasses = tuple[type[Exception], ...]
ARGUMENT_ERRORS: ErrorClasses = (ValueError, TypeError, KeyError, IndexError, AttributeError)


def describe(error: Exception) -> dict[str, Any]:
    """Describe an error as JSON, from which another rank can build one like it."""
    classes = [_name(kind) for kind in type(error).__mro__]
    if isinstance(error, OSError) and error.errno:
        text, errno = error.strerror, [error.errno, error.filename]
    else:
        quoted = isinstance(error, KeyError) and len(error.args) == 1  # its str is a repr
        text, errno = str(error.args[0] if quoted else error), None
    return {"classes": classes, "text": text, "errno": errno}


def judge(what: str, reports: Sequence[dict[str, Any]], exact: ErrorClasses) -> None:
    """Raise the first error that a rank reported, or MismatchError if their facts differ."""
    for rank, report in enumerate(reports):
        if "error" in report:
            raise _rebuild(f"{what}, on rank {rank}", exact, **report["error"])
    for key in dict.fromkeys(key for report in reports for key in report["facts"]):
        values = [report["facts"].get(key, "nothing") for report in reports]
        if any(value != values[0] for value in values):
            found = "; ".join(f"rank {rank} has {value}" for rank, value in enumerate(values))
            raise MismatchError(f"{what}: the ranks disagree on {key}: {found}")


def _rebuild(
    place: str, exact: ErrorClasses, classes: list[str], text: str, errno: list[Any] | None
) -> Exception:
    """Build an error of the first of `classes` that this rank has and that takes a message."""
    known: list[Any] = [Exception]
    for name in reversed(classes):
        known += [sub for base in known for sub in base.__subclasses__() if _name(sub) == name]
    named = f"{classes[0].rpartition('.')[2]}: {text}"  # for when a base class has to stand in
    for kind in reversed(known[1:]):
        message = f"{place}: {text if _name(kind) == classes[0] else named}"
        args = (errno[0], message, errno[1]) if errno and issubclass(kind, OSError) else (message,)
        with suppress(Exception):  # its constructor may need other arguments
            is_exact = issubclass(kind, (*exact, RuntimeError))
            error = (kind if is_exact else _also_runtime(kind))(*args)
            if message in error.args or message in str(error):
                return error
    return RuntimeError(f"{place}: {named}")


@functools.cache
def _also_runtime(kind: Any) -> type[Exception]:
    """Make a subclass that `except RuntimeError` catches too. It prints and pickles as `kind`."""
    members = {
        "__module__": kind.__module__,
        "__reduce__": lambda self: (kind, *kind.__reduce__(self)[1:]),
    }
    return type(kind.__name__, (kind, RuntimeError), members)


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
