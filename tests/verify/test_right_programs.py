"""`verify` passes right programs, leaves them as they were, and says what it left out."""

import copy
import gc
import io
import weakref
from contextlib import redirect_stderr

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from tests.sharding.helpers import split
from tests.verify.helpers import leaf, next_line, plug
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardplug
from shardplug import call_next, full_tensor, verify

pytestmark = pytest.mark.filterwarnings("ignore::shardplug.errors.FallbackWarning")


def backward(*results):
    sum((full_tensor(y) * torch.randn(y.shape)).sum().real for y in results).backward()


def cancelling(dtype):
    x = torch.cat([torch.rand(3, 3000) + 3, -torch.rand(3, 3000) - 3], 1).to(dtype)
    x = split(x.requires_grad_(), 1)
    backward(x.sum(1), x.mean(), F.linear(x, split(torch.ones(2, 6000, dtype=dtype), 1)))


def saturated():
    logits = split((torch.randn(4, 4) + 40 * torch.eye(4)).requires_grad_(), 1)
    backward(F.cross_entropy(logits, torch.arange(4)), logits.softmax(1), F.gelu(-logits / 8))
    for dtype in (torch.float, torch.bfloat16):
        backward(split((30 * torch.randn(500, 7, dtype=dtype)).requires_grad_(), 1).softmax(1))
    for _ in range(8):
        backward(split(torch.tensor([900.0, 0, 876, 5]).double().requires_grad_()).softmax(0))


def autocast():
    with torch.autocast("cpu"):
        y = F.linear(F.linear(torch.randn(5, 8, requires_grad=True), leaf(4, 8)), leaf(3, 4, dim=1))
    backward(y)


def written():
    x = leaf(4, 3) * 2
    x.mul_(leaf(4, 3, dim=1)).add_(1)
    x[1] = torch.randn(3, requires_grad=True)
    backward(x)
    with torch.no_grad():
        torch.add(x, 1, out=x.detach())
        x[1:] += 1


def random():
    source = torch.Generator().manual_seed(1)
    x = torch.empty_like(leaf(4, 3)).normal_(generator=source)
    backward(F.dropout(leaf(4, 3), 0.3) + torch.rand_like(x))


def some_inputs():
    x, w = torch.randn(2, 3, requires_grad=True), leaf(4, 3)
    loss = F.linear(x, w).sum() + F.linear(x, leaf(4, 3)).sum()
    torch.autograd.grad(loss, x, retain_graph=True)
    loss.backward(inputs=[w])


