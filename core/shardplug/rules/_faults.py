"""What is wrong with a rule's arguments, as far as registration can tell without a call."""

import inspect
from collections.abc import Iterator, Sequence
from inspect import Parameter
from typing import Any

from shardplug._plugins.schemas import (
    POSITIONAL,
    VARIADIC,
    Overload,
    by_python_names,
    from_signature,
    overloads,
)
from shardplug._plugins.signatures import GENERAL, show


def in_functions(op: Any, **functions: Any) -> Iterator[str]:
    """The faults of functions that will be called with the op's arguments, given by their roles."""
    for role, function in functions.items():
        if function is None:
            continue
        if not callable(function):
            yield f"{role} must be a function, not {function!r}"
        elif inspect.isfunction(function) and _has_parameters(function) and overloads(op):
            found = from_signature(inspect.signature(function, follow_wrapped=False))
            known = list(by_python_names(op, variadic=True))
            is_general = tuple(p.name for p in found) == GENERAL
            if is_general or not any(_fits(found, expected, op) for expected in known):
                wanted = " or ".join(dict.fromkeys(map(show, known)))
                yield f"{role} must take the op's arguments, {wanted}, but takes {show(found)}"


def in_names(op: Any, names: Sequence[str]) -> Iterator[str]:
    """The faults of parameter names whose values are to be read as integers."""
    known = [{p.name: p.type for p in overload} for overload in by_python_names(op)]
    everything = {name: kind for types in known for name, kind in types.items()}
    if not known:
        yield f"the op's parameters cannot be read, so {names[0]!r} cannot be found. Use labelled"
    elif missing := [name for name in names if name not in everything]:
        yield f"the op has no parameter {missing[0]!r}. It has {', '.join(everything)}"
    else:
        for name in names:
            kinds = [types[name] for types in known if name in types]
            if not any("int" in kind or not kind for kind in kinds):
                yield f"the parameter {name!r} is a {kinds[0]}, where an integer is needed"


def in_core(core: Any) -> Iterator[str]:
    """The fault of the `core` that `batched` was given."""
    counts = core if isinstance(core, Sequence) else [core]
    if not counts or not all(isinstance(count, int) and count >= 0 for count in counts):
        yield f"core must be a number of dims, or one for each tensor, not {core!r}"


def _has_parameters(function: Any) -> bool:
    """False for `(*args, **kwargs)`, which fits any op. It is much quicker than `signature`."""
    code = function.__code__
    return bool(
        code.co_argcount or code.co_kwonlyargcount or not code.co_flags & inspect.CO_VARARGS
    )


def _fits(found: Overload, expected: Overload, op: Any) -> bool:
    """Whether some call of this overload could be passed on, with no two arguments exchanged."""
    ours, theirs = ([p for p in each if p.kind in POSITIONAL] for each in (found, expected))
    our_names, their_names = ([p.name for p in each] for each in (ours, theirs))
    is_method = inspect.ismethoddescriptor(op)
    if is_method and their_names[:1] != ["input"]:  # it has its arguments in another order
        return True
    if any(a != b and a in their_names and b in our_names for a, b in zip(our_names, their_names)):  # noqa: B905
        return False
    # A method such as `view` also takes its last list as separate arguments.
    takes_more = is_method and theirs[-1].type.startswith("List")
    return _takes_needed(found, expected) and (takes_more or _takes_needed(expected, found))


def _takes_needed(taker: Overload, other: Overload) -> bool:
    """Whether `taker` has a place, by position or by name, for each argument that `other` needs."""
    if any(p.kind in VARIADIC for p in taker):
        return True
    count, names = sum(p.kind in POSITIONAL for p in taker), {p.name for p in taker}
    return all(
        (p.kind in POSITIONAL and at < count) or p.name in names
        for at, p in enumerate(other)
        if p.default is Parameter.empty and p.kind not in VARIADIC and not p.is_out
    )
