"""Checks a plugin's functions against the parameters that they will be called with."""

import inspect
import keyword
from collections.abc import Callable, Iterable, Sequence
from inspect import Parameter, Signature
from typing import Any

import torch

from shardplug import _torch
from shardplug._plugins import schemas
from shardplug._plugins.schemas import POSITIONAL, VARIADIC, Argument, Overload, from_signature
from shardplug._plugins.spellings import Call, op_name

GENERAL = ("types", "args", "kwargs", "process_group")
_NOT_PLAIN = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_GENERATOR
_NOT_FIXED = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


class Problem(Exception):
    """One reason why a plugin cannot load."""


def signature_of(function: Any) -> Signature:
    """The signature of a function that returns its result when it is called."""
    if inspect.isclass(function) or not callable(function):
        raise Problem(f"expects a function, but found {function!r}")
    for body in (function, type(function).__call__):
        if inspect.iscoroutinefunction(body) or inspect.isasyncgenfunction(body):
            raise Problem("expects an ordinary function, but found an async one")
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        raise Problem("expects a function whose signature can be read") from None


def require(function: Any, names: Sequence[str]) -> None:
    """Check that `function` takes exactly `names`, by position."""
    found = from_signature(signature_of(function))
    if not _takes(found, names):
        raise Problem(f"expects signature ({', '.join(names)}), but found {show(found)}")


def general_form(function: Any, op: Any, given: Any) -> Call:
    """An implementation of `op` as `(types, args, kwargs, process_group)`, from either form."""
    if _is_plainly_general(function):
        return function
    found = from_signature(signature_of(function))
    if inspect.isgeneratorfunction(function):
        raise Problem("expects an ordinary function, but found a generator")
    if _takes(found, GENERAL):
        return function
    overloads = _overloads(op, given)
    found = _passed(found, op)
    matches = [overload for overload in overloads if _matches(found, overload)]
    if matches:
        return _adapted(function, found, matches, overloads)
    expected = dict.fromkeys([f"({', '.join(GENERAL)})", *(show(o) for o in overloads)])
    message = f"expects signature {' or '.join(expected)}, but found {show(found)}"
    if not overloads:
        message += (
            f". The parameters of {op_name(op)} cannot be read: use the general form, "
            "or state them with signature="
        )
    raise Problem(message)


def show(parameters: Iterable[Argument | Parameter]) -> str:
    """Parameters as a signature without annotations, for a message."""
    bare = [Parameter(p.name, p.kind, default=p.default) for p in parameters]
    # A schema may have a required argument after an optional one, which Python would refuse.
    return str(Signature(bare, __validate_parameters__=False))


def _is_plainly_general(function: Any) -> bool:
    """A quick test for the general form. Plugins have thousands, and `inspect` takes 20 µs each."""
    is_function = inspect.isfunction(function)
    body = function if is_function else type(function).__call__  # a rule is a callable object
    if not inspect.isfunction(body) or hasattr(function, "__wrapped__"):
        return False
    code = body.__code__
    unusual = code.co_flags & (_NOT_PLAIN | _NOT_FIXED) or code.co_kwonlyargcount
    return not unusual and code.co_varnames[not is_function : code.co_argcount] == GENERAL


def _takes(found: Overload, names: Sequence[str]) -> bool:
    # Extra parameters with defaults are allowed, as closures and partials bind values that way.
    passed = [p for i, p in enumerate(found) if i < len(names) or _is_needed(p)]
    return [p.name for p in passed] == list(names) and all(p.kind in POSITIONAL for p in passed)


def _is_needed(parameter: Argument) -> bool:
    return parameter.default is Parameter.empty


def _overloads(op: Any, given: Any) -> list[Overload]:
    """The lists of parameters that an implementation of `op` may have, unless one is `given`."""
    if given is not None:
        found = [from_signature(given if isinstance(given, Signature) else signature_of(given))]
    elif inspect.ismethodwrapper(op) and op.__name__ == "__get__":
        found = [[Argument("input", Parameter.POSITIONAL_OR_KEYWORD)]]
    else:
        # TorchScript files its own arithmetic on numbers, `add(a, b)`, under the builtins' names.
        found = [o for o in schemas.overloads(op) if not _torch.is_builtin(op) or _takes_tensors(o)]
    return [list(map(_in_python, _passed(overload, op))) for overload in found]


