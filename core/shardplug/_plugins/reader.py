"""Validates a whole plugin, so that no part of a faulty one is ever registered."""

import argparse
import difflib
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any

from torch import nn

from shardplug import hookspecs
from shardplug._layout.specs import ShardingSpec
from shardplug._plan import Sharder
from shardplug._plugins import commands, signatures, targets
from shardplug._plugins.marker import Mark, marks_of
from shardplug._plugins.signatures import Problem
from shardplug._plugins.spellings import op_name, qualified_name, spellings
from shardplug._plugins.table import Implementation, Plugin
from shardplug.errors import PluginError

_HOOKS = {
    name: tuple(inspect.signature(hook).parameters)
    for name, hook in vars(hookspecs).items()
    if name.startswith("shardplug_")
}


class Reader:
    """Collects what a module or object offers, and notes every problem on the way."""

    def __init__(self, name: str, value: object) -> None:
        self._name, self._value = name, value
        self._ops: dict[tuple[Any, ...], Implementation] = {}  # by op, spec and priority
        self._sharders: list[type[Sharder]] = []
        self._fallback: Callable[..., Any] | None = None
        self._hooks: dict[str, Callable[..., Any]] = {}
        self._commands: dict[str, argparse.ArgumentParser] = {}
        self._problems: list[str] = []
        self._cause: Exception | None = None

    def read(self, hook_options: Callable[[object, str], Any]) -> Plugin:
        """Return what the plugin offers, or raise a `PluginError` that lists every problem.

        `hook_options(plugin, name)` gives the options of a `@hookimpl`, or None if it is not one.
        """
        value = self._value
        self._read_function(value)
        if _is_bare(value):
            self._note_bare(value)
        for name in dir(value):
            # The look-up is static, so that no property runs and no lazy import starts.
            attribute = inspect.getattr_static(value, name, None)
            if marks_of(attribute):
                self._read_function(getattr(value, name))
            elif _is_bare(attribute, name):
                self._note_bare(attribute)
            elif (options := hook_options(value, name)) is not None:
                with self._noting(getattr(value, name)):
                    self._read_hook(options.get("specname") or name, getattr(value, name), options)
            elif name in _HOOKS and callable(attribute):
                with self._noting(attribute):
                    raise Problem("has a hook's name, so it must be a function with @hookimpl")
        if self._problems:
            lines = [f"the plugin {self._name!r} is invalid:", *dict.fromkeys(self._problems)]
            raise PluginError(value, "\n  ".join(lines)) from self._cause
        return Plugin(
            self._name,
            value=value,
            implementations=tuple(self._ops.values()),
            sharders=tuple(self._sharders),
            fallback=self._fallback,
            hooks=MappingProxyType(self._hooks),
            commands=MappingProxyType(self._commands),
        )

    @contextmanager
    def _noting(self, culprit: Any) -> Iterator[None]:
        """Note what the block raises as a problem of this function or class, and go on."""
        try:
            yield
        except Problem as problem:
            self._problems.append(f"{_location(culprit)}{_short_name(culprit)}: {problem}")
        except Exception as error:  # from the plugin's own code
            self._cause = self._cause or error
            self._problems.append(f"{_location(culprit)}{_short_name(culprit)}: raised {error!r}")

    def _note_bare(self, mark: Any) -> None:
        self._problems.append(f"{mark.where}: {_short_name(mark.op)}: write @sharded_op(the_op)")

    def _read_function(self, function: Any) -> None:
        for mark in marks_of(function):
            try:
                self._read_op(function, mark)
            except Problem as problem:
                subject = f"{_short_name(function)}, for {_describe(mark.op)}"
                self._problems.append(f"{mark.where}: {subject}: {problem}")

    def _read_op(self, function: Any, mark: Mark) -> None:
        faults = list(_option_faults(mark))
        if reason := targets.why_unreachable(mark.op):
            faults.insert(0, reason)
        else:
            family = spellings(mark.op)
            faults += getattr(function, "rule_faults", tuple)()
            try:
                call = signatures.general_form(function, family[0], mark.signature)
            except Problem as problem:
                faults.append(str(problem))
        if faults:
            raise Problem("; ".join(faults))
        found = Implementation(
            mark.spec,
            self._name,
            mark.priority,
            call,
            name=op_name(family[0]),
            spellings=family,
            function=function,
            module=mark.module,
            source=mark.where,
            mesh=mark.mesh,
        )
        first = self._ops.setdefault((family[0], mark.spec, mark.priority), found)
        if first.function != function:
            raise Problem(
                f"{_short_name(first.function)} ({first.source}) already implements {found.name} "
                "in all its spellings, with this spec and priority"
            )

    def _read_hook(self, name: str, hook: Callable[..., Any], options: dict[str, Any]) -> None:
        if name not in _HOOKS:
            if options.get("optionalhook"):
                return
            nearest = difflib.get_close_matches(name, _HOOKS, 1, 0)[0]
            raise Problem(f"there is no hook {name!r}. Did you mean {nearest!r}?")
        for option in ("tryfirst", "trylast", "wrapper", "hookwrapper"):
            if options.get(option):
                raise Problem(f"{option}=True has no meaning here: order never decides")
        signatures.require(hook, _HOOKS[name])
        if name in self._hooks and name not in ("shardplug_ops", "shardplug_sharders"):
            raise Problem(f"the plugin implements {name} twice")
        self._hooks[name] = hook
        if name == "shardplug_ops":
            for function in _items(hook()):
                if not marks_of(function):
                    with self._noting(function):
                        raise Problem("came from shardplug_ops, but sharded_op did not mark it")
                self._read_function(function)
        elif name == "shardplug_sharders":
            for sharder in _items(hook()):
                with self._noting(sharder):
                    self._read_sharder(sharder)
        elif name == "shardplug_commands":
            try:
                self._commands = commands.parsers_from(hook)
            except PluginError as error:
                raise Problem(error) from None
        elif name == "shardplug_fallback" and (fallback := hook()) is not None:
            with self._noting(fallback):
                signatures.require(fallback, ("func", "args", "kwargs", "process_group"))
                self._fallback = fallback

    def _read_sharder(self, sharder: Any) -> None:
        if not (inspect.isclass(sharder) and issubclass(sharder, Sharder)):
            raise Problem(f"shardplug_sharders gives subclasses of Sharder, not {sharder!r}")
        if faults := list(_sharder_faults(sharder)):
            raise Problem("; ".join(faults))
        if sharder not in self._sharders:
            if any(other.name == sharder.name for other in self._sharders):
                raise Problem(f"the plugin already has a sharder named {sharder.name!r}")
            self._sharders.append(sharder)


