"""Registration refuses targets and rules that could never run or never be right."""

import functools
import math
import operator
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tests.plugins.fakes import answering
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function, wrap_torch_function

import shardplug
from shardplug import ShardedTensor, rules, sharded_op
from shardplug._plugins import targets
from shardplug.errors import PluginError


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x


def plain(x):
    return F.relu(x)


def dispatch_for(func, x):
    return handle_torch_function(func, (x,), x) if has_torch_function((x,)) else x


def through_a_helper(x):
    return dispatch_for(through_a_helper, x)


def overridable(func):
    return functools.wraps(func)(lambda x: dispatch_for(func, x))


@overridable
def decorated(x): ...


class Dispatching:
    def __call__(self, x):
        return dispatch_for(self, x)


@torch.library.custom_op("rule_faults::no_tensor", mutates_args=())
def no_tensor(count: int) -> Tensor: ...


@torch.library.custom_op("rule_faults::packed", mutates_args=())
def packed(x: Tensor, weight: Tensor, group: int, alpha: float) -> Tensor: ...


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (Double.apply, "does not dispatch an autograd.Function"),
        (plain, "never calls __torch_function__"),
        (lambda x: x, "never calls"),
        (functools.partial(torch.add, alpha=2), "never calls"),
        (math.sqrt, "never calls"),
        (operator.add, "never calls"),
        (np.add, "never calls"),
        (torch.nn.init.xavier_uniform_, "never calls"),
        (torch.ones(1).add, "Give torch.Tensor.add"),
        (torch.zeros, "takes no tensor"),
        (torch.tensor, "takes no tensor"),
        (no_tensor, "takes no tensor"),
        (Tensor.shape, "answers this itself"),
    ],
)
def test_a_target_that_dispatch_cannot_reach(registry, op, message):
    with pytest.raises(PluginError, match=message):
        registry.register(answering(0, op))


@pytest.mark.ranks(1)
def test_python_functions_that_do_dispatch_are_served():
    x = shardplug.ones(shardplug.ChunkShardingSpec(0, [0]), 1, 2, 2)
    wrapped, instance = wrap_torch_function(lambda x: (x,))(plain), Dispatching()
    for op in (through_a_helper, wrapped, instance, decorated.__wrapped__):
        shardplug.register_plugin(answering("served", op))
    assert [op(x) for op in (through_a_helper, wrapped, instance, decorated)] == ["served"] * 4


def test_all_that_torch_lets_a_subclass_override_is_accepted():
    ops = (op for each in torch.overrides.get_overridable_functions().values() for op in each)
    refused = {op.__name__ for op in ops if targets.is_op(op) and targets.why_unreachable(op)}
    assert refused == {"dim", "size"}
    assert vars(ShardedTensor).keys() >= set(targets.NEVER_DISPATCHED)


def test_an_op_that_this_torch_has_removed_is_accepted(registry):
    with pytest.raises(RuntimeError, match="is now removed"):
        torch.eig(torch.eye(2))
    registry.register(answering(0, torch.eig))
    assert registry.table().implementations(torch.eig)


def test_a_bare_decorator(registry):
    @sharded_op
    def sin(input): ...

    for plugin in (sin, SimpleNamespace(sin=sin), SimpleNamespace(renamed=sin)):
        with pytest.raises(PluginError, match=r"sin: write @sharded_op\(the_op\)"):
            registry.register(plugin)
    registry.register(SimpleNamespace(decorator_for_later=sharded_op(torch.sin)))


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (rules.einsum(torch.mm, "ab,cd->zz"), "'z' is in no operand"),
        (rules.einsum(torch.mm, "ij,jk->iz"), "'z' is in no operand, and 'j' would be summed"),
        (rules.einsum(torch.mm, "ij,jk->ii"), "'i' is in a result twice"),
        (rules.einsum(torch.dot, "i,i,i,i->"), "4 operands"),
        (rules.einsum(torch.mm, "ij,jk->ik", whole="z"), "whole has the letter 'z'"),
        (rules.einsum(packed, "bi,o(i/grop)->bo"), "no parameter 'grop'"),
        (rules.einsum(packed, "bi,o(i/alpha)->bo"), "'alpha' is a float"),
        (rules.einsum(packed, "b(i/2),o(i/?)->bo"), "bare letter"),
        (rules.einsum(packed, "bi,oi->b(o/?)"), "two operands"),
        (rules.einsum(packed, "bi,oi->bo", added="alpha"), "added must name a tensor"),
        (rules.along(torch.cumsum, "dmi"), "no parameter 'dmi'. It has input, dim"),
        (rules.along(torch.cumsum, "input"), "'input' is a Tensor"),
        (rules.along(packed), "no parameter 'dim'"),
        (rules.batched(torch.det, -1), "core must be"),
        (rules.batched(torch.det, "2"), "core must be"),
        (rules.labelled(F.linear, lambda input: 0), r"describe must take .*\(input, weight, bias"),
        (rules.labelled(F.linear, lambda a, b, c, d: 0), "describe must take"),
        (rules.labelled(F.linear, lambda weight, input: 0), "describe must take"),
        (rules.labelled(F.linear, lambda a, b, *, scale: 0), "describe must take"),
        (rules.labelled(torch.addmm, lambda types, args, kwargs, process_group: 0), "describe"),
        (rules.labelled(torch.cdist, lambda: 0), "describe must take"),
        (rules.labelled(torch.mm, "ij,jk->ik"), "describe must be a function"),
        (rules.labelled(torch.mm, lambda a, b: 0, local=lambda a: 0), "local must take"),
        (rules.labelled(torch.mm, lambda a, b: 0, otherwise=lambda a: 0), "otherwise must take"),
        (rules.view(torch.transpose, lambda input: 0), "plan must take"),
    ],
)
def test_a_faulty_rule(registry, rule, message):
    with pytest.raises(PluginError, match=rf"{__file__}:\d+: rule, for .*{message}"):
        registry.register(rule)


@pytest.mark.parametrize(
    "rule",
    [
        rules.einsum(F.one_hot, "...->...c"),
        rules.einsum(torch.diag_embed, "...i->...ii"),
        rules.einsum(packed, "bi,oi->boz", whole="z"),
        rules.einsum(torch.linalg.multi_dot, "ij,jk,kl,lm->im", whole="jkl"),
        rules.along(torch.fft.fftn),
        rules.along(F.softmax),
        rules.labelled(F.linear, lambda x, w, b=None: 0),
        rules.labelled(F.linear, lambda input, weight: 0),
        rules.labelled(torch.max, lambda input, dim, keepdim=False: 0),
        rules.labelled(torch.cdist, lambda x1, x2, *rest, **options: 0),
        rules.labelled(torch.einsum, lambda equation, a, b: 0),
        rules.labelled(Tensor.where, lambda input, condition, other: 0),
        rules.view(Tensor.view, lambda input, rows, columns: 0),
    ],
)
def test_an_unusual_rule_that_can_be_right(registry, rule):
    registry.register(rule)
    assert len(registry.table().all_implementations) == 1


@pytest.mark.parametrize("equation", ["ij,jk", "i1->i", "i->i->i", "(i/0)->i", "(i+1)->i", "(i->i"])
def test_an_equation_that_cannot_be_read(equation):
    with pytest.raises(ValueError, match="bad equation"):
        rules.einsum(torch.mm, equation)
