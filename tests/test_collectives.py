"""Group, on the shared-memory transport and on gloo."""

import contextlib
import errno
import os
import pickle
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

import shardplug
from shardplug.errors import CheckpointError, CollectiveError, MismatchError

DTYPES = [
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.complex64, torch.complex128),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.bool),
    *(torch.uint64, torch.uint32, torch.uint16, torch.uint8),
]
both = pytest.mark.parametrize("transport", ["shm", "gloo"])


def group_on(transport, *, fresh=False):
    """A group of all ranks. A fresh one may be broken without harm to later tests."""
    process_group = dist.new_group() if fresh else dist.group.WORLD
    group = (shardplug.group_of if transport == "shm" else shardplug.Group)(process_group)
    assert group.size == 1 or group.transport.name == transport
    return group


def terms_of(dtype, size, numel):
    """Small whole numbers for every rank, and their sum."""
    terms = torch.randint(3, (size, numel)).double()
    if dtype.is_complex:
        terms = terms + 1j * terms.flip(1)
    return terms.to(dtype), terms.sum(0).to(dtype)


def assert_same(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tolist() == expected.tolist()


def leave_gloo_idle(group, late_rank):
    """Complete the all-reduce that the other ranks gave up on, so that no thread stays in it."""
    dist.barrier()
    if group.transport.name == "gloo" and group.rank == late_rank:
        dist.all_reduce(torch.ones(1), group=group.process_group)


@both
@pytest.mark.ranks(1, 2, 3)
def test_sums_in_every_dtype(transport):
    group = group_on(transport)
    sizes = [5, 0, 2][: group.size]
    for dtype in DTYPES:
        terms, total = terms_of(dtype, group.size, sum(sizes))
        assert_same(group.reduce_scatter(terms[group.rank], sizes), total.split(sizes)[group.rank])
        mine = terms[group.rank].clone()
        assert group.all_reduce(mine) is mine
        assert_same(mine, total)


@both
@pytest.mark.ranks(1, 2, 3)
def test_moves_in_every_dtype(transport):
    group = group_on(transport)
    rank, size = group.rank, group.size
    sent = [row[:size] for row in [[2, 0, 3], [1, 0, 0], [0, 4, 1]][:size]]
    for dtype in DTYPES:
        terms, _ = terms_of(dtype, size, 6)
        assert_same(group.all_gather(terms[rank].view(2, 3)), terms.flatten())
        runs = [row[:n] for row, n in zip(terms, [4, 0, 1], strict=False)]
        assert_same(group.all_gather(runs[rank], [len(run) for run in runs]), torch.cat(runs))
        assert_same(group.broadcast(terms[rank].view(3, 2), size - 1), terms[-1].view(3, 2))
        runs = [row[: sum(ns)].split(ns) for row, ns in zip(terms, sent, strict=True)]
        found = group.all_to_all(torch.cat(runs[rank]), sent[rank], [ns[rank] for ns in sent])
        assert_same(found, torch.cat([parts[rank] for parts in runs]))


@both
@pytest.mark.ranks(2)
def test_empty_scalar_and_meta_tensors(transport):
    group = group_on(transport)
    empty, none = torch.empty(0, 3), [0, 0]
    assert group.all_reduce(empty).shape == (0, 3)
    assert group.reduce_scatter(empty, none).shape == (0,)
    assert group.all_gather(empty).shape == (0,)
    assert group.all_to_all(empty, none, none).shape == (0,)
    assert group.all_reduce(torch.tensor(1.5)).item() == 3
    assert group.all_gather(torch.tensor(group.rank)).tolist() == [0, 1]
    assert group.all_gather(torch.empty(3, device="meta")).shape == (6,)


@both
@pytest.mark.ranks(3)
def test_halves_accumulate_in_float32(transport):
    group = group_on(transport)
    for dtype, big in [(torch.bfloat16, 256), (torch.float16, 2048)]:
        mine = torch.full((3,), 1 if group.rank else big, dtype=dtype)  # big + 1 rounds to big
        assert group.reduce_scatter(mine, [1, 1, 1]).tolist() == [big + 2]
        assert group.all_reduce(mine).tolist() == [big + 2] * 3


@both
@pytest.mark.ranks(2)
def test_tensors_whose_memory_is_not_their_values(transport):
    group = group_on(transport)
    z = torch.tensor([1 + 2j])
    lazy = z.conj() if group.rank else z
    assert group.all_gather(lazy).tolist() == [1 + 2j, 1 - 2j]
    assert group.all_gather(lazy.imag).tolist() == [2, -2]
    assert group.all_reduce(lazy).tolist() == [2]
    strided = torch.arange(4.0, requires_grad=True).view(2, 2).t()
    assert_same(group.all_gather(strided), torch.tensor([0.0, 2, 1, 3] * 2))
    assert group.all_reduce(torch.ones(1, requires_grad=True)).item() == 2


@both
@pytest.mark.ranks(2)
def test_bad_arguments_leave_the_group_usable(transport):
    group, x = group_on(transport), torch.ones(4)
    for message, call in [
        ("contiguous", lambda: group.all_reduce(x[::2])),
        ("describe 3 elements", lambda: group.reduce_scatter(x, [1, 2])),
        ("each of 2 ranks", lambda: group.reduce_scatter(x, [4])),
        ("0 or more", lambda: group.reduce_scatter(x, [5, -1])),
        ("each of 2 ranks", lambda: group.all_gather(x, [4, 4, 4])),
        ("sends itself 2", lambda: group.all_to_all(x, [2, 2], [1, 1])),
        ("src_rank is 2", lambda: group.broadcast(x, 2)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert group.all_reduce(x).tolist() == [2] * 4


@both
@pytest.mark.ranks(1, 3)
def test_exchange(transport):
    group = group_on(transport)
    values = [{"a": [1, None]}, "é" * 1000, 2.5][: group.size]
    assert group.exchange(values[group.rank]) == values


@both
@pytest.mark.ranks(2)
def test_agreeing(transport):
    group = group_on(transport)
    with group.agreeing("f") as facts:
        facts["dim"] = 0
    message = "f: the ranks disagree on dim: rank 0 has 0; rank 1 has 1"
    with pytest.raises(MismatchError, match=message), group.agreeing("f") as facts:
        facts["dim"] = group.rank
    with pytest.raises(MismatchError, match="the call"), group.agreeing("fg"[group.rank]):
        pass
    message = "out of range" if group.rank else "f, on rank 1: .*out of range"
    with pytest.raises(IndexError, match=message), group.agreeing("f"):
        ["only"][group.rank]
    with pytest.raises(KeyError) as caught, group.agreeing("f"):
        if group.rank:
            raise KeyError("no 'a'")
    assert caught.value.args == (["f, on rank 1: no 'a'", "no 'a'"][group.rank],)
    assert group.exchange(group.rank) == [0, 1]


class PluginsError(ArithmeticError):
    pass


class NeedsTwoError(KeyError):
    def __init__(self, key, table):
        super().__init__(f"no {key} in {table}")


def raised_by_rank_1(error, **options):
    """What rank 0 gets when rank 1 raises `error`, or None on rank 1, which keeps its own."""
    group = shardplug.group_of()
    with pytest.raises(Exception, match="oops") as caught, group.agreeing("f", **options):
        if group.rank:
            raise error
    assert (caught.value is error) == bool(group.rank)
    return None if group.rank else caught.value


@pytest.mark.ranks(2)
def test_agreeing_keeps_the_class_of_an_error():
    for kind in (torch.linalg.LinAlgError, CheckpointError, MismatchError, NotImplementedError):
        if error := raised_by_rank_1(kind("oops")):
            assert (type(error), str(error)) == (kind, "f, on rank 1: oops")
    if error := raised_by_rank_1(PluginsError("oops")):
        assert isinstance(error, PluginsError)
        assert isinstance(error, RuntimeError)
    for exact in ((), (OSError,)):
        if error := raised_by_rank_1(OSError(errno.EACCES, "oops", "a/file"), exact=exact):
            assert isinstance(error, RuntimeError) == (not exact)
            for copy in (error, pickle.loads(pickle.dumps(error))):
                assert isinstance(copy, PermissionError)
                assert (copy.errno, copy.filename) == (errno.EACCES, "a/file")


@pytest.mark.ranks(2)
def test_agreeing_falls_back_to_a_base_class_and_imports_nothing():
    def only_on_rank_1(base):
        members = {"__module__": "tabnanny"}
        return type("NannyNag", (base,), members)("oops") if dist.get_rank() else None

    for base, expected in ((ValueError, ValueError), (Exception, RuntimeError)):
        if error := raised_by_rank_1(only_on_rank_1(base)):
            assert (type(error), str(error)) == (expected, "f, on rank 1: NannyNag: oops")
    assert "tabnanny" not in sys.modules
    if error := raised_by_rank_1(NeedsTwoError("oops", "t")):
        assert (type(error), error.args) == (
            KeyError,
            ("f, on rank 1: NeedsTwoError: no oops in t",),
        )


@both
@pytest.mark.ranks(2)
def test_counting(transport):
    group = group_on(transport)
    with shardplug.count_collectives() as count:
        group.all_reduce(torch.ones(4))
        group.all_to_all(torch.ones(4), [2, 2], [2, 2])
        with group.agreeing("f"):
            pass
    assert (count.calls, count.bytes, count.checks) == (2, 16 + 8, 1)
    assert count.kinds == {"all_reduce": 1, "all_to_all": 1}


@both
@pytest.mark.ranks(3)
def test_an_absent_rank_is_named_at_the_timeout(transport, monkeypatch):
    group = group_on(transport, fresh=True)
    monkeypatch.setenv("SHARDPLUG_TIMEOUT", "0.6")
    dist.barrier()
    if group.rank != 1:
        with pytest.raises(CollectiveError, match=r"after 0.6 s .* waiting for rank 1\."):
            group.all_reduce(torch.ones(1))
        with pytest.raises(CollectiveError, match="cannot be used any more"):
            group.all_reduce(torch.ones(1))
    leave_gloo_idle(group, 1)


@both
@pytest.mark.ranks(2)
def test_a_lone_failure_reaches_the_peers(transport):
    group = group_on(transport, fresh=True)
    if group.rank == 1:
        group.health.record(IndexError("no row 9"))
    with pytest.raises(CollectiveError, match="rank 1 failed alone with IndexError: no row 9"):
        group.all_reduce(torch.ones(1))
    leave_gloo_idle(group, 1)


@both
@pytest.mark.ranks(2)
def test_a_failure_on_every_rank_is_harmless(transport):
    group = group_on(transport, fresh=True)
    time.sleep(0.15 * group.rank)
    group.health.record(IndexError("no row 9"))
    assert group.all_reduce(torch.ones(1)).item() == 2


@both
@pytest.mark.ranks(2)
def test_check_sees_different_collectives(transport, monkeypatch):
    monkeypatch.setenv("SHARDPLUG_CHECK", "1")
    group, x = group_on(transport, fresh=True), torch.ones(2)
    rank = group.rank
    for message, call in [
        ("rank 1 has all_gather", lambda: (group.all_gather if rank else group.all_reduce)(x)),
        ("int32", lambda: group.all_gather(x.int() if rank else x)),
        ("rank 0 has 2; rank 1 has 1", lambda: group.all_reduce(x[rank:])),
        ("sizes in reduce_scatter", lambda: group.reduce_scatter(x, [rank, 2 - rank])),
        ("which expects 2", lambda: group.all_to_all(x, [1, 1], [1 + rank, 1])),
    ]:
        with pytest.raises(MismatchError, match=message):
            call()
    assert group.reduce_scatter(x, (1, 1) if rank else [1, 1]).tolist() == [2]
    assert group.all_to_all(x, [1, 1], [1, 1]).tolist() == [1, 1]


@pytest.mark.ranks(2)
def test_two_threads_on_one_group_are_refused():
    group = group_on("shm", fresh=True)
    if group.rank == 0:
        errors = []

        def reduce():
            with pytest.raises(CollectiveError, match="two threads of rank 0") as error:
                group.all_reduce(torch.ones(1))
            errors.append(error)

        threads = [threading.Thread(target=reduce) for _ in range(2)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert len(errors) == 2
    dist.barrier()


@both
@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_is_refused_and_harms_nothing(transport):
    group = group_on(transport)
    if (child := os.fork()) == 0:
        with contextlib.ExitStack() as stack:
            stack.callback(os._exit, 1)
            with pytest.raises(CollectiveError, match="fork"):
                group.all_reduce(torch.ones(1))
            os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    time.sleep(0.15 * group.rank)  # long enough for rank 0 to look for signs of life
    assert group.all_reduce(torch.ones(1)).item() == 2


def test_gloo_threads_end_before_python_does():
    # One that is still releasing a tensor then would abort the process.
    code = """if True:
        import atexit, pathlib, time
        def count():
            names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
            print(sum("gloo" in name for name in names))
        atexit.register(lambda: (time.sleep(0.1), count()))
        import shardplug
        kept = shardplug.group_of()
        time.sleep(0.1), count()
    """
    output = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60)
    while_running, at_exit = map(int, output.split())
    assert while_running > at_exit == 0
