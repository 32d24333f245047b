"""The simulated accelerator keeps CUDA's rules, and its backend keeps NCCL's."""

import copy
import io
import threading

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from shardplug.testing import RankPool, sim

pytestmark = pytest.mark.ranks(2, device="sim")


def ones(*shape, **options):
    return torch.ones(shape, device="sim", **options)


def test_values_and_gradients_are_the_cpus():
    host = nn.Sequential(nn.Conv1d(2, 4, 2), nn.BatchNorm1d(4), nn.GELU(), nn.Linear(3, 2))
    model, x = copy.deepcopy(copy.deepcopy(host).to("sim")), torch.randn(5, 2, 4)
    for each, batch in ((host, x), (model, x.to("sim"))):
        each(batch).softmax(1).pow(2).sum().backward()
        torch.optim.SGD(each.parameters(), 0.1).step()
    torch.save(model.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()))
    assert {x.device for x in state.values()} == {torch.device("sim:0")}
    torch.testing.assert_close(state, host.state_dict(), check_device=False)


def test_views_and_resized_outputs():
    x, out = ones(2, 3), ones(0)
    x[0].add_(1)
    assert torch.add(x, 1, out=out) is out
    assert out.tolist() == [[3] * 3, [2] * 3]


@pytest.mark.parametrize(
    "call",
    [
        lambda: ones(2) + torch.ones(2),
        lambda: torch.cat([ones(2), torch.ones(2)]),
        lambda: torch.tensor(1.0).add_(ones()),
        lambda: torch.ones(2)[ones(1, dtype=torch.long)],
        lambda: F.nll_loss(ones(2), torch.tensor(0)),
        lambda: ones(2).index_select(0, torch.tensor(0)),
        lambda: ones(2).masked_scatter_(torch.tensor(True), ones(2)),
        lambda: ones(2).numpy(),
        lambda: ones(2).normal_(generator=torch.Generator()),
        lambda: ones(2, 2).long() @ ones(2, 2).long(),
    ],
)
def test_what_cuda_refuses(call):
    with pytest.raises((RuntimeError, TypeError), match=r"device|accelerator"):
        call()


@pytest.mark.ranks(1, device="sim")  # with peers, shardplug keeps backward on one thread
def test_backward_has_a_thread_of_its_own():
    x, threads = ones(2, requires_grad=True), []
    x.register_hook(lambda grad: threads.append(threading.current_thread()))
    x.sum().backward()
    assert threads != [threading.current_thread()]
    assert x.grad.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("call", "reasons"),
    [
        (lambda x: (x * torch.tensor(2.0)).softmax(0), []),
        (lambda x: x.sum().item(), ["item"]),
        (lambda x: x.tolist(), ["copy to the host"]),
        (lambda x: x.to("cpu", non_blocking=True), []),
        (lambda x: torch.tensor([1], device="sim"), ["copy to the device"]),
        (lambda x: torch.ones(2).pin_memory().to("sim", non_blocking=True), []),
        (lambda x: x[x > 0], ["index by a mask"]),
        (lambda x: x.__setitem__(x > 0, 0), []),
        (lambda x: x[torch.tensor([0])], ["index on the host"]),
        (lambda x: x.unique(), ["_unique2"]),
        (lambda x: x.repeat_interleave(x.long()), ["repeat_interleave"]),
        (lambda x: x.repeat_interleave(x.long(), output_size=2), []),
        (lambda x: torch.accelerator.synchronize(), ["synchronize"]),
        (lambda x: torch.accelerator.current_stream().record_event().synchronize(), ["event"]),
    ],
)
def test_waits(call, reasons):
    x = ones(2)
    with sim.record() as seen:
        call(x)
    assert [wait.reason for wait in seen.waits] == reasons
    assert all(wait.place.endswith(f":{call.__code__.co_firstlineno}") for wait in seen.waits)
    assert all(wait.stack[1].startswith("kit/test_sim.py:") for wait in seen.waits)


