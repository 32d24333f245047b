import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import shardplug
from shardplug import ChunkShardingSpec, full_tensor, shard_tensor
from shardplug.testing import assert_collectives, assert_equals_dense

ROWS = ChunkShardingSpec(0, [0, 1])


class Softmax(torch.autograd.Function):
    """Its backward sums over a saved output, which a local shard would get wrong."""

    @staticmethod
    def forward(ctx, x):
        out = x.softmax(0)
        ctx.save_for_backward(out)
        return out, x * 2

    @staticmethod
    def backward(ctx, grad, other):
        (out,) = ctx.saved_tensors
        return out * (grad - (grad * out).sum(0)) + 2 * other.clone().copy_(other)


class Linear(torch.autograd.Function):
    """Its gradients come out partial, or cut otherwise than its inputs."""

    @staticmethod
    def forward(x, weight):
        return x @ weight.t()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.t() @ x


def hooked(x, w):
    y = F.linear(x, w)
    y.register_hook(lambda grad: grad / grad.norm())
    return y


def module_hooked(x, w):
    module = torch.nn.Softmax(0)
    module.register_full_backward_hook(lambda _, into, out: (into[0] * out[0].sum(),))
    return module(F.linear(x, w))


def block(x, w):
    return F.dropout(F.linear(x, w).softmax(-1), 0.2) @ w


def saved_elsewhere(x, w):
    with torch.autograd.graph.save_on_cpu():
        return block(x, w)


def penalty(x, w):
    return torch.autograd.grad((F.linear(x, w).sin() @ w).pow(2).sum(), (x, w), create_graph=True)


@pytest.mark.ranks(1, 2, 4)
@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: Softmax.apply(F.linear(x, w))[0],
        Linear.apply,
        hooked,
        module_hooked,
        lambda x, w: checkpoint(block, x, w, use_reentrant=False),
        lambda x, w: checkpoint(block, x, w.detach(), use_reentrant=False),
        saved_elsewhere,
        penalty,
    ],
)
def test_user_code_sees_whole_gradients(function):
    assert_equals_dense(function, torch.randn(3, 4).double(), torch.randn(5, 4).double(), limit=25)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_runs_its_collectives(reentrant):
    def gradients(x, w):
        x, w = (t.detach().requires_grad_() for t in (x, w))
        y = checkpoint(block, x, w, use_reentrant=reentrant)
        y.backward(torch.arange(12.0).view(3, 4))
        return x.grad, w.grad

    assert_equals_dense(gradients, torch.randn(3, 4), torch.randn(5, 4), limit=25)


@pytest.mark.ranks(2)
def test_known_values():
    x = shard_tensor(torch.tensor([1.0, 2, 3, 4], requires_grad=True), ROWS)
    y = checkpoint(lambda x: x * x.sum(), x, use_reentrant=False)
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [20] * 4
    seen, five = [], shardplug.ones(ROWS, 5, requires_grad=True)
    five.register_hook(lambda grad: seen.append(grad.sum().item()))
    five.sum().backward()
    assert seen == [5]


@pytest.mark.ranks(2)
def test_gradients_can_be_kept_set_and_asked_for():
    x, unused = (shardplug.ones(ROWS, 3, 2, requires_grad=True) for _ in range(2))
    y = x.t() * 2
    y.retain_grad()
    x.grad = torch.full((3, 2), 10.0)
    y[1, 2].backward(inputs=[x, y], retain_graph=True)
    assert y.grad.view(-1).tolist() == [0, 0, 0, 0, 0, 1]
    assert x.grad.tolist() == [[10, 10], [10, 10], [10, 12]]
    (zeros,) = torch.autograd.grad(y.sum(), [unused], materialize_grads=True)
    assert zeros.tolist() == [[0, 0]] * 3
    with pytest.raises(RuntimeError, match="scalar outputs"):
        y.backward()


@pytest.mark.ranks(2)
def test_a_shared_input_takes_one_all_reduce_and_never_goes_stale():
    x, w = torch.ones(3, 4, requires_grad=True), shardplug.ones(ROWS, 2, 4)
    for step in range(3):
        F.linear(x, w)  # a forward pass that no backward pass follows
        x.data = x.data + 1
        loss = sum(F.linear(x, w * k) for k in (1, 2, 3)).sum()
        with assert_collectives(all_reduce=1):
            (grad,) = torch.autograd.grad(loss, x)
        assert (loss, grad[0, 0]) == (144 * (step + 2), 12)


@pytest.mark.ranks(2)
def test_an_input_that_is_written_between_two_uses():
    def twice(x, w):
        h = x * 1
        first = F.linear(h, w.detach())
        return first + F.linear(h.exp_(), w)

    assert_equals_dense(twice, torch.randn(3, 4), torch.randn(5, 4))


@pytest.mark.ranks(2)
def test_second_derivatives_pass_through_an_empty_view_whose_base_was_written():
    x = shard_tensor(torch.ones(2, 3), ChunkShardingSpec(0, [1])).requires_grad_()
    shift, base = torch.ones(3, requires_grad=True), x * 1
    view = base.t()
    base.add_(shift)
    (first,) = torch.autograd.grad(view.pow(3).sum(), x, create_graph=True)
    assert torch.autograd.grad(first.sum(), shift)[0].tolist() == [24] * 3


