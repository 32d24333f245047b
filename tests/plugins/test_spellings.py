"""One registration serves every spelling, and sees arguments that it can use."""

import operator

import pytest
import torch
import torch.nn.functional as F
from tests.plugins.fakes import answering, call
from torch import Tensor

from shardplug import op_name, sharded_op
from shardplug._plugins.spellings import spellings


@torch.library.custom_op("shardplug_tests::scale_", mutates_args=["y"])
def scale_(y: Tensor, *, by: float = 2.0) -> None:
    y.mul_(by)


def through(registry, expression, value):
    """What the registry's first implementation makes of `expression(value)`."""

    class Probe(Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                return call(registry, func, *args, **kwargs or {})

    result = expression(value.clone().as_subclass(Probe))
    with torch._C.DisableTorchFunctionSubclass():
        return result.as_subclass(Tensor) if type(result) is Probe else result


def dense(op):
    return sharded_op(op)(lambda types, args, kwargs, process_group: op(*args, **kwargs))


OPERATORS = {
    **{name: name for name in ("add", "sub", "mul", "pow", "matmul")},
    **{name: name for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{"truediv": "div", "floordiv": "floor_divide", "mod": "remainder"},
    **{"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"},
    **{"lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift"},
}


@pytest.mark.parametrize(("symbol", "name"), OPERATORS.items())
def test_operators_are_spellings_of_their_ops(registry, symbol, name):
    x, y = torch.tensor([[7, -3], [2, 5]]), torch.tensor([[1, 2], [3, 5]])
    x = x.double() if name == "div" else x
    registry.register(dense(getattr(torch, name)))
    expressions = [lambda x: getattr(operator, f"__{symbol}__")(x, y)]
    if hasattr(Tensor, f"__i{symbol}__"):
        registry.register(dense(getattr(Tensor, f"{name}_")))
        expressions.append(lambda x: getattr(operator, f"__i{symbol}__")(x, y))
    for expression in expressions:
        assert torch.equal(through(registry, expression, x), expression(x.clone()))
    assert spellings(getattr(Tensor, f"__{symbol}__"))[0] is getattr(torch, name)


@pytest.mark.parametrize(
    ("op", "expression"),
    [
        (torch.neg, lambda x: -x),
        (torch.positive, lambda x: +x),
        (torch.abs, abs),
        (torch.bitwise_not, lambda x: ~x),
        (torch.add, lambda x: 2 + x),
        (torch.mul, lambda x: 2 * x),
        (torch.bitwise_and, lambda x: 6 & x),
        (Tensor.__rsub__, lambda x: 2 - x),
        (torch.permute, lambda x: x.permute(2, 0, 1)),
        (torch.permute, lambda x: x.permute([2, 0, 1])),
        (torch.permute, lambda x: x.permute(dims=(2, 0, 1))),
        (torch.reshape, lambda x: x.reshape(2, -1)),
        (torch.reshape, lambda x: x.reshape(6)),
        (torch.reshape, lambda x: x.reshape(torch.Size([3, 2]))),
        (torch.flip, lambda x: x.flip(1)),
        (torch.flip, lambda x: x.flip(1, 2)),
        (torch.tile, lambda x: x.tile(2, 2)),
        (torch.broadcast_to, lambda x: x.broadcast_to(4, 2, 3)),
        (torch.squeeze, lambda x: x.squeeze()),
        (torch.squeeze, lambda x: x.squeeze(0)),
        (torch.squeeze, lambda x: x.squeeze(0, 1)),
        (torch.count_nonzero, lambda x: x.count_nonzero(0, 1)),
        (torch.dsplit, lambda x: x.dsplit(3)),
        (torch.dsplit, lambda x: x.dsplit(1, 2)),
        (torch.split, lambda x: x.split(split_size=2, dim=2)),
        (torch.unflatten, lambda x: x.unflatten(dim=2, sizes=(3, 1))),
        (torch.unique, lambda x: x.unique(return_counts=True)),
    ],
)
def test_the_implementation_sees_the_functions_form(registry, op, expression):
    x = torch.arange(-2, 4).view(1, 2, 3)
    registry.register(dense(op))
    torch.testing.assert_close(through(registry, expression, x), expression(x), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("op", "other"),
    [
        (torch.where, Tensor.where),
        (torch.polygamma, Tensor.polygamma),
        (torch.sub, Tensor.__rsub__),
        (torch.pow, Tensor.__rpow__),
        (torch.matmul, Tensor.__rmatmul__),
        (torch.add, Tensor.add_),
        (torch.softmax, F.softmax),
    ],
)
def test_lookalikes_with_other_parameters_are_other_ops(op, other):
    assert other not in spellings(op)
    assert op not in spellings(other)


def test_each_method_that_shares_a_function_takes_its_tensor_first():
    # Finds the next `where` when torch adds one.
    methods = [name for name in dir(Tensor) if name in vars(torch) and not name.startswith("_")]
    shared = [name for name in methods if getattr(Tensor, name) in spellings(vars(torch)[name])]
    assert len(shared) > 350
    for name in shared:
        for schema in torch._C._jit_get_schemas_for_operator(f"aten::{name}"):
            assert "self" not in [argument.name for argument in schema.arguments[1:]], schema


def test_properties(registry):
    registry.register(sharded_op(Tensor.T)(lambda input: "transposed"))
    assert through(registry, lambda x: x.T, torch.ones(2, 2)) == "transposed"


@pytest.mark.parametrize("spelling", range(3))
def test_a_custom_op_has_three_spellings(registry, spelling):
    forms = scale_, torch.ops.shardplug_tests.scale_, torch.ops.shardplug_tests.scale_.default
    registry.register(sharded_op(forms[spelling])(lambda y, *, by=2.0: by))
    for form in forms:
        assert through(registry, lambda x, form=form: form(x, by=3.0), torch.ones(1)) == 3.0
        assert op_name(form) == "torch.ops.shardplug_tests.scale_"


def test_a_method_and_its_function_are_one_entry(registry):
    registry.register(answering(1, Tensor.__add__))
    assert call(registry, torch.add) == 1


@pytest.mark.parametrize(
    "name",
    [
        "torch.nn.functional.linear",
        "torch.nn.functional.conv2d",
        "torch.nn.functional.logsigmoid",
        "torch.nn.functional.max_pool2d",
        "torch.nn.init.uniform_",
        "torch.mm",
        "torch.einsum",
        "torch._foreach_add_",
        "torch.linalg.norm",
        "torch.fft.fft",
        "torch.special.expit",
        "torch.Tensor.neg",
        "torch.Tensor.view",
        "torch.Tensor.__getitem__",
        "torch.Tensor.__pow__",
        "torch.Tensor.T",
        "torch.Tensor.data.__set__",
        "torch.autograd.grad",
        "torch.ops.aten.add",
        "torch.ops.aten.add.Tensor",
    ],
)
def test_op_name(name):
    assert op_name(operator.attrgetter(name.removeprefix("torch."))(torch)) == name


def test_the_second_form_takes_arguments_however_they_are_passed(registry):
    registry.register(sharded_op(torch.add)(lambda self, other, *, alpha=1: (self, other, alpha)))
    assert call(registry, torch.add, 1, 2) == (1, 2, 1)
    assert call(registry, torch.add, input=1, other=2, alpha=3) == (1, 2, 3)
    registry.register(sharded_op(torch.sin)(lambda input, *, out=None: input))
    assert call(registry, Tensor.sin, 4) == 4
    registry.register(
        sharded_op(Tensor.uniform_)(lambda self, from_=0, to=1, *, generator=None: from_)
    )
    assert call(registry, Tensor.uniform_, 0, **{"from": 5}) == 5


def test_the_second_form_declines_calls_of_other_overloads(registry):
    x = torch.ones(2)
    registry.register(sharded_op(torch.max)(lambda input, dim, keepdim=False: dim))
    assert call(registry, torch.max, x, 0) == 0
    assert call(registry, torch.max, x, dim=0, keepdim=True) == 0
    for args, kwargs in [((x,), {}), ((x, x), {}), ((x,), {"other": x})]:
        assert call(registry, torch.max, *args, **kwargs) is NotImplemented
    std = sharded_op(torch.std)(lambda input, dim=None, *, correction=None, keepdim=False: dim)
    registry.register(std)
    assert call(registry, torch.std, x, 1) == 1
    assert call(registry, torch.std, x, True) is NotImplemented  # `unbiased`, not dim 1


def test_signature_states_what_torch_does_not(registry):
    registry.register(sharded_op(Tensor.tolist, signature=lambda self: ...)(lambda self: [self]))
    assert call(registry, Tensor.tolist, 1) == [1]


def test_a_custom_ops_own_out_is_a_parameter_like_any_other(registry):
    @torch.library.custom_op("shardplug_tests::into", mutates_args=["out"])
    def into(x: Tensor, out: Tensor | None = None) -> None: ...

    registry.register(sharded_op(into)(lambda x, out=None: out))
    assert call(registry, into, 1, 2) == call(registry, into, 1, out=2) == 2


def test_an_op_that_takes_any_number_of_tensors(registry):
    registry.register(sharded_op(torch.block_diag)(lambda *tensors: tensors))
    assert call(registry, torch.block_diag, 1, 2, 3) == (1, 2, 3)