PROGRAMS = {
    **{f"cancelling {d}": lambda d=d: cancelling(d) for d in (torch.float, torch.bfloat16)},
    "saturated": saturated,
    "a long sum": lambda: backward(torch.linalg.vector_norm(leaf(1_000_000))),
    "autocast": autocast,
    "written": written,
    "random": random,
    "some inputs": some_inputs,
    "complex": lambda: backward(leaf(3, 4, dim=1, dtype=torch.cfloat) @ leaf(4, 2).cfloat()),
    "several results": lambda: backward(*torch.var_mean(leaf(4, 3), 0), leaf(4, 3).chunk(3, 1)[1]),
    "an operand twice": lambda: backward((x := leaf(4, 4)) @ x),
    "a pending operand": lambda: backward((leaf(4, 4, dim=1) @ leaf(4, 3)) * leaf(4, 3)),
    "sparse gradients": lambda: backward(
        F.embedding(torch.tensor([1, 1]), leaf(4, 3), sparse=True)
    ),
    "statistics": lambda: backward(nn.BatchNorm1d(3)(leaf(4, 3))),
    "the fallback": lambda: backward(torch.kron(leaf(4, 3), torch.ones(2, 2))),
    "a dropped argument": lambda: backward(
        F.l1_loss(leaf(4), torch.ones(4), weight=torch.arange(4.0))
    ),
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", PROGRAMS)
def test_no_false_alarm(name):
    with verify() as report:
        PROGRAMS[name]()
    assert report.forward and report.backward and not report.skipped


@pytest.mark.ranks(2)
def test_another_choice_among_ties():
    def last_first(x, k, dim):
        values, indices = call_next(x.flip(dim), k, dim)
        return values, x.size(dim) - 1 - indices

    plug(torch.topk, last_first)
    dense = torch.tensor([[1.0, 1, 1, 0], [2, 0, 2, 2]], requires_grad=True)
    with verify() as report:
        values, indices = split(dense).topk(2, 1)
        backward(values)
    assert not full_tensor(indices).equal(dense.topk(2, 1).indices)
    assert (report.forward, report.backward) == (1, 1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(6, 7), nn.Linear(6, 7), nn.Linear(7, 6)

    def forward(self, x):
        return x + 0.3 * self.down(F.dropout(self.gate(x).sigmoid() * self.up(x)))


def train(model, **options):
    """All that a program could see of two steps."""
    torch.manual_seed(1)
    seen, optimizer = [], torch.optim.AdamW(model.parameters(), **options)
    model.up.weight.register_hook(lambda grad: seen.append(grad.local_tensor().tolist()))
    with shardplug.count_collectives() as count, shardplug.trace() as trace:
        for _ in range(2):
            x = torch.randn(5, 6, requires_grad=True)
            y = checkpoint(model, model(x), use_reentrant=False)
            F.l1_loss(y, x, weight=torch.rand(5, 6)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            seen.append(x.grad.tolist())
        with torch.inference_mode():
            seen.append(model(x).tolist())
    seen += [(full_tensor(p).tolist(), p._version) for p in model.parameters()]
    return seen, torch.get_rng_state().tolist(), count.kinds, [step.op for step in trace.steps]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["foreach", "fused"])
def test_the_program_keeps_every_bit(kind):
    rows, columns = (shardplug.ChunkShardingSpec(dim, [0, 1]) for dim in (0, 1))
    plan = shardplug.ShardingPlan({"gate.*": rows, "up.*": rows, "down.weight": columns})
    model = shardplug.shard_module(Block(), plan)
    expected, twin = train(copy.deepcopy(model), **{kind: True}), copy.deepcopy(model)
    with verify() as report:
        assert train(twin, **{kind: True}) == expected
    assert report.backward == 24 and not report.skipped


@pytest.mark.ranks(3)
def test_a_subgroup_verifies_without_the_other_ranks():
    group = dist.new_group([1, 2])
    with redirect_stderr(io.StringIO()) as printed, verify() as report:
        if dist.get_rank():
            split(torch.ones(3, requires_grad=True), 0, group).sum().backward()
    assert report.backward == bool(dist.get_rank())
    assert (
        printed.getvalue()
        == [
            "shardplug verify: nothing was compared, as no op ran on a sharded tensor\n",
            "shardplug verify: 1 sharded call and 1 backward call matched dense torch\n",
            "",
        ][dist.get_rank()]
    )


@pytest.mark.ranks(2)
def test_calls_that_are_too_large_are_listed():
    x = leaf(10, 10)
    with verify(limit=500) as report:
        for _ in range(2):
            line = next_line()
            x.exp()
        x.sum()
    assert str(report).splitlines() == [
        f"shardplug verify: not compared: torch.Tensor.exp at {line}, 2 times: too large: its "
        "tensors take over 500 bytes",
        "shardplug verify: 1 sharded call and 0 backward calls matched dense torch; 2 not "
        "compared, as listed above",
    ]


def a_view_written_later():
    y = leaf(4, 3).clone().t()
    backward(y * 2, y.mul_(3))


def twice_under_autocast():
    w = leaf(4, 3)
    with torch.autocast("cpu"):
        backward(F.linear(torch.randn(2, 3), w), F.linear(torch.randn(2, 3), w))


def second_derivative():
    x = leaf(4, 3)
    backward(*torch.autograd.grad(x.tanh().sum(), x, create_graph=True))


def seeded_by_rank():
    torch.manual_seed(dist.get_rank())
    F.dropout(shardplug.from_local(torch.randn(2, 3), 0))


LEFT_OUT = {
    "meta tensors": lambda: split(torch.empty(4, device="meta")) + 1,
    "calls back": lambda: split(torch.ones(4)).apply_(abs),
    "writes to a view": a_view_written_later,
    "shares autograd nodes": twice_under_autocast,
    "create_graph": second_derivative,
    "generators differ": seeded_by_rank,
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reason", LEFT_OUT)
def test_what_cannot_be_compared_is_listed(reason):
    with verify() as report:
        LEFT_OUT[reason]()
    assert reason in str(report)


@pytest.mark.ranks(2)
def test_an_error_of_the_sharded_call_is_the_programs_own():
    with verify() as report:
        with pytest.raises(RuntimeError, match="size"):
            leaf(4, 3) + leaf(4, 2)
        leaf(4).exp()
    assert report.forward == 1


@pytest.mark.ranks(2)
def test_a_graph_may_outlive_the_block_and_is_then_freed():
    x = leaf(4)
    with verify() as report:
        loss = x.exp().sum()
    loss.backward()
    assert report.backward == 0
    alive = weakref.ref(x)
    del x, loss
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("limit", [0, -1, "1GB", None, float("nan")])
def test_a_bad_limit(limit):
    with pytest.raises(ValueError, match="positive number of bytes"), verify(limit=limit):
        pass
