import os
import signal
import subprocess
import sys
import time
import warnings

import pytest
import torch
import torch.distributed as dist

import shardplug
from shardplug.testing import RankError, RankPool


@pytest.fixture(scope="module")
def pool():
    with RankPool(3) as pool:
        yield pool


def report_of(pool, function):
    with pytest.raises(RankError) as caught:
        pool.run(function)
    assert pool.run(dist.get_rank) == [0, 1, 2]
    return str(caught.value)


def running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    # A zombie marked "l" still has threads, which keep its files open.
    return state.returncode == 0 and ("Z" not in state.stdout or "l" in state.stdout)


def test_results_come_in_rank_order_from_the_same_processes(pool):
    assert pool.run(lambda a, b: a * dist.get_rank() + b, 10, b=1) == [1, 11, 21]
    assert pool.run(os.getpid) == pool.run(os.getpid)


def test_identical_failures_are_folded(pool):
    report = report_of(pool, lambda: 1 / 0)
    assert report.startswith("ranks 0, 1, 2 of 3 failed: ZeroDivisionError")
    assert report.count("Traceback") == 1
    assert "_rank.py" not in report


def test_a_rank_that_fails_alone_does_not_hang_the_others(pool):
    report = report_of(pool, lambda: {}["key"] if dist.get_rank() == 1 else dist.barrier())
    assert report.startswith("rank 1 of 3 failed: KeyError")
    assert "ranks 0, 2 had not finished" in report


@pytest.mark.parametrize(
    ("die", "text"),
    [
        (lambda: os._exit(3), "exited with status 3"),
        (lambda: signal.raise_signal(9), "SIGKILL"),
        (lambda: signal.raise_signal(40), "SIG40"),
    ],
)
def test_a_death_is_reported_before_what_it_causes(pool, die, text):
    first = report_of(pool, lambda: die() if dist.get_rank() == 2 else dist.barrier())
    assert first.startswith("rank 2 of 3 failed")
    assert text in first.splitlines()[0]


def test_a_hang_shows_each_stack(pool, monkeypatch):
    def sleeper():
        time.sleep(600)

    monkeypatch.setattr(pool, "timeout", 2)
    report = report_of(pool, lambda: sleeper() if dist.get_rank() == 0 else dist.barrier())
    assert "did not finish in 2 s" in report
    first, others = report.split("ranks 1, 2, innermost")
    assert "in sleeper" in first
    assert "in barrier" in others


def test_a_rank_that_died_while_idle_is_replaced(pool):
    pid = pool.run(os.getpid)[1]
    os.kill(pid, signal.SIGKILL)
    while running(pid):
        time.sleep(0.01)
    assert pool.run(dist.get_rank) == [0, 1, 2]


def test_a_destroyed_group_is_replaced(pool):
    pool.run(lambda: (dist.barrier(), dist.destroy_process_group()))
    assert pool.run(dist.get_world_size) == [3, 3, 3]


def test_a_broken_group_is_replaced(pool):
    pool.run(lambda: shardplug.group_of().health.mark_broken("a test broke it"))
    assert pool.run(lambda: shardplug.group_of().exchange(1)) == [[1, 1, 1]] * 3


def test_ranks_that_are_out_of_step_are_replaced(pool):
    pool.run(lambda: shardplug.group_of().rank or shardplug.group_of().health.record(KeyError()))
    assert pool.run(lambda: shardplug.group_of().exchange(1)) == [[1, 1, 1]] * 3


def test_plugins_do_not_outlive_the_call(pool):
    def register():
        @shardplug.sharded_op(torch.sinc)
        def sinc(types, args, kwargs, process_group):
            return NotImplemented

        shardplug.register_plugin(sinc, "mine")  # a name can be taken only once
        return os.getpid()

    assert pool.run(register) == pool.run(register)


def test_output_and_warnings_are_repeated_once(pool, capsys):
    with pytest.warns(FutureWarning, match="careful") as caught:
        pool.run(lambda: (print("hello"), warnings.warn("careful", FutureWarning, stacklevel=1)))
    assert len(caught) == 1
    assert capsys.readouterr().out == "[ranks 0, 1, 2] hello\n"


