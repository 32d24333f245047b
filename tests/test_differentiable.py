"""`shardplug.collectives`, against one process that does the work of every rank."""

import functools
import itertools
import re
import types
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from tests.test_collectives import both, group_on
from torch.utils.checkpoint import checkpoint

import shardplug
from shardplug import ChunkShardingSpec, Layout, Split, collectives, reshard
from shardplug.errors import CollectiveError, MismatchError

PAGE = (Path(__file__).parents[1] / "docs/collectives.md").read_text()
ROWS = [3, 0, 2]
SENT = [[1, 2, 0], [0, 0, 0], [1, 0, 1]]


def cases(size, rank):
    """Each collective along dim 1: every rank's rows, its arguments, and all ranks' results."""
    rows, last, cuts = ROWS[:size], size - 1, [1, 0, 3][-size:]
    sent = [[*each[:last], sum(each[last:])] for each in SENT[:size]]
    everyone = range(size)

    def all_to_all(xs):
        runs = [x.split(sizes, 1) for x, sizes in zip(xs, sent, strict=True)]
        return [torch.cat(column, 1) for column in zip(*runs, strict=True)]

    return [
        ("all_reduce", [2] * size, (), {}, lambda xs: [sum(xs)] * size),
        ("all_gather", rows, (), {"out_sizes": rows}, lambda xs: [torch.cat(xs, 1)] * size),
        ("reduce_scatter", [sum(cuts)] * size, (cuts,), {}, lambda xs: sum(xs).split(cuts, 1)),
        ("reduce_scatter", [4] * size, (), {}, lambda xs: sum(xs).tensor_split(size, 1)),
        ("all_to_all", rows, (sent[rank],), {"out_sizes": [s[rank] for s in sent]}, all_to_all),
        ("broadcast", rows, (last,), {"out_size": rows[last]}, lambda xs: [xs[last]] * size),
        ("shift", rows, (), {"out_size": rows[rank - 1]}, lambda xs: [xs[-1], *xs[:-1]]),
        ("shift", [2] * size, (-1,), {}, lambda xs: [*xs[1:], xs[0]]),
        (
            "send_receive",
            rows,
            ([(0, last)],),
            {"out_size": rows[0]},
            lambda xs: [xs[0] if r == last else xs[r][:, :0] for r in everyone],
        ),
    ]


def derivatives(outs, xs, weights, order=3):
    """The first three gradients, each of a loss that is made of the one before."""
    found = []
    for _ in range(order):
        loss = sum((out.sin() * weight).sum() for out, weight in zip(outs, weights, strict=True))
        found.append(
            outs := torch.autograd.grad(loss, xs, create_graph=True, materialize_grads=True)
        )
    return found


def leaves(rows, dtype=torch.double):
    return [torch.randn(2, n, 3, dtype=dtype, requires_grad=True) for n in rows]


@both
@pytest.mark.ranks(1, 3)
def test_values_and_three_derivatives(transport):
    group = group_on(transport)
    rank, weights = group.rank, [1.0, -2.0, 0.5][: group.size]
    for name, rows, args, known, dense in cases(group.size, rank):
        xs, dim = leaves(rows), {} if name == "all_reduce" else {"dim": 1}
        expected = [dense(xs), *derivatives(dense(xs), xs, weights)]
        for out in (
            getattr(collectives, name)(xs[rank], group, *args, **dim),
            getattr(collectives, f"start_{name}")(
                xs[rank], group, *args, **dim, **known, check=False
            ).wait(),
        ):
            if name == "all_to_all":
                out, out_sizes = out
                assert out_sizes == known["out_sizes"]
            assert out.is_contiguous()
            found = [[out], *derivatives([out], [xs[rank]], [weights[rank]])]
            for (ours,), theirs in zip(found, expected, strict=True):
                torch.testing.assert_close(ours, theirs[rank], msg=lambda m, n=name: f"{n}: {m}")


@pytest.mark.ranks(2)
def test_other_dtypes_scalars_and_writes():
    group = shardplug.group_of()
    for dtype in (torch.bfloat16, torch.cfloat, torch.int64, torch.bool):
        xs = torch.tensor([[1, 0], [0, 1]]).to(dtype)
        assert collectives.shift(xs[group.rank], group).tolist() == xs[1 - group.rank].tolist()
    z = torch.tensor([1j + group.rank], requires_grad=True)
    (collectives.all_reduce(z.conj(), group) * 1j).real.sum().backward()
    assert z.grad.item() == 2j
    x = torch.tensor(3.0 + group.rank, requires_grad=True)
    out = collectives.broadcast(x, group, 1)
    assert (out.shape, out.item()) == ((), 4)
    out.mul_(1 + group.rank).backward()
    assert (x.item(), x.grad.item()) == (3 + group.rank, 3 * group.rank)
    assert collectives.all_gather(torch.empty(2, 0), group).shape == (4, 0)
    with torch.device("meta"):
        assert collectives.all_gather(torch.empty(1 + group.rank), group).shape == (3,)


