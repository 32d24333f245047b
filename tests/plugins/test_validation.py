"""Registration refuses what would misbehave, says why, and changes nothing."""

import functools
import inspect
import pickle
from types import SimpleNamespace

import pluggy
import pytest
import torch
import torch.nn.functional as F
from tests.plugins.fakes import answering, call, transports

from shardplug import ChunkShardingSpec, hookimpl, sharded_op
from shardplug.errors import PluginError


def general(types, args, kwargs, process_group):
    return "general"


async def asynchronous(types, args, kwargs, process_group): ...


def generator(types, args, kwargs, process_group):
    yield


class Callable:
    def __call__(self, types, args, kwargs, process_group):
        return "general"

    def method(self, types, args, kwargs, process_group):
        return "general"


def marked(op, function, **options):
    # A copy, so that the marks of one test do not stay on a shared function.
    if inspect.isfunction(function):
        function = functools.partial(function)
    return SimpleNamespace(op=sharded_op(op, **options)(function))


@pytest.mark.parametrize(
    ("op", "function"),
    [
        (F.linear, lambda a, b, c, d: 0),
        (F.linear, lambda types, args, kwargs: 0),
        (F.linear, lambda types, kwargs, args, process_group: 0),
        (F.linear, lambda types, args, kwargs, group=None: 0),
        (F.linear, lambda types, args, kwargs, *, process_group: 0),
        (F.linear, lambda types, args, kwargs, process_group, extra: 0),
        (F.linear, lambda *args, **kwargs: 0),
        (F.linear, lambda weight, input, bias=None: 0),
        (F.linear, lambda input, weight: 0),
        (F.linear, lambda input, weight, bias: 0),
        (F.linear, lambda input, weight, bais=None: 0),
        (F.linear, lambda input, weight, *, bias=None: 0),
        (F.linear, lambda input, weight, /, bias=None: 0),
        (torch.add, lambda input, other, *, alpha=2: 0),
        (torch.add, lambda a, b: 0),
        (F.dropout, lambda input, p=0.1, training=True, inplace=False: 0),
        (torch.Tensor.T, lambda input, other: 0),
    ],
)
def test_wrong_parameters_are_refused(registry, op, function):
    with pytest.raises(PluginError, match="expects signature"):
        registry.register(marked(op, function))


@pytest.mark.parametrize(
    ("op", "function", "options", "message"),
    [
        (torch.add, asynchronous, {}, "async"),
        (torch.add, generator, {}, "generator"),
        (torch.add, type("Impl", (), {}), {}, "expects a function"),
        (None, general, {}, "the op must be"),
        ("torch.add", general, {}, "the op must be"),
        (torch.nn.Linear, general, {}, "the op must be"),
        (torch.nn.ReLU(), general, {}, "the op must be"),
        (torch.add, general, {"spec": ChunkShardingSpec(0, [0])}, "subclass of ShardingSpec"),
        (torch.add, general, {"priority": "high"}, "priority must be an int"),
        (torch.add, lambda input: 0, {"signature": "(x)"}, "signature must be"),
        (torch.Tensor.tolist, lambda input: 0, {}, "use the general form"),
    ],
)
def test_other_mistakes_are_refused(registry, op, function, options, message):
    with pytest.raises(PluginError, match=message):
        registry.register(marked(op, function, **options))


