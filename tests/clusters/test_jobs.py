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


def places(launcher, backend="gloo", per_host=2):
    """What each rank prints."""
    variables = [[str(n), "2", str(n % per_host), str(per_host)] for n in (0, 1)]
    return [[launcher, backend, n, 2, *variables[n]] for n in (0, 1)]


def test_srun_on_two_nodes_with_one_card_for_each_task(tmp_path):
    step = {
        "SLURM_JOB_ID": str(os.getpid()),
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_TASKS_PER_NODE": "1(x2)",
        "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
        "SLURM_LOCALID": "0",
        "SLURM_GPUS_PER_TASK": "1",
        "DEVICE": "sim",
    }
    tasks = [{"SLURM_PROCID": n, "SLURM_NODEID": n} for n in "01"]
    done = run_ranks(tmp_path, [step | task for task in tasks])
    expected = places("srun", "cpu:gloo,sim:simccl", per_host=1)
    assert [json.loads(each.stdout) for each in done] == expected
    assert not [each for each in done if "TransportWarning" in each.stderr]


def test_torchrun_with_one_card_for_two_ranks_warns(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    torchrun += [f"--master-port={free_port()}", "--nproc-per-node=2"]
    done = run([*torchrun, JOB, tmp_path], {"DEVICE": "sim"})
    assert sorted(map(json.loads, done.stdout.splitlines())) == places("torchrun")
    assert "TransportWarning: sim tensors will travel through the host" in done.stderr


def test_open_mpi_or_where_it_is_not_installed_its_variables(tmp_path):
    def variables(rank):
        place = {"RANK": rank, "LOCAL_RANK": rank, "SIZE": "2", "LOCAL_SIZE": "2"}
        named = {f"OMPI_COMM_WORLD_{name}": value for name, value in place.items()}
        return named | {"PMIX_NAMESPACE": f"prterun-localhost-{os.getpid()}@1"}

    if shutil.which("ompi_info"):
        mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2"]
        done = [
            run([*mpirun, sys.executable, JOB, tmp_path], {"OMPI_MCA_oob_tcp_if_include": "lo"})
        ]
    else:
        done = run_ranks(tmp_path, [variables(rank) for rank in "01"])
    lines = [line for each in done for line in each.stdout.splitlines()]
    assert sorted(map(json.loads, lines)) == places("mpirun")
