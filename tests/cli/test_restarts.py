"""Jobs in which a rank fails or is stuck, under `shardplug run` and under torchrun."""

import runpy
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from tests.cli.test_run import finish, start  # noqa: F401

import shardplug
from shardplug import _runtime
from shardplug.errors import CollectiveError
from shardplug_launch.rendezvous import fresh_store

EXAMPLE = Path(__file__).parents[2] / "examples" / "resume.py"

# Rank 1 is always late, so that rank 0 would read whatever an earlier attempt left in the store.
JOB = """
import os, pathlib, subprocess, time, torch, shardplug
import torch.distributed as dist
rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])

def late(call, *args):
    time.sleep(0.2 * rank)
    return call(*args)

def work():
    groups = [late(shardplug.group_of), late(shardplug.group_of, late(dist.new_group))]
    return [late(group.all_reduce, torch.ones(1)).item() for group in groups]
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


def test_the_example_resumes_under_torchrun_after_a_rank_is_killed(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    torchrun += [f"--master-port={free_port()}", "--nproc-per-node=2", "--max-restarts=1"]
    job = [*torchrun, EXAMPLE, tmp_path, "--steps=24", "--kill-at=13"]
    result = subprocess.run(job, capture_output=True, text=True, timeout=180, check=False)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines()[:2] == ["Starting from step 0.", "Starting from step 10."]

    dense, inputs, targets = runpy.run_path(EXAMPLE)["build"]()
    optimizer = torch.optim.AdamW(dense.parameters(), lr=1e-2)
    for _ in range(3):
        for batch in torch.randperm(128).split(16):
            optimizer.zero_grad()
            F.mse_loss(dense(inputs[batch]), targets[batch]).backward()
            optimizer.step()
    saved = shardplug.load({"model": {}}, tmp_path)["model"]
    torch.testing.assert_close(saved, dict(dense.state_dict()), rtol=1e-4, atol=1e-5)


def test_a_script_with_its_own_groups_restarts_and_gets_stuck(start, monkeypatch):  # noqa: F811
    monkeypatch.setenv("SHARDPLUG_DISABLE", "SHM")
    source = """
assert attempt == 0 or not pathlib.Path("/proc", pathlib.Path(f"child{rank}").read_text()).exists()
pathlib.Path(f"child{rank}").write_text(str(subprocess.Popen(["sleep", "120"]).pid))
for _ in range(1 + attempt):
    if dist.is_initialized():
        dist.destroy_process_group()
    late(dist.init_process_group, "gloo")
    print(attempt, *work(), shardplug.group_of().transport.name)
dist.barrier()
if (rank, attempt) == (1, 0):
    try:
        shardplug.group_of().give_up("a fault that stays in the store")
    finally:
        raise KeyError("the first") from None
if (rank, attempt) == (0, 1):  # rank 1 is stuck
    os.environ["SHARDPLUG_TIMEOUT"] = "1"
    shardplug.group_of().all_reduce(torch.ones(1))
time.sleep(120)
"""
    status, out, err = finish(start(JOB + source, "-n", "2", "--max-restarts", "1"))
    assert (status, out) == (1, "0 2.0 2.0 gloo\n" * 2 + "1 2.0 2.0 gloo\n" * 4), err
    first, *rest = err.splitlines()
    assert first == "shardplug run: restarting (1 of 1) because rank 1 raised KeyError: 'the first'"
    assert "timed out after 1 s (SHARDPLUG_TIMEOUT) waiting for rank 1." in rest[-2]
    assert rest[-1] == "shardplug run: rank 0 raised the error above"
    assert not [line for line in rest if "the first" in line or "killed" in line]


def test_a_script_that_starts_its_own_group_restarts_under_torchrun(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    source = """
late(dist.init_process_group, "gloo")
os.write(1, f"{attempt} {work()}".encode())
dist.barrier()
os._exit(attempt == 0 and rank == 1)
"""
    (script := tmp_path / "script.py").write_text(JOB + source)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    torchrun += [f"--master-port={free_port()}", "--nproc-per-node=2", "--max-restarts=2"]
    result = subprocess.run([*torchrun, script], capture_output=True, text=True, timeout=180)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("1 [2.0, 2.0]") == 2


def test_machines_whose_restart_counts_differ_meet(start, monkeypatch):  # noqa: F811
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    source = """
if (rank, attempt) == (1, 0):
    os._exit(3)
print(attempt, *work())
"""
    job = ["-n", "1", "--nnodes=2", "--master-addr=127.0.0.1", "--master-port", free_port()]
    nodes = [start(JOB + source, *job, "--max_restarts=1", "--node-rank", n) for n in "01"]
    first, second = map(finish, nodes)
    assert (first[:2], second[:2]) == ((0, "0 2.0 2.0\n"), (0, "1 2.0 2.0\n"))
    assert "restarting (1 of 1) because rank 1 exited with status 3" in second[2]


def test_the_timeout_names_a_stopped_rank_among_three(start):  # noqa: F811
    source = """
        import os, signal, torch, shardplug
        group = shardplug.group_of()
        os.environ["SHARDPLUG_TIMEOUT"] = "1"
        if group.rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        group.all_reduce(torch.ones(1))
    """
    status, _, err = finish(start(source, "-n", "3"))
    *_, error, summary = err.splitlines()
    assert "timed out after 1 s (SHARDPLUG_TIMEOUT) waiting for rank 1." in error
    assert summary.endswith("raised the error above")
    assert status == 1
    assert "killed" not in err


def test_ranks_meet_under_a_new_prefix_whatever_the_dead_left_behind():
    store = dist.HashStore()

    def meet(rank):
        time.sleep(0.02 * rank)
        return fresh_store(store, rank, 3, timeout=60)

    for absent in ("rank 0, rank 2", None, "rank 0, rank 2", None):
        if absent:  # rank 1 dies while it waits
            with pytest.raises(CollectiveError, match=f"waiting for {absent} to join"):
                fresh_store(store, 1, 3, timeout=0.01)
            continue
        with ThreadPoolExecutor(3) as pool:
            stores = list(pool.map(meet, range(3)))
        assert [each.add("count", 1) for each in stores] == [1, 2, 3]


@pytest.mark.ranks(2)
def test_a_group_does_not_read_the_faults_of_an_earlier_one_in_its_store():
    process_group = dist.new_group()
    group = shardplug.group_of(process_group)
    dist.barrier()
    with pytest.raises(CollectiveError):
        group.give_up("an earlier fault")
    _runtime._groups.pop(process_group).transport.close()  # as if the process had been restarted
    for _ in range(2):
        time.sleep(0.25 * dist.get_rank())
        assert shardplug.group_of(process_group).all_reduce(torch.ones(1)) == 2
