"""Checks a plugin's functions against the parameters that they will be called with."""

import inspect
import keyword
from collections.abc import Callable, Iterable, Mapping, Sequence
from inspect import Parameter, Signature
from typing import Any, NamedTuple

import torch

from shardplug import _torch
from shardplug._plugins.spellings import Call, op_name

GENERAL = ("types", "args", "kwargs", "process_group")
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_NOT_PLAIN = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_GENERATOR
_NOT_FIXED = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


class Problem(Exception):
    """One reason why a plugin cannot load."""


class _Overload(NamedTuple):
    """One list of parameters that an op takes."""

    parameters: list[Parameter]
    types: Mapping[str, str] = {}  # by name, where a schema gives them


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
    found = list(signature_of(function).parameters.values())
    if not _takes(found, names):
        raise Problem(f"expects signature ({', '.join(names)}), but found {show(found)}")


def general_form(function: Any, op: Any, given: Any) -> Call:
    """An implementation of `op` as `(types, args, kwargs, process_group)`, from either form."""
    if _is_plainly_general(function):
        return function
    found = list(signature_of(function).parameters.values())
    if inspect.isgeneratorfunction(function):
        raise Problem("expects an ordinary function, but found a generator")
    if _takes(found, GENERAL):
        return function
    overloads = _overloads(op, given)
    found = _passed(found, op)
    matches = [overload for overload in overloads if _matches(found, overload.parameters)]
    if matches:
        return _adapted(function, found, matches, overloads)
    expected = dict.fromkeys([f"({', '.join(GENERAL)})", *(show(o.parameters) for o in overloads)])
    message = f"expects signature {' or '.join(expected)}, but found {show(found)}"
    if not overloads:
        message += (
            f". The parameters of {op_name(op)} cannot be read: use the general form, "
            "or state them with signature="
        )
    raise Problem(message)


def show(parameters: Sequence[Parameter]) -> str:
    """Parameters as a signature without annotations, for a message."""
    bare = [parameter.replace(annotation=Parameter.empty) for parameter in parameters]
    # A schema may have a required argument after an optional one, which Python would refuse.
    return str(Signature(bare, __validate_parameters__=False))


def _is_plainly_general(function: Any) -> bool:
    """A shortcut for tables of a thousand closures: `inspect.signature` takes 20 µs on each."""
    if not inspect.isfunction(function) or hasattr(function, "__wrapped__"):
        return False
    code = function.__code__
    unusual = code.co_flags & (_NOT_PLAIN | _NOT_FIXED) or code.co_kwonlyargcount
    return not unusual and code.co_varnames[: code.co_argcount] == GENERAL


def _takes(found: Sequence[Parameter], names: Sequence[str]) -> bool:
    # A keyword with a default is how a closure in a loop, or a partial, holds its own values.
    passed = [p for i, p in enumerate(found) if i < len(names) or _is_needed(p)]
    return [p.name for p in passed] == list(names) and all(p.kind in _POSITIONAL for p in passed)


def _is_needed(parameter: Parameter) -> bool:
    return parameter.default is Parameter.empty


def _overloads(op: Any, given: Any) -> list[_Overload]:
    """The op's parameters: as `given`, or by its Python signature, or by its schemas."""
    if given is not None:
        signature = given if isinstance(given, Signature) else signature_of(given)
        return [_Overload(_passed(signature.parameters.values(), op))]
    if inspect.ismethodwrapper(op) and op.__name__ == "__get__":
        return [_Overload([Parameter("input", Parameter.POSITIONAL_OR_KEYWORD)])]
    try:
        signature = inspect.signature(op)
        # `(*args, **kwargs)` is a wrapper's signature, and says nothing.
        if tuple(parameter.kind for parameter in signature.parameters.values()) != _VARIADIC:
            return [_Overload(_passed(signature.parameters.values(), op))]
    except (TypeError, ValueError):
        pass
    overloads = [_from_schema(schema, _torch.is_torchs_own(op)) for schema in _torch.schemas(op)]
    # TorchScript files its own arithmetic, `add(a, b)` on numbers and lists, under the same names.
    return [o for o in overloads if _torch.is_library_op(op) or _takes_tensors(o)]


def _takes_tensors(overload: _Overload) -> bool:
    return "a" not in overload.types and any("Tensor" in kind for kind in overload.types.values())


def _passed(parameters: Iterable[Parameter], op: Any) -> list[Parameter]:
    """Dispatch deals with `out=` on torch's own ops, so a function may have it or not."""
    dropped = "out" if _torch.is_torchs_own(op) else None
    return [p for p in parameters if p.name != dropped or _is_needed(p)]


def _from_schema(schema: torch.FunctionSchema, without_out: bool) -> _Overload:
    parameters, types = [], {}
    for argument in schema.arguments:
        if argument.is_out and without_out:
            continue
        name = "input" if argument.name == "self" else argument.name
        if keyword.iskeyword(name):
            name += "_"
        kind = Parameter.KEYWORD_ONLY if argument.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD
        default = argument.default_value if argument.has_default_value() else Parameter.empty
        parameters.append(Parameter(name, kind, default=default))
        types[name] = str(argument.type)
    return _Overload(parameters, types)


def _matches(found: Sequence[Parameter], expected: Sequence[Parameter]) -> bool:
    return len(found) == len(expected) and all(map(_same, found, expected))


def _same(found: Parameter, expected: Parameter) -> bool:
    """Whether a function's parameter has the name, kind and default of the op's."""
    named = found.name == expected.name or {found.name, expected.name} == {"self", "input"}
    loosened = expected.kind is Parameter.POSITIONAL_ONLY and found.kind in _POSITIONAL
    if found.kind != expected.kind and not loosened:
        return False
    if found.kind in _VARIADIC or _is_needed(expected):
        return named or found.kind in _VARIADIC
    # Another default would be another answer. A schema writes lists and dtypes in its own way.
    simple = all(isinstance(p.default, int | float | str | None) for p in (found, expected))
    return named and not _is_needed(found) and (found.default == expected.default or not simple)


def _adapted(
    function: Callable[..., Any],
    found: Sequence[Parameter],
    matches: Sequence[_Overload],
    overloads: Sequence[_Overload],
) -> Call:
    """Calls `function` with the op's arguments, and declines the calls of other overloads."""
    if any(parameter.kind in _VARIADIC for parameter in found):
        return lambda types, args, kwargs, process_group: function(*args, **kwargs)
    names = [parameter.name for parameter in found]
    positions = sum(parameter.kind in _POSITIONAL for parameter in found)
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
    matches: Sequence[_Overload], overloads: Sequence[_Overload]
) -> list[tuple[int, set[str]]]:
    """Positions where only the type tells overloads apart: `max(x, dim)` and `max(x, other)`."""
    rivals = [[p.name for p in o.parameters if p.kind in _POSITIONAL] for o in overloads]
    return [
        (index, {match.types[parameter.name] for match in matches})
        for index, parameter in enumerate(matches[0].parameters)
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