def test_every_problem_is_reported_and_nothing_is_registered(registry):
    line = inspect.currentframe().f_lineno

    class Mixed:
        @sharded_op(F.linear)
        def first(self, x, w): ...

        @sharded_op(torch.add)
        def good(self, types, args, kwargs, process_group): ...

        @hookimpl
        def shardplug_transport(self, group): ...

        @hookimpl
        def shardplug_sharder(self): ...

    with pytest.raises(TypeError) as caught:
        registry.register(Mixed(), "mixed")
    assert isinstance(caught.value, pluggy.PluginValidationError)
    heading, first, second = str(caught.value).splitlines()
    assert "'mixed'" in heading
    assert f"{__file__}:{line + 3}: first, for torch.nn.functional.linear" in first
    assert "(input, weight, bias=None), but found (x, w)" in first
    assert "Did you mean 'shardplug_sharders'?" in second
    assert registry.table().implementations(torch.add) == ()
    assert transports(registry) == []
    assert registry.table().fingerprint == {}
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize(
    "function",
    [
        general,
        Callable(),
        Callable().method,
        functools.partial(lambda answer, types, args, kwargs, process_group: answer, "general"),
        lambda types, args=(), kwargs=None, process_group=None: "general",
        lambda types, args, kwargs, process_group, answer="general": answer,
    ],
)
def test_any_callable_may_have_the_general_form(registry, function):
    plugin = marked(torch.add, function)
    registry.register(plugin)
    assert registry.table().implementations(torch.add)[0].call is plugin.op
    assert call(registry, torch.add) == "general"


def test_methods_of_every_kind_register(registry):
    class Methods:
        @staticmethod
        @sharded_op(torch.sin)
        def inner(input):
            return "inner"

        @sharded_op(torch.cos)
        @classmethod
        def outer(cls, input):
            return "outer"

        @property
        def costly(self):
            raise AssertionError("registration ran a property")

    registry.register(Methods())
    assert (call(registry, torch.sin, 0), call(registry, torch.cos, 0)) == ("inner", "outer")


def test_the_decorator_without_an_op_is_refused(registry):
    @sharded_op
    def linear(input, weight, bias=None): ...

    with pytest.raises(PluginError, match=r"write @sharded_op\(the_op\)"):
        registry.register(SimpleNamespace(linear=linear))


def test_two_functions_for_one_op_in_one_plugin_are_refused(registry):
    plugin = SimpleNamespace(a=answering(1, torch.add).op, b=answering(2, torch.Tensor.add).op)
    with pytest.raises(PluginError, match=r"already implements torch\.add"):
        registry.register(plugin)


def _raises():
    raise KeyError("no such table")


@pytest.mark.parametrize(
    ("name", "hook", "options", "message"),
    [
        ("shardplug_transport", lambda: None, {}, r"expects signature \(group\)"),
        ("shardplug_transport", lambda grp=None: None, {}, "expects signature"),
        ("shardplug_transport", lambda *, group: None, {}, "expects signature"),
        ("shardplug_transport", lambda group: None, {"tryfirst": True}, "order never decides"),
        ("shardplug_ops", lambda: [general], {}, "did not mark it"),
        ("shardplug_ops", lambda: 3, {}, "must yield"),
        ("shardplug_ops", _raises, {}, "raised KeyError"),
        ("shardplug_fallback", lambda: general, {}, r"expects signature \(func, args"),
        ("shardplug_status", lambda: "", None, "@hookimpl"),
    ],
)
def test_bad_hooks_are_refused(registry, name, hook, options, message):
    hook = hook if options is None else hookimpl(**options)(hook)
    with pytest.raises(PluginError, match=message):
        registry.register(SimpleNamespace(**{name: hook}))


def test_a_hook_that_is_not_a_function_is_not_skipped_in_silence(registry):
    hook = hookimpl(functools.partial(lambda: []))
    with pytest.raises(PluginError, match="must be a function"):
        registry.register(SimpleNamespace(shardplug_ops=hook))


def test_an_optional_hook_may_be_unknown(registry):
    plugin = answering(1, torch.add)
    plugin.shardplug_future = hookimpl(optionalhook=True)(lambda: None)
    registry.register(plugin)
    assert call(registry, torch.add) == 1


@pytest.mark.parametrize("plugin", [None, "shardplug_ops", [general], general])
def test_what_cannot_be_a_plugin_is_refused(registry, plugin):
    with pytest.raises(TypeError):
        registry.register(plugin)