@pytest.mark.parametrize(
    "call",
    [
        lambda ids: torch._assert_async(ids.max() < 3, "index out of range"),
        lambda ids: F.embedding(ids, ones(3, 2)),
        lambda ids: ones(3)[ids],
        lambda ids: ones(3).index_add_(0, ids, ones(2)),
        lambda ids: F.cross_entropy(ones(2, 3), ids),
    ],
)
def test_a_bad_value_raises_at_the_next_wait(call):
    call(torch.tensor([0, 3], device="sim"))
    with pytest.raises(RuntimeError, match=r"device-side assert triggered.*out of"):
        ones().item()
    call(torch.tensor([0, 2], device="sim"))
    assert ones().item() == 1


def test_the_generator_is_its_own():
    host, state = torch.get_rng_state(), torch.sim.get_rng_state()
    first, second = (torch.rand(4, device="sim") for _ in range(2))
    assert torch.equal(host, torch.get_rng_state())
    assert not torch.equal(first, second)
    torch.sim.set_rng_state(state)
    assert torch.equal(first, torch.rand(4, device="sim"))


def test_a_graph_repeats_the_work_and_refuses_waits():
    x = ones(2)
    with sim.capture() as graph:
        dist.all_reduce(y := x.add_(1) * 3)
    for _ in range(2):
        graph.replay()
    assert y.tolist() == [18, 18]
    with pytest.raises(RuntimeError, match="a graph cannot hold a wait"), sim.capture():
        x.sum().item()


@pytest.mark.ranks(2, device="sim", cpu_backend=(True, False))
def test_collectives(cpu_backend):
    rank = dist.get_rank()
    x, runs, mine = ones(2, dtype=torch.bfloat16) + rank, [ones(1), ones(2)], ones(rank + 1)
    with sim.record() as seen:
        dist.all_reduce(x)
        dist.all_gather(runs, mine * rank)
        dist.reduce_scatter(mine, runs)
        dist.all_to_all_single(swapped := ones(2), torch.arange(2.0, device="sim") + 2 * rank)
        dist.broadcast(first := ones(1) * rank, 1)
    assert seen.waits == []
    assert seen.collectives == [
        sim.Collective("all_reduce", torch.bfloat16, 4),
        sim.Collective("all_gather", torch.float32, 4 + 4 * rank),
        sim.Collective("reduce_scatter", torch.float32, 12),
        sim.Collective("all_to_all", torch.float32, 8),
        sim.Collective("broadcast", torch.float32, 4 * rank),
    ]
    found = [each.tolist() for each in (x, *runs, mine, swapped, first)]
    assert found == [[3, 3], [0], [1, 1], [[0], [2, 2]][rank], [rank, rank + 2], [1]]
    dist.barrier(device_ids=[0])
    dist.all_gather_object(names := [None, None], f"rank {rank}")
    assert names == ["rank 0", "rank 1"]
    if not cpu_backend:
        with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
            dist.all_reduce(torch.ones(1))


def test_what_nccl_refuses():
    with pytest.raises(TypeError, match=r"does not support .*int16"):
        dist.all_reduce(ones(2, dtype=torch.int16))
    with pytest.raises(ValueError, match="contiguous"):
        dist.all_reduce(ones(2, 2)[:, 0])
    with pytest.raises(
        RuntimeError, match=r"do not match: rank 0 .* \[4, 4\].* rank 1 .* \[8, 8\]"
    ):
        dist.all_reduce(ones(1 + dist.get_rank()))


def test_a_pool_refuses_other_devices():
    with pytest.raises(ValueError, match="device must be 'cpu', 'sim' or 'cuda', not 'tpu'"):
        RankPool(1, device="tpu")
    with pytest.raises(ValueError, match="needs an accelerator"):
        RankPool(1, cpu_backend=False)