def _takes_tensors(overload: Overload) -> bool:
    inputs = [p for p in overload if not p.is_out]
    return all(p.name != "a" for p in inputs) and any("Tensor" in p.type for p in inputs)


def _passed(parameters: Overload, op: Any) -> Overload:
    """Dispatch deals with `out=` on torch's own ops, so a function may have it or not."""
    if not _torch.is_torchs_own(op):
        return parameters
    return [p for p in parameters if not p.is_out and (p.name != "out" or _is_needed(p))]


def _in_python(parameter: Argument) -> Argument:
    """Give a schema's parameter the name that it has in a Python function."""
    name = "input" if parameter.type and parameter.name == "self" else parameter.name
    return parameter._replace(name=f"{name}_" if keyword.iskeyword(name) else name)


def _matches(found: Overload, expected: Overload) -> bool:
    return len(found) == len(expected) and all(map(_same, found, expected))


def _same(found: Argument, expected: Argument) -> bool:
    """Whether a function's parameter has the name, kind and default of the op's."""
    named = found.name == expected.name or {found.name, expected.name} == {"self", "input"}
    loosened = expected.kind is Parameter.POSITIONAL_ONLY and found.kind in POSITIONAL
    if found.kind != expected.kind and not loosened:
        return False
    if found.kind in VARIADIC or _is_needed(expected):
        return named or found.kind in VARIADIC
    # A different default would change the result. Only simple ones can be compared, since a
    # schema writes lists and dtypes in its own way.
    simple = all(isinstance(p.default, int | float | str | None) for p in (found, expected))
    return named and not _is_needed(found) and (found.default == expected.default or not simple)


def _adapted(
    function: Callable[..., Any],
    found: Overload,
    matches: Sequence[Overload],
    overloads: Sequence[Overload],
) -> Call:
    """Calls `function` with the op's arguments, and declines the calls of other overloads."""
    if any(parameter.kind in VARIADIC for parameter in found):
        return lambda types, args, kwargs, process_group: function(*args, **kwargs)
    names = [parameter.name for parameter in found]
    positions = sum(parameter.kind in POSITIONAL for parameter in found)
    aliases = {name.removesuffix("_"): name for name in names if keyword.iskeyword(name[:-1])}
    for name, alias in (("self", "input"), ("input", "self")):
        if name in names and alias not in names:
            aliases[alias] = name
    # By the number of positional arguments: the keywords that a call may have, and must have.
    allowed = [set(names[count:]) for count in range(positions + 1)]
    needed = [{p.name for p in found[count:] if _is_needed(p)} for count in range(positions + 1)]
    ambiguous = _ambiguous(matches, overloads)

    def call(types: Any, args: tuple[Any, ...], kwargs: dict[str, Any], process_group: Any) -> Any:
        count = len(args)
        if count > positions:
            return NotImplemented
        if kwargs or needed[count]:
            kwargs = {aliases.get(key, key): value for key, value in kwargs.items()}
            if not needed[count] <= kwargs.keys() <= allowed[count]:
                return NotImplemented
        for index, kinds in ambiguous:
            if index < count and not any(_fits(args[index], kind) for kind in kinds):
                return NotImplemented
        return function(*args, **kwargs)

    return call


def _ambiguous(
    matches: Sequence[Overload], overloads: Sequence[Overload]
) -> list[tuple[int, set[str]]]:
    """Positions where only the type tells overloads apart: `max(x, dim)` and `max(x, other)`."""
    rivals = [[p.name for p in o if p.kind in POSITIONAL] for o in overloads]
    return [
        (index, {match[index].type for match in matches})
        for index, parameter in enumerate(matches[0])
        if any(names[index] != parameter.name for names in rivals if index < len(names))
    ]


def _fits(value: Any, kind: str) -> bool:
    """Whether an argument can be of a schema's type, such as "Optional[List[int]]"."""
    if value is None:
        return kind.startswith("Optional")
    if "Tensor" in kind and "List" not in kind:
        return isinstance(value, torch.Tensor)
    if isinstance(value, tuple | list):
        return "List" in kind
    if isinstance(value, bool):
        return "bool" in kind or "number" in kind
    if isinstance(value, str):
        return "str" in kind
    return not isinstance(value, torch.Tensor) and "bool" not in kind and "str" not in kind
