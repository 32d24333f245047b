"""`verify` catches wrong plugins, one fault each, and says where."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from tests.sharding.helpers import split
from tests.verify.helpers import leaf, next_line, on_shards, plug, scaled_gradient
from torch.utils.checkpoint import checkpoint

import shardplug
from shardplug import PartialTensor, call_next, verify
from shardplug.errors import VerificationError

pytestmark = pytest.mark.ranks(2)


def caught(program):
    with pytest.raises(VerificationError) as error, verify():
        program()
    return str(error.value)


def test_the_error_says_what_where_and_by_how_much():
    plug(torch.tanh, on_shards(lambda x: x.tanh() * (1.01 if dist.get_rank() == 1 else 1)))
    x = split(torch.ones(4, 3), 1)
    with pytest.raises(VerificationError) as error, verify() as report:
        x = x * 2
        line = next_line()
        torch.tanh(x)
        pytest.fail("it went on")
    for part in (
        "torch.tanh differs from dense torch in the forward pass",
        f"at {line}\n      torch.tanh(x)",
        "served by the plugin 'wrong' (",
        "helpers.py:",
        "operands: [4, 3] dim 1",
        "On rank 1, the result is off by up to 0.00964 (1%), in 4 of 4 elements: at [0, 2]",
    ):
        assert part in str(error.value)
    assert (report.forward, report.error) == (1, error.value)
    assert shardplug.full_tensor(x).sum() == 24  # the group is still usable


TANH = {
    "is off by": on_shards(lambda x: x.tanh() * 1.001),
    "is off by up to inf": on_shards(lambda x: x.tanh() * torch.nan),
    "has the dtype torch.float64": on_shards(lambda x: x.tanh().double()),
    "has the shape": lambda x: call_next(x)[1:],
    "it returns result[0], result[1], and dense returns result": lambda x: (x, x),
    "does not require a gradient": lambda x: call_next(x).detach(),
    "operand 0 after the call is off": lambda x: (call_next(x), x.data.zero_())[0],
    "random generator": lambda x: (call_next(x), torch.rand(()))[0],
}


@pytest.mark.parametrize("flaw", TANH)
def test_wrong_results(flaw):
    plug(torch.tanh, TANH[flaw])
    assert flaw in caught(lambda: leaf(4, 3).tanh())


@pytest.mark.parametrize(
    ("dtype", "factor"),
    [(torch.float64, 1 + 1e-8), (torch.float32, 1.001), (torch.half, 1.02), (torch.bfloat16, 1.15)],
)
def test_the_smallest_errors_that_the_manual_promises_to_find(dtype, factor):
    plug(F.linear, lambda x, w: call_next(x, w) * factor)
    x, w = leaf(8, 512, dim=1, dtype=dtype), leaf(8, 512, dim=1, dtype=dtype)
    assert "results: [8, 8]" in caught(lambda: F.linear(x, w))


def test_a_mask_does_not_hide_the_small_values_beside_it():
    plug(torch.add, lambda x, mask: call_next(x * 1.01, mask))
    mask = torch.full((6, 6), torch.finfo().min).triu(1)
    assert "(1%)" in caught(lambda: leaf(6, 6) + mask)


def test_a_bias_that_every_rank_adds():
    def linear(x, w, bias):
        return PartialTensor.from_local(F.linear(x.local_tensor(), w.local_tensor(), bias))

    plug(F.linear, linear)
    x, w = split(torch.ones(1, 4), 1), split(torch.ones(2, 4), 1)
    message = caught(lambda: F.linear(x, w, torch.full((2,), 100.0)))
    assert "results: [1, 2] partial" in message
    assert "it is 204, and dense gives 104" in message


WRITES = {
    "in place": (torch.Tensor.mul_, lambda x, y: call_next(x, y * 1.01), lambda x: x.mul_(2)),
    "not written": (torch.Tensor.mul_, lambda x, y: x * y, lambda x: x.mul_(2)),
    "setitem": (torch.Tensor.__setitem__, lambda *_: None, lambda x: x.__setitem__(0, 1)),
    "out": (torch.exp, torch.sin, lambda x: torch.exp(x, out=torch.empty_like(x))),
    "foreach": (
        torch._foreach_add_,
        lambda xs, y: call_next(xs[:1], y) and xs,
        lambda x: torch._foreach_add_([x, x + 1], 1),
    ),
    "number": (torch.Tensor.tolist, lambda x: call_next(x + 1), lambda x: x.tolist()),
    "indices": (torch.argmax, lambda x, dim: x.argmin(dim), lambda x: x.argmax(0)),
    "repeated indices": (
        torch.topk,
        lambda x, k: (call_next(x, k)[0], call_next(x, k)[1] * 0),
        lambda x: torch.ones_like(x).topk(2),
    ),
    "dropout": (torch.dropout, lambda x, p, train: call_next(x, p / 2, train), F.dropout),
}


@pytest.mark.parametrize("name", WRITES)
def test_other_kinds_of_call(name):
    op, wrong, program = WRITES[name]
    plug(op, wrong)
    assert "the plugin 'wrong'" in caught(lambda: program(split(torch.randn(4, 3))))


def test_a_write_that_autograd_does_not_see():
    def hidden(op):
        return lambda x, y: (op(x.local_tensor().data, y), x)[1]

    plug(torch.Tensor.add_, hidden(torch.Tensor.add_))
    with verify():
        (leaf(4) * 1).add_(2)  # its gradient is right all the same
    assert "no record" in caught(lambda: (leaf(4) * 1).add_(torch.ones((), requires_grad=True)))
    shardplug.unregister_plugin("wrong")
    plug(torch.Tensor.mul_, hidden(torch.Tensor.mul_))
    assert "no record" in caught(lambda: (leaf(4) * 1).mul_(2))


def test_a_call_that_dense_torch_refuses():
    plug(torch.mean, lambda x: x.sum() / x.numel())
    message = caught(lambda: split(torch.arange(4)).mean())
    assert "it succeeds, and the dense op raises RuntimeError" in message


def plain(x):
    return x.tanh()


RUNS = {
    "backward": lambda x: plain(x).sum().backward(),
    "tiny gradients": lambda x: (plain(x).mean() * 1e-9).backward(),
    "grad": lambda x: torch.autograd.grad(plain(x * 2).sum(), x),
    "checkpoint": lambda x: checkpoint(plain, x, use_reentrant=False).sum().backward(),
    "reentrant": lambda x: checkpoint(plain, x, use_reentrant=True).sum().backward(),
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("run", RUNS)
def test_a_wrong_gradient_is_blamed_on_the_forward_line(run):
    plug(torch.tanh, on_shards(lambda x: scaled_gradient(x, 1.01).tanh()))
    message = caught(lambda: RUNS[run](leaf(4, 3)))
    assert "in the backward pass" in message
    assert f"test_differences.py:{plain.__code__.co_firstlineno + 1}\n" in message
    assert "On rank 0 (and on rank 1), the gradient of operand 0 is off" in message


@pytest.mark.parametrize("use", [lambda x: x, torch.Tensor.detach], ids=["unsummed", "missing"])
def test_the_gradient_of_a_plain_operand(use):
    plug(torch.mul, lambda x, y: on_shards(lambda local: local * use(y))(x))
    scale = torch.randn(3, requires_grad=True)
    assert "gradient of operand 1" in caught(lambda: (leaf(4, 3) * scale).sum().backward())


def test_a_backward_function_that_a_later_call_spoils():
    """Trying each call by itself would not find this."""

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            Square.saved = x.detach()
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return 2 * Square.saved * grad

    plug(torch.square, on_shards(Square.apply))
    with verify():
        leaf(4).square().sum().backward()
    assert "backward pass" in caught(lambda: leaf(4).square().square().sum().backward())


def test_a_library_line_is_shown_below_the_users():
    library = {"__name__": "models"}
    exec(compile("def act(x): return x.tanh()", "/site-packages/models.py", "exec"), library)
    plug(torch.tanh, torch.sin)
    line = next_line()
    message = caught(lambda: library["act"](leaf(4)))
    assert message.index(f"at {line}\n") < message.index("in /site-packages/models.py:1")


def test_an_error_that_the_program_swallows_is_raised_again():
    plug(torch.tanh, torch.sin)

    def program():
        with pytest.raises(VerificationError):
            leaf(4).tanh()
        raise SystemExit(0)

    assert "torch.Tensor.tanh" in caught(program)


def test_the_manuals_example():
    page = (Path(__file__).parents[2] / "docs" / "verifying.md").read_text()
    right, wrong = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    names = {"__name__": "example"}
    exec(right, names)
    assert f"{names['report']}\n" in page
    with pytest.raises(VerificationError) as error:
        exec(wrong, names)
    first, *_, last = str(error.value).splitlines()
    assert first in page and last in page
