"""What the process-group transport asks of an NCCL-like backend, and what comes of it."""

import pytest
import torch
import torch.distributed as dist
from tests.test_collectives import DTYPES, assert_same, terms_of

import shardplug
from shardplug._collectives import process_group
from shardplug.errors import MismatchError
from shardplug.testing import sim

on_both = pytest.mark.ranks(3, device="sim", cpu_backend=(True, False))
on_one = pytest.mark.ranks(3, device="sim")
HALF = torch.bfloat16
SIZES = [[2, 2, 2], [3, 3, 1], [3, 2, 0], [3, 2, 2], [0, 4, 1], [0, 0, 5], [0, 0, 0]]


def sent(call, *args):
    """The call's result, and its collectives. It must not make the host wait."""
    with sim.record() as seen:
        result = call(*args)
    assert seen.waits == []
    return result, [(each.kind, each.dtype) for each in seen.collectives]


def check_values(group, dtype, sizes, device):
    """Every collective, blocking and started, beside what dense torch computes."""
    rank, (terms, total) = group.rank, terms_of(dtype, group.size, sum(sizes))
    mine, runs = terms[rank].to(device), terms[0].split(sizes)
    arriving = torch.cat([row.split(sizes)[rank] for row in terms])
    for name, args, expected in [
        ("all_reduce", [mine.clone()], total),
        ("reduce_scatter", [mine, sizes], total.split(sizes)[rank]),
        ("all_gather", [runs[rank].to(device), sizes], terms[0]),
        ("all_to_all", [mine, sizes, [sizes[rank]] * group.size], arriving),
    ]:
        started = getattr(group, f"start_{name}")(*args)
        for found in (getattr(group, name)(*args), started.wait()):
            assert found.device == mine.device
            assert_same(found.cpu(), expected)
    assert_same(mine.cpu(), terms[rank])


@on_both
def test_every_dtype_and_every_kind_of_sizes(cpu_backend):
    group, device = shardplug.group_of(), "sim" if cpu_backend else "cpu"
    for dtype in DTYPES:
        check_values(group, dtype, [3, 3, 1] if dtype.itemsize > 2 else [3, 2, 2], device)
    for sizes in SIZES:
        check_values(group, HALF, sizes, device)


@on_one
@pytest.mark.parametrize("dtype", [torch.float16, HALF])
def test_each_collective_is_one_native_call_in_the_tensors_dtype(dtype):
    group = shardplug.group_of()
    for sizes in SIZES[:5]:
        whole, mine = (
            torch.ones(n, dtype=dtype, device="sim") for n in (sum(sizes), sizes[group.rank])
        )
        assert sent(group.all_gather, mine, sizes)[1] == [("all_gather", dtype)]
        assert sent(group.reduce_scatter, whole, sizes)[1] == [("reduce_scatter", dtype)]
    assert sent(group.all_reduce, whole)[1] == [("all_reduce", dtype)]
    assert sent(group.broadcast, whole, 1)[1] == [("broadcast", dtype)]
    assert sent(group.all_to_all, whole[:3], [1] * 3, [1] * 3)[1] == [("all_to_all", dtype)]


@on_one
def test_the_backend_works_in_the_callers_buffers(monkeypatch):
    group, buffers = shardplug.group_of(), []

    def spy(name):
        def call(out, x, **options):
            buffers[:] = out.data_ptr(), x.data_ptr()
            return real(out, x, **options)

        real = getattr(process_group, name)
        monkeypatch.setattr(process_group, name, call)

    spy("_all_gather"), spy("_reduce_scatter")
    for sizes in ([4, 4, 4], [4, 4, 1], [4, 3, 0]):
        out = group.all_gather(torch.ones(sizes[group.rank], dtype=HALF, device="sim"), sizes)
        assert (out.data_ptr(), out.shape, out._base) == (buffers[0], (sum(sizes),), None)
    x = torch.ones(12, dtype=HALF, device="sim")
    assert [group.reduce_scatter(x, [4, 4, 4]).data_ptr(), x.data_ptr()] == buffers


@on_both
def test_lopsided_runs_are_not_padded(monkeypatch):
    monkeypatch.setattr(process_group, "_SMALL_BYTES", 0)
    group, sizes = shardplug.group_of(), [1, 50, 0]
    odd = torch.tensor([-0.0, float("nan"), 1e-40] * 17, device="sim")
    with sim.record() as seen:
        whole = group.all_gather(odd.split(sizes)[group.rank], sizes)
        group.reduce_scatter(odd, sizes)
    assert [(each.kind, each.bytes) for each in seen.collectives] == [("all_reduce", 51 * 4)] * 2
    assert whole.view(torch.int32).equal(odd.view(torch.int32))
    for device in ("sim", "cpu"):
        check_values(group, HALF, sizes, device)


def sums_of_halves(group, device):
    """Sum 256, 1 and 1, of which bfloat16 loses the ones if it adds them in turn."""
    mine = torch.full((3,), 1 if group.rank else 256, dtype=HALF, device=device)
    return {*group.reduce_scatter(mine, [1, 1, 1]).tolist(), *group.all_reduce(mine).tolist()}


@on_both
def test_halves_are_summed_in_float32_on_the_cpu_or_by_the_setting(monkeypatch):
    assert sums_of_halves(shardplug.group_of(), "sim") == {256}
    assert sums_of_halves(shardplug.group_of(), "cpu") == {258}
    monkeypatch.setenv("SHARDPLUG_FLOAT32_SUMS", "1")
    group = shardplug.Group(dist.group.WORLD)
    with sim.record() as seen:
        assert sums_of_halves(group, "sim") == {258}
    assert [each.dtype for each in seen.collectives] == [torch.float32] * 2


@on_one
def test_ranks_must_agree_on_the_setting(monkeypatch):
    monkeypatch.setenv("SHARDPLUG_FLOAT32_SUMS", str(dist.get_rank() % 2))
    with pytest.raises(MismatchError, match="disagree on SHARDPLUG_FLOAT32_SUMS"):
        shardplug.group_of(dist.new_group())


@on_one
def test_device_tensors_travel_through_the_host_on_gloo():
    group = shardplug.Group(dist.new_group(backend="gloo"))
    for sizes in SIZES:
        check_values(group, HALF, sizes, "sim")
    assert sums_of_halves(group, "sim") == {258}