@pytest.mark.ranks(2)
def test_trace_and_the_count_see_both_passes():
    group, x = shardplug.group_of(), torch.ones(2, 3, requires_grad=True)
    with shardplug.trace() as trace, shardplug.count_collectives() as count:
        pending = collectives.start_all_gather(x, group, check=False)
        collectives.shift(pending.wait(), group, check=False).sum().backward()
    assert (count.kinds, count.checks) == (
        {"all_gather": 1, "all_to_all": 2, "reduce_scatter": 1},
        1,
    )
    assert [(step.op, step.collectives) for step in trace.steps] == [
        ("start_all_gather", [("all_gather", 24)]),
        ("shift", [("all_to_all", 48)]),
        ("Tensor.backward", [("all_to_all", 48), ("reduce_scatter", 48)]),
    ]


@pytest.mark.ranks(2)
def test_sharded_work_and_its_spot_checks_between_a_start_and_its_wait():
    group, x = shardplug.group_of(), torch.arange(4.0, requires_grad=True)
    rows = Layout([4], 0, Split.even(4, group))
    pending = collectives.start_shift(shardplug.to_local(x, rows), group, check=False)
    with shardplug.count_collectives() as count:
        total = (reshard(x, rows) * x).sum()
    assert count.checks and count.calls
    out = shardplug.from_layout(pending.wait(), rows) * total
    assert_same_gradients(out, x.roll(2) * x.dot(x), [x])


@pytest.mark.ranks(2)
def test_the_start_decides_on_gradients_and_a_second_wait_is_harmless():
    group, x = shardplug.group_of(), torch.ones(2, requires_grad=True)
    pending = collectives.start_shift(x, group)
    collectives.start_all_gather(x, group)  # dropped
    with torch.inference_mode():
        out = pending.wait()
    assert out is pending.wait()
    for _ in range(2):
        out.backward(torch.ones(2) * group.rank, retain_graph=True)
    assert x.grad.tolist() == [2 - 2 * group.rank] * 2


@both
@pytest.mark.ranks(2)
def test_a_rank_that_needs_no_gradient_still_sends_one(transport):
    group = group_on(transport)
    x, weight = torch.ones(1, requires_grad=group.rank == 0), torch.ones(1, requires_grad=True)
    (collectives.all_gather(x, group) * weight * (1 + group.rank)).sum().backward()
    assert x.grad is None if group.rank else x.grad.item() == 3
    message = "rank 0 needs a gradient, which rank 1 could not send"
    with torch.set_grad_enabled(group.rank == 0), pytest.raises(MismatchError, match=message):
        collectives.all_gather(x, group)


@both
@pytest.mark.ranks(2)
def test_an_unused_result_raises_unless_it_is_depended_on(transport):
    group = group_on(transport, fresh=True)
    x, y = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)

    def results():  # alike in size, so that nothing else would notice a swap of their gradients
        return [collectives.shift(each, group) for each in (x, y)]

    for used in ([group.rank], range(1 + group.rank)):
        with pytest.raises(MismatchError, match=r"disagree on gradient 1 .*depend_on"):
            outs = results()
            sum(outs[at] for at in used).sum().backward()
    assert x.grad is y.grad is None
    outs = results()
    collectives.depend_on(outs[group.rank] * 3, *outs).sum().backward()
    assert [x.grad[0], y.grad[0]] == [[0, 3], [3, 0]][group.rank]


@both
@pytest.mark.ranks(2)
def test_a_rank_that_reaches_no_collective_is_noticed_at_its_next(transport):
    group = group_on(transport, fresh=True)
    x = torch.ones(2, requires_grad=True)
    out = collectives.shift(x, group)
    with pytest.raises(MismatchError, match="rank 0 has a backward pass; rank 1 has shift"):
        (x if group.rank else out).sum().backward()
        collectives.shift(x, group)


@pytest.mark.ranks(2)
def test_waits_in_different_orders_raise_in_the_backward_pass():
    group, x = group_on("shm", fresh=True), torch.ones(2, requires_grad=True)
    started = [collectives.start_shift(x * n, group, check=False) for n in (1, 2)]
    loss = sum(pending.wait() for pending in started[:: -1 if group.rank else 1]).sum()
    with pytest.raises(MismatchError, match="waited for in the same order"):
        loss.backward()


