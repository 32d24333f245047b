"""A stranger's hand-written op compiles, or stays eager if a recording would differ from it."""

import ctypes
from types import SimpleNamespace

import pytest
import torch
from tests.compile.test_modules import assert_trains_alike, blocks, pytestmark  # noqa: F401

import shardplug
from shardplug import from_layout, layout_of
from shardplug.errors import FallbackWarning

SCALE = torch.tensor(1.0, dtype=torch.float64)


def normalize(x):
    """The dense op, for which the tests register implementations."""
    if torch.overrides.has_torch_function_unary(x):
        return torch.overrides.handle_torch_function(normalize, (x,), x)
    return x / x.square().sum(-1, keepdim=True)


torch.compiler.allow_in_graph(normalize)


def serving(implementation, **options):
    """A dense and a compiled block, in which `implementation(x, group)` serves `normalize`."""

    @shardplug.sharded_op(normalize)
    def served(types, args, kwargs, process_group):
        return implementation(args[0], shardplug.group_of(process_group))

    shardplug.register_plugin(SimpleNamespace(served=served), "normalizing")
    return blocks(lambda block, x: block.down(normalize(block.up(x))), **options)


def total(x, group):
    term = x.local_tensor().square().sum(-1, keepdim=True)
    return shardplug.replicated(shardplug.PartialTensor.from_local(term, group), group)


def by_layout(x, group):
    return from_layout(x.local_tensor() / total(x, group) * SCALE, layout_of(x))


def by_from_local(x, group):
    return shardplug.from_local(x.local_tensor() / total(x, group), 1, process_group=group)


def by_gathering(x, group):
    return shardplug.reshard(normalize(shardplug.full_tensor(x)), layout_of(x))


class Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx, local, group, seen):
        ctx.group, ctx.seen = group, seen
        ctx.save_for_backward(local, sums := group.all_reduce(local.square().sum(-1, keepdim=True)))
        return local / sums

    @staticmethod
    def backward(ctx, grad):
        local, sums = ctx.saved_tensors
        dots = ctx.group.all_reduce((grad * local).sum(-1, keepdim=True))
        return grad / sums - 2 * local * ctx.seen(dots) / sums**2, None, None


def by_a_function(x, group, seen=lambda dots: dots):
    return from_layout(Normalize.apply(x.local_tensor(), group, seen), layout_of(x))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("implementation", [by_layout, by_from_local, by_gathering, by_a_function])
def test_it_compiles_whole_and_its_python_runs_once(implementation):
    calls = []

    def counted(x, group):
        calls.append(None)
        return implementation(x, group)

    assert_trains_alike(*serving(counted, fullgraph=True))
    assert len(calls) == 1


@pytest.mark.ranks(2)
def test_a_tensor_that_it_holds_is_read_at_each_call():
    dense, sharded = serving(by_layout, fullgraph=True)
    x = torch.randn(3, 4).double()
    sharded(x)
    try:
        SCALE.fill_(0)
        torch.testing.assert_close(sharded(x), dense.down.bias.expand(3, 4))
    finally:
        SCALE.fill_(1)


def copied_by_address(x):
    out = torch.empty_like(x)
    with torch._C.DisableTorchFunction():  # as a kernel in C++ reads addresses
        ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes)
    return out


def with_a_generator(x):
    return x + torch.rand((), generator=torch.Generator()) * 0


def with_its_own_seed(x):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return x + torch.rand(()) * 0


HIDDEN = {
    "_local_scalar_dense": lambda x: torch.tensor([[value.item()] for value in x], dtype=x.dtype),
    "tolist": lambda x: torch.tensor(x.tolist(), dtype=x.dtype),
    "numpy": lambda x: torch.from_numpy(x.numpy().copy()),
    "in tensor": lambda x: torch.tensor([[value[0]] for value in x], dtype=x.dtype),
    "nonzero": lambda x: x[torch.ones(len(x)).nonzero()[:, 0]],
    "no torch.library op": copied_by_address,
    "a generator of its own": with_a_generator,
    "changes a random generator": with_its_own_seed,
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("why", HIDDEN)
def test_what_a_graph_cannot_hold_on_one_rank_keeps_all_eager(why, backward):
    def implementation(x, group):
        copy = HIDDEN[why] if group.rank else torch.clone
        if backward:
            return by_a_function(x, group, copy)
        sums = total(x, group)
        return from_layout(
            x.local_tensor() / (sums + copy(sums.detach()) - sums.detach()), layout_of(x)
        )

    with pytest.warns(FallbackWarning, match=why):
        assert_trains_alike(*serving(implementation))


@pytest.mark.ranks(2)
def test_a_parameter_that_it_holds_keeps_its_gradient():
    scale = torch.ones((), dtype=torch.float64, requires_grad=True)
    _, sharded = serving(lambda x, group: normalize(shardplug.full_tensor(x)) * scale)
    with pytest.warns(FallbackWarning, match="needs a gradient"):
        sharded(torch.ones(3, 4).double()).sum().backward()
    assert scale.grad is not None


@pytest.mark.ranks(2)
def test_a_compiler_that_fails_on_one_rank():
    def backend(graph, inputs):
        if shardplug.group_of().rank:
            raise RuntimeError("out of ink")
        return graph

    with pytest.warns(FallbackWarning, match="the compiler failed: out of ink"):
        assert_trains_alike(*serving(by_layout, backend=backend))