def test_a_warning_that_the_rank_allows_is_no_error_here(pool):
    def allowed():
        warnings.simplefilter("always")
        warnings.warn("fine", stacklevel=1)

    with warnings.catch_warnings(record=True, action="error") as caught:
        pool.run(allowed)
    assert [str(warning.message) for warning in caught] == ["fine"]


def test_a_warning_with_a_constructor_of_its_own_is_repeated(pool):
    class Dated(UserWarning):
        def __init__(self, text, year):
            super().__init__(f"{text} since {year}")

    with pytest.warns(Dated, match="old since 2020"):
        pool.run(lambda: warnings.warn(Dated("old", 2020), stacklevel=1))


def test_a_forked_worker_does_not_keep_the_caller_from_exiting():
    source = """if True:
        import multiprocessing, os, time
        from shardplug.testing import RankPool
        RankPool(1).run(os.getpid)
        context = multiprocessing.get_context("fork")
        context.Process(target=time.sleep, args=[90], daemon=True).start()
    """
    subprocess.run([sys.executable, "-c", source], check=True, timeout=80)


@pytest.mark.parametrize("size", [0, -1, 2.0, "2"])
def test_a_bad_size_is_refused(size):
    with pytest.raises(ValueError, match="positive int"):
        RankPool(size)


def test_pytest_reports_failures_and_leaves_nothing_behind_when_killed(pytester):
    """One run serves several claims, because each run has to import torch."""
    pytester.makepyfile(
        """
        import os, signal, sys, threading, time, unittest
        import pytest

        def test_no_torch():
            assert "shardplug_testing._plugin" in sys.modules and "torch" not in sys.modules

        @pytest.mark.ranks(2)
        def test_wrong():
            total = 3
            assert total * 2 == 7

        @pytest.mark.ranks(2)
        def test_skip():
            pytest.skip("not today")

        @pytest.mark.ranks(2)
        class TestOld(unittest.TestCase):
            def test_old(self):
                pass

        @pytest.mark.parametrize("x", [pytest.param(1, marks=pytest.mark.ranks(2))])
        def test_param(x):
            pass

        @pytest.fixture
        def lock():
            return threading.Lock()

        @pytest.mark.ranks(2)
        def test_unpicklable(lock):
            pass

        @pytest.mark.ranks(2)
        @pytest.mark.parametrize("pytest_pid", [os.getpid()])
        def test_kill(pytest_pid):
            import torch.distributed as dist
            with open("pids", "a") as file:
                file.write(f"{os.getpid()} {os.getppid()} ")
            dist.barrier()
            if dist.get_rank() == 0:
                os.kill(pytest_pid, signal.SIGKILL)
            time.sleep(600)
        """
    )
    pytester.makeconftest(
        """
        def pytest_runtest_logreport(report):
            if report.when == "call" or report.failed:
                print("", report.head_line, report.outcome, report.longrepr, flush=True)
        """
    )
    result = pytester.run(sys.executable, "-m", "pytest", "-s", timeout=120)
    assert result.ret == -signal.SIGKILL
    result.stdout.fnmatch_lines(
        [
            "* test_no_torch passed *",
            "* test_wrong?ranks2? failed ranks 0, 1 of 2 failed: *: assert (3 * 2) == 7",
            "* test_skip?ranks2? skipped *not today*",
            "* TestOld.test_old failed the ranks marker goes on *",
            "* test_param?1? failed the ranks marker goes on *",
            "* test_unpicklable?ranks2? failed cannot send the argument 'lock' *",
        ]
    )
    pids = set((pytester.path / "pids").read_text().split())
    assert len(pids) == 3
    deadline = time.monotonic() + 20
    while any(map(running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_asking_for_the_groups_in_use_makes_none():
    def ask():
        assert shardplug.groups_in_use() == {}
        group = shardplug.group_of()
        assert shardplug.groups_in_use() == {dist.group.WORLD: group}
        before = group.position
        group.all_reduce(torch.ones(1))
        return before, group.position

    with RankPool(2) as pool:
        (before, after), theirs = pool.run(ask)
    assert before != after and (before, after) == theirs


def test_preloaded_modules_are_there_before_a_rank_starts():
    def loaded():
        return "tabnanny" in sys.modules

    with RankPool(2, preload=["tabnanny", "no_such_module"]) as ours, RankPool(1) as other:
        assert ours.run(loaded) == [True, True] and other.run(loaded) == [False]