@pytest.mark.ranks(2)
def test_separate_graphs_and_chosen_inputs():
    """Only the collectives that a backward pass reaches are compared."""
    group = shardplug.group_of()
    xs = [torch.ones(1, requires_grad=True) for _ in range(3)]
    a, b, c = (collectives.all_reduce(x * n, group) for n, x in enumerate(xs, 1))
    with shardplug.count_collectives() as count:
        assert torch.autograd.grad(a + c, xs[0])[0].item() == 2
        b.backward()
    assert (xs[1].grad.item(), count.calls, count.checks) == (4, 2, 2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_where_the_ranks_save_different_tensors(reentrant):
    group, xs = shardplug.group_of(), torch.tensor([[0.5], [2.0]], requires_grad=True)

    def block(x):
        out = collectives.start_shift(x.sin(), group).wait()
        return out.exp() if group.rank else out

    x = xs[group.rank].detach().requires_grad_()
    collectives.all_reduce(checkpoint(block, x, use_reentrant=reentrant), group).backward()
    (2 * (xs[1].sin() + xs[0].sin().exp())).backward()
    torch.testing.assert_close(x.grad, xs.grad[group.rank])


@both
@pytest.mark.ranks(2)
def test_bad_calls_raise_on_every_rank_and_leave_the_group_usable(transport):
    group, x = group_on(transport, fresh=True), torch.ones(2, 3)
    rank, c = group.rank, collectives
    sharded = shardplug.ones(ChunkShardingSpec(0, [0, 1]), 2)
    for error, message, call in [
        (MismatchError, "the shape", lambda: c.all_gather(x[:, rank:], group)),
        (MismatchError, "the shape", lambda: c.all_gather(x, group, dim=rank)),
        (MismatchError, "the shape", lambda: c.all_reduce(x[rank:], group)),
        (MismatchError, "the dtype", lambda: c.shift(x.int() if rank else x, group)),
        (MismatchError, "the call", lambda: (c.shift if rank else c.all_gather)(x, group)),
        (MismatchError, "src_rank", lambda: c.broadcast(x, group, rank)),
        (MismatchError, "pairs", lambda: c.shift(x, group, rank)),
        (MismatchError, "on sizes", lambda: c.reduce_scatter(x[rank:], group)),
        (
            MismatchError,
            "2 rows to rank 1, which expects 3",
            lambda: c.shift(x, group, out_size=2 + rank),
        ),
        (ValueError, "do not add up to the 2 rows", lambda: c.all_to_all(x, group, [1, 1 + rank])),
        (ValueError, "0 or more for each of 2", lambda: c.all_to_all(x, group, [3, -1])),
        (ValueError, "pass out_sizes", lambda: c.all_to_all(x, group, [1, 1], check=False)),
        (ValueError, "only once", lambda: c.send_receive(x, group, [(0, 1), (1, 1)])),
        (ValueError, "a target must be a rank", lambda: c.send_receive(x, group, [(0, 2)])),
        (ValueError, "0-dim", lambda: c.all_gather(x[0, 0], group)),
        (IndexError, "out of range", lambda: c.all_gather(x, group, dim=2 * rank)),
        (TypeError, "not a ShardedTensor", lambda: c.shift(sharded, group)),
        (TypeError, "not a ShardedTensor", lambda: c.depend_on(sharded, x)),
        (TypeError, "not a list", lambda: c.shift([1] if rank else x, group)),
        (TypeError, "sparse", lambda: c.shift(x.to_sparse(), group)),
        (ValueError, "exactly once", lambda: c.subgroup(group, [[0], [0, 1]])),
        (ValueError, "no grid of 2 x 2", lambda: c.grid(group, 2, 2)),
        (MismatchError, "the parts", lambda: c.grid(group, 1 + rank, 2 - rank)),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert c.all_reduce(x, group).unique().tolist() == [2]


@both
@pytest.mark.ranks(2)
def test_shardplug_check_verifies_what_the_caller_vouches_for(transport, monkeypatch):
    monkeypatch.setenv("SHARDPLUG_CHECK", "1")
    group = group_on(transport, fresh=True)
    shift = functools.partial(collectives.start_shift, group=group, check=False)
    with pytest.raises(MismatchError, match="rank 0 sends 1 rows to rank 1, which expects 2"):
        shift(torch.ones(1 + group.rank))
    with pytest.raises(MismatchError, match="requires_grad"):
        shift(torch.ones(1, requires_grad=group.rank == 0))
    shift(x := torch.ones(1, requires_grad=True)).wait().backward()
    assert x.grad.item() == 1


@pytest.mark.ranks(3)
def test_subgroups_are_made_once_and_by_their_parents_ranks_alone():
    dist.new_group([0])  # so that the ranks have different numbers of process groups
    parent = group_on("shm", fresh=True)
    part = collectives.subgroup(parent, [[2, 0], [1]])
    assert part.ranks == [(0, 2), (1,), (0, 2)][parent.rank]
    with shardplug.count_collectives() as count:
        assert collectives.subgroup(parent, [(1,), (0, 2)]) is part
    assert (count.calls, count.checks) == (0, 0)
    if parent.rank != 1:
        row, column = collectives.grid(part, 1, 2)
        assert (row, column.ranks) == (part, (parent.rank,))
        assert collectives.all_gather(torch.tensor([parent.rank]), row).tolist() == [0, 2]
    dist.barrier()
    dist.destroy_process_group(parent.process_group)
    shardplug.group_of(dist.new_group())  # which releases the destroyed groups
    assert part not in shardplug.groups_in_use().values()
    assert part.position is None


@pytest.mark.ranks(3)
def test_an_error_in_an_op_reaches_a_peer_that_waits_in_a_subgroup():
    parent = group_on("shm", fresh=True)
    part = collectives.subgroup(parent, [[0, 1], [2]])
    if parent.rank == 1:
        parent.report_error(IndexError("no row 9"))
    elif parent.rank == 0:
        with pytest.raises(CollectiveError, match="failed alone with IndexError: no row 9"):
            collectives.all_reduce(torch.ones(1), part)
    dist.barrier()


def manual():
    """Run the page's examples, and return them as a module."""
    module = types.ModuleType("manual")
    exec("".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)), vars(module))
    return module


