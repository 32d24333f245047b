"""Whole jobs on loopback, with the variables that each launcher gives its ranks."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.cli.test_restarts import free_port

JOB = Path(__file__).parent / "job.py"


def run(command, variables):
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "SHARDPLUG_TIMEOUT": "120"} | variables
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    return done


def run_ranks(tmp_path, ranks):
    with ThreadPoolExecutor(len(ranks)) as pool:
        return list(pool.map(lambda env: run([sys.executable, JOB, tmp_path], env), ranks))


def places(launcher, per_host=2):
    return [[launcher, n, 2, str(n), "2", str(n % per_host), str(per_host)] for n in (0, 1)]


def test_srun_on_two_nodes_with_one_card_for_each_task(tmp_path):
    step = {
        "SLURM_JOB_ID": str(os.getpid()),
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_TASKS_PER_NODE": "1(x2)",
        "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
        "SLURM_LOCALID": "0",
    }
    tasks = [{"SLURM_PROCID": n, "SLURM_NODEID": n, "PRETEND_CARDS": n} for n in "01"]
    done = run_ranks(tmp_path, [step | task for task in tasks])
    assert [json.loads(each.stdout) for each in done] == places("srun", per_host=1)
    assert [each.stderr for each in done] == [f"cpu:gloo,cuda:nccl on card {n}\n" * 2 for n in "01"]


def test_torchrun_with_one_card_for_two_ranks_warns(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    torchrun += [f"--master-port={free_port()}", "--nproc-per-node=2"]
    done = run([*torchrun, JOB, tmp_path], {"PRETEND_CARDS": "a"})
    assert sorted(map(json.loads, done.stdout.splitlines())) == places("torchrun")
    assert done.stderr.count("gloo on card a") == 4
    assert done.stderr.count("TransportWarning: cuda tensors will travel through the host") == 4


def test_open_mpi_or_where_it_is_not_installed_its_variables(tmp_path):
    def variables(rank):
        place = {"RANK": rank, "LOCAL_RANK": rank, "SIZE": "2", "LOCAL_SIZE": "2"}
        named = {f"OMPI_COMM_WORLD_{name}": value for name, value in place.items()}
        return named | {"PMIX_NAMESPACE": f"prterun-localhost-{os.getpid()}@1"}

    if shutil.which("ompi_info"):
        options = ["--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo"]
        done = [run(["mpirun", *options, "-n", "2", sys.executable, JOB, tmp_path], {})]
    else:
        done = run_ranks(tmp_path, [variables(rank) for rank in "01"])
    lines = [line for each in done for line in each.stdout.splitlines()]
    assert sorted(map(json.loads, lines)) == places("mpirun")
