"""`shardplug run`, as real processes. Scripts import torch only where they must, to save time."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from shardplug.cli import main

# Each rank starts a process of its own, and says when both are up.
WITH_A_CHILD = """
import os, pathlib, subprocess, sys, time
child = subprocess.Popen(["sleep", "120"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
for pid in (os.getpid(), child.pid):
    pathlib.Path(f"{pid}.started").touch()
while len(list(pathlib.Path().glob("*.started"))) < 4:
    time.sleep(0.01)
"""


@pytest.fixture
def start(tmp_path):
    launchers = []
    (tmp_path / "tmp").mkdir()

    def start(source, *options, arguments=()):
        env = {name: value for name, value in os.environ.items() if "_NUM_THREADS" not in name}
        script = tmp_path / f"script{len(launchers)}.py"
        script.write_text(textwrap.dedent(source))
        target = script.stem if "-m" in options else script.name
        launcher = subprocess.Popen(
            [sys.executable, "-m", "shardplug", "run", *options, target, *arguments],
            cwd=tmp_path,
            env={**env, "TMPDIR": str(tmp_path / "tmp")},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        launchers.append(launcher)
        return launcher

    yield start
    for launcher in launchers:
        launcher.kill()
        with launcher:  # closes the pipes and waits
            pass


def finish(launcher):
    out, err = launcher.communicate(timeout=120)
    return launcher.returncode, out, err


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def running(folder):
    alive = []
    for started in folder.glob("*.started"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            state = Path(f"/proc/{started.stem}/stat").read_text().rpartition(")")[2].split()[0]
            alive += [started.stem] * (state != "Z")
    return alive


def test_two_runs_at_once_each_run_the_script_as_python_would(start, tmp_path):
    (tmp_path / "beside.py").write_text("")
    source = """
        import json, os, pathlib, sys, time, beside
        pathlib.Path(f"{os.getpid()}.started").touch()
        while len(list(pathlib.Path().glob("*.started"))) < 4:
            time.sleep(0.01)
        assert os.path.samefile(sys.argv[0], __file__) and sys.modules["__main__"].beside
        names = "RANK", "OMP_NUM_THREADS", "MASTER_ADDR"
        print(json.dumps([__name__, sys.argv[1:], *map(os.environ.get, names)]))
    """
    arguments = ["--", "-n", "5", "--help", "a b"]
    shared = start(source, "-n", "3", "--threads", "7", arguments=arguments)
    alone = start(source, "-n", "1", "-m")
    status, out, err = finish(shared)
    assert (status, err) == (0, "")
    assert sorted(map(json.loads, out.splitlines())) == [
        ["__main__", arguments, rank, "7", "127.0.0.1"] for rank in "012"
    ]
    status, out, err = finish(alone)
    assert (status, err) == (0, "")
    assert 1 <= int(json.loads(out)[3]) <= os.cpu_count()
    assert not list((tmp_path / "tmp").glob("shardplug*"))


def test_the_first_failure_is_shown_once_and_nothing_is_left(start, tmp_path):
    source = """
import torch, shardplug
group = shardplug.group_of()
print("sum", group.all_reduce(torch.ones(1)).item())
if group.rank == 1:
    raise KeyError("the cause")
group.all_reduce(torch.ones(1))
"""
    status, out, err = finish(start(WITH_A_CHILD + source, "-n", "2"))
    assert (status, out) == (1, "sum 2.0\n" * 2)
    heading, where, *_, error, summary = err.splitlines()
    assert heading.startswith("Traceback")
    assert err.count("Traceback") == 1
    assert "script0.py" in where
    assert error == "KeyError: 'the cause'"
    assert summary == "shardplug run: rank 1 raised the error above"
    assert running(tmp_path) == []


@pytest.mark.parametrize(
    ("ending", "status", "message"),
    [
        ("sys.exit(3)", 3, "exited with status 3"),
        ("os.kill(os.getpid(), 9)", 137, "was killed by signal SIGKILL"),
    ],
)
def test_a_rank_that_ends_with_no_traceback(start, tmp_path, ending, status, message):
    source = f"{ending} if os.environ['RANK'] == '1' else time.sleep(120)"
    result = finish(start(WITH_A_CHILD + source, "-n", "2"))
    assert result == (status, "", f"shardplug run: rank 1 {message}\n")
    assert running(tmp_path) == []


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=repr)
def test_a_signal_leaves_no_process(start, tmp_path, sent):
    launcher = start(WITH_A_CHILD + "time.sleep(120)", "-n", "2")
    eventually(lambda: len(running(tmp_path)) == 4)
    launcher.send_signal(sent)
    result = finish(launcher)
    if sent == signal.SIGKILL:
        eventually(lambda: not running(tmp_path))
    else:
        assert result == (128 + sent, "", f"shardplug run: stopped by {sent.name}\n")
        assert running(tmp_path) == []
    assert not list((tmp_path / "tmp").glob("shardplug*"))


def test_a_reader_that_leaves_ends_the_job_quietly(start):
    launcher = start("while True: print('more')", "-n", "2")
    assert launcher.stdout.readline() == "more\n"
    launcher.stdout.close()
    assert (launcher.stderr.read(), launcher.wait(120)) == ("", 128 + signal.SIGPIPE)


def test_two_launchers_make_one_job(start):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    source = "import os; print(os.environ['RANK'], os.environ['WORLD_SIZE'])"
    job = ["-n", "1", "--nnodes", "2", "--master-addr", "127.0.0.1", "--master_port", port]
    nodes = [start(source, *job, "--node-rank", node) for node in "01"]
    assert [finish(node)[:2] for node in nodes] == [(0, "0 2\n"), (0, "1 2\n")]


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["-n", "0", __file__], "1 or more"),
        (["-n", "2", "--max-restarts=-1", __file__], "0 or more"),
        ([__file__], "-n"),
        (["-n", "2"], "give the script"),
        (["-n", "2", "absent.py"], "there is no file 'absent.py'"),
        (["-n", "2", "--nodes", "2", __file__], "unrecognized arguments"),
    ],
)
def test_bad_options_start_nothing(capsys, argv, message):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *argv])
    assert message in capsys.readouterr().err