@pytest.mark.ranks(2)
def test_work_in_another_group_does_not_part_the_ranks_graphs():
    x, w = torch.ones(4, requires_grad=True), shardplug.ones(ROWS, 2, 4)
    alone = torch.distributed.new_group([0])
    first = F.linear(x, w)
    if torch.distributed.get_rank() == 0:
        own = shardplug.ones(ChunkShardingSpec(0, [0]), 2, 4, process_group=alone)
        for _ in range(100):
            F.linear(torch.ones(4, requires_grad=True), own)
    loss = (first + F.linear(x, w * 2)).sum()
    with assert_collectives(all_reduce=1):
        loss.backward()
    assert x.grad.tolist() == [6] * 4


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def written_later(x):
    with torch.no_grad():
        results = x.max(), x.var(0), x.norm()
    return [result.mul_(x.sum()) for result in results]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: [y.detach_() for y in (x.clone(), x.double(), torch.cat([x, x]), x.amax(0))],
        lambda x: Doubled.apply(x.clone()) + Doubled.apply(x.t().clone()).t(),
        written_later,
    ],
)
def test_a_new_tensor_is_allowed_what_a_view_is_not(function):
    assert_equals_dense(function, torch.randn(3, 4), limit=8)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kept", ["mm", "mm mul clone sum new_empty_strided allreduce_"])
def test_selective_checkpointing_keeps_terms_and_not_their_sums(kept):
    def policy(context, op, *args, **kwargs):
        saved = op.__name__.partition(".")[0] in kept.split()
        return CheckpointPolicy.MUST_SAVE if saved else CheckpointPolicy.PREFER_RECOMPUTE

    def sums(x, w):
        return (x @ w.t()).sin() * (x @ w.t() * 2).cos() * w.sum().sin()

    def selective(x, w):
        contexts = create_selective_checkpoint_contexts(policy)
        return checkpoint(sums, x, w, use_reentrant=False, context_fn=lambda: contexts)

    specs = [[ChunkShardingSpec(1, [0, 1])] * 2, [None, ChunkShardingSpec(1, [0])]]
    assert_equals_dense(selective, *torch.randn(2, 3, 4).double(), specs=specs)


@pytest.mark.ranks(2)
def test_the_end_of_a_recomputation_is_no_fault():
    x = shardplug.randn(ROWS, 3, requires_grad=True)
    group = shardplug.group_of()
    faults = group.position[1]
    checkpoint(lambda x: x.sin().cos(), x, use_reentrant=False).sum().backward()
    assert group.position[1] == faults
    dense = full_tensor(x).detach()
    torch.testing.assert_close(full_tensor(x.grad), -dense.sin().sin() * dense.cos())


@pytest.mark.ranks(2)
def test_ranks_that_stop_recomputing_at_different_collectives_raise():
    group = shardplug.group_of(torch.distributed.new_group())  # it will be broken
    x = shardplug.randn(ROWS, 3, requires_grad=True, process_group=group)

    def function(x):
        whole = full_tensor(y := x.sin())
        return y.cos().local_tensor() if group.rank else whole

    loss = checkpoint(function, x, use_reentrant=False).sum()
    with pytest.raises(shardplug.errors.CollectiveError):
        loss.backward()


@pytest.mark.ranks(2)
def test_selective_checkpointing_does_not_keep_what_a_first_call_works_out():
    def body(x):
        return x.t().reshape(-1).sin().view(23, 2, 7).sum(1).cos()

    def selective(x):
        contexts = create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.MUST_SAVE)
        return checkpoint(body, x, use_reentrant=False, context_fn=lambda: contexts)

    assert_equals_dense(selective, torch.randn(14, 23), specs=[[ChunkShardingSpec(1, [0, 1])]])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("through", ["seed", "hook", "hook's result", "module hook"])
def test_accumulation_leaves_alone_the_gradients_that_the_user_holds(through):
    x, held = shardplug.ones(ROWS, 3, requires_grad=True), [shardplug.ones(ROWS, 3)]
    module = torch.nn.Tanh() if through == "module hook" else torch.nn.Identity()
    if through == "hook":
        x.register_hook(held.append)
    elif through == "hook's result":
        x.register_hook(lambda grad: held[0])
    elif through == "module hook":
        module.register_full_backward_hook(lambda *_: (held[0],))
    for _ in range(3):
        module(x).backward(held[0])
    assert x.grad.tolist() == [3] * 3
    assert torch.cat(held).eq(1).all()


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", [Passing, lambda: torch.device("cpu")])
@pytest.mark.parametrize("function", [block, hooked, Linear.apply])
def test_a_backward_pass_under_a_mode(mode, function):
    def gradients(x, w):
        with mode():
            return torch.autograd.grad(function(x, w).sin().sum(), (x, w))

    assert_equals_dense(gradients, *torch.randn(2, 4, 4).double(), limit=8)


@pytest.mark.ranks(3)
def test_a_checkpoint_inside_another_gets_sharded_inputs():
    def inner(x):
        return checkpoint(lambda y: y * y.sum(), x.sin(), use_reentrant=False)

    assert_equals_dense(lambda x: checkpoint(inner, x, use_reentrant=False), torch.randn(5))


@pytest.mark.ranks(2)
def test_a_reentrant_checkpoint_under_saved_tensor_hooks_passes_gradients_on():
    dense = torch.arange(10.0).view(5, 2).sin().requires_grad_()
    for x in (dense, sharded := shard_tensor(dense, ROWS)):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda y: y):
            out = checkpoint(lambda y: y.softmax(0), x.exp(), use_reentrant=True)
        out.square().sum().backward()
    torch.testing.assert_close(shardplug.full_tensor(sharded.grad), dense.grad)