def assert_same_gradients(out, dense, inputs):
    out = shardplug.full_tensor(out)
    found, expected = (torch.autograd.grad(y.sin().sum(), inputs) for y in (out, dense))
    torch.testing.assert_close((out, found), (dense, expected))


@pytest.mark.ranks(4)
def test_expert_routing_in_the_manual():
    group = shardplug.group_of()
    tokens, experts = (
        torch.randn(7, 3, requires_grad=True),
        torch.randn(4, 3, 3, requires_grad=True),
    )
    rows = Layout(tokens.shape, 0, Split([(2, 0), (4, 3), (1, 1)], group))
    route, one_each = manual().route, ChunkShardingSpec(0, group.ranks)
    for choices in torch.tensor([[3, 0, 2, 2, 0, 3, 1], [2] * 7]):
        out = route(reshard(tokens, rows), reshard(experts, one_each), choices)
        dense = torch.einsum("ti,tio->to", tokens, experts[choices])
        assert_same_gradients(out, dense, [tokens, experts])


def blocks(rows, columns):
    """A spec that cuts a matrix 2 x 2, into blocks of these sizes."""
    return shardplug.EnumerableShardingSpec(
        [
            shardplug.ShardMetadata([i * rows[0], j * columns[0]], [rows[i], columns[j]], 2 * i + j)
            for i, j in itertools.product(range(2), repeat=2)
        ]
    )


@pytest.mark.ranks(4)
def test_summa_in_the_manual_as_an_op():
    rows, inner, columns = (3, 2), (1, 3), (2, 4)
    summa = manual().summa

    @shardplug.sharded_op(torch.mm)
    def mm(input, mat2):
        group = shardplug.layout_of(input).group
        block = summa(input.local_tensor(), mat2.local_tensor(), group)
        return shardplug.from_layout(block, Layout.of(blocks(rows, columns), (5, 6), group))

    shardplug.register_plugin(types.SimpleNamespace(mm=mm), "summa")
    a, b = torch.randn(5, 4, requires_grad=True), torch.randn(4, 6, requires_grad=True)
    for _ in range(2):  # the first call makes the subgroups
        operands = reshard(a, blocks(rows, inner)), reshard(b, blocks(inner, columns))
        with shardplug.count_collectives() as count:
            out = torch.mm(*operands)
        assert count.kinds == {"all_gather": 4}
        assert_same_gradients(out, a @ b, [a, b])


def test_the_manual_names_every_function():
    names = {name.removeprefix("start_") for name in collectives.__all__}
    assert [name for name in names if not re.search(f"`(with )?{name}", PAGE)] == []