def _is_bare(value: object, name: str | None = None) -> bool:
    """Whether this is what `@sharded_op` makes of a function when it is given no op."""
    if type(value) is not Mark:
        return False
    is_replaced = name in (None, getattr(value.op, "__name__", None))
    return is_replaced or targets.why_unreachable(value.op) is not None


def _option_faults(mark: Mark) -> Iterator[str]:
    if not (
        mark.spec is None or (inspect.isclass(mark.spec) and issubclass(mark.spec, ShardingSpec))
    ):
        yield f"spec must be a subclass of ShardingSpec, not {mark.spec!r}"
    if type(mark.priority) is not int:
        yield f"priority must be an int, not {mark.priority!r}"
    given = mark.signature
    if not (given is None or callable(given) or isinstance(given, inspect.Signature)):
        yield f"signature must be a function or an inspect.Signature, not {given!r}"


def _sharder_faults(sharder: type[Sharder]) -> Iterator[str]:
    name, kinds = getattr(sharder, "name", None), sharder.module_types
    if not (isinstance(name, str) and name):
        yield f"name must be a string for plans to use, not {name!r}"
    if not isinstance(kinds, tuple | list) or not all(
        isinstance(kind, str) or (inspect.isclass(kind) and issubclass(kind, nn.Module))
        for kind in kinds
    ):
        yield f"module_types must be a tuple of nn.Module classes or their names, not {kinds!r}"
    if type(sharder.priority) is not int:
        yield f"priority must be an int, not {sharder.priority!r}"
    if inspect.isabstract(sharder):
        yield f"it does not implement {', '.join(sorted(sharder.__abstractmethods__))}"
    is_method = inspect.isfunction(inspect.getattr_static(sharder, "shard"))  # or a static one
    for method, names in (
        ("shard", ["self", "module"] if is_method else ["module"]),
        ("accepts", ["module"]),
        ("propose", ["self", "module", "budget"]),
    ):
        try:
            signatures.require(getattr(sharder, method), names)
        except Problem as problem:
            yield f"{method} {problem}"
    constructor = inspect.signature(sharder)
    try:
        constructor.bind(process_group=None, src_rank=0)
    except TypeError:
        found = signatures.show(list(constructor.parameters.values()))
        yield f"its constructor expects signature (process_group, src_rank), but found {found}"


def _items(result: object) -> Iterable[Any]:
    if result is None:
        return ()
    if not isinstance(result, Iterable) or isinstance(result, str | dict):
        raise Problem(f"must yield its results or return a list of them, not {result!r}")
    return result


def _describe(op: Any) -> str:
    return op_name(op) if targets.is_op(op) else repr(op)


def _short_name(function: Any) -> str:
    return getattr(function, "__name__", None) or qualified_name(function)


def _location(culprit: Any) -> str:
    try:
        return f"{inspect.getfile(culprit)}:{inspect.getsourcelines(culprit)[1]}: "
    except (OSError, TypeError):
        return ""
