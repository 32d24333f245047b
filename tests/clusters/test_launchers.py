"""What `find_job` and `init` make of each launcher's variables, without starting a job."""

import os
import socket
import sys

import pytest
import torch.distributed as dist

import shardplug
from shardplug import find_job
from shardplug.cli import main
from shardplug.errors import CollectiveError, LaunchWarning

# What a batch script sees. Each task of a step sees it too, under the step's own variables.
SBATCH = {
    "SLURM_JOB_ID": "4711",
    "SLURM_JOB_NODELIST": "gpu[01-04]",
    "SLURM_NTASKS": "16",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
    "SLURM_NODEID": "0",
    "SLURM_TASKS_PER_NODE": "4(x4)",
}
SRUN = SBATCH | {
    "SLURM_STEP_ID": "3",
    "SLURM_STEP_NODELIST": "gpu[02-04]",
    "SLURM_STEP_NUM_TASKS": "11",
    "SLURM_STEP_TASKS_PER_NODE": "4(x2),3",
    "SLURM_PROCID": "9",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "2",
}
FIRST_TASK = SRUN | {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}
MPIRUN = {
    "OMPI_COMM_WORLD_RANK": "5",
    "OMPI_COMM_WORLD_SIZE": "8",
    "OMPI_COMM_WORLD_LOCAL_RANK": "1",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "4",
}
OPEN_MPI_4 = MPIRUN | {"OMPI_MCA_orte_hnp_uri": "15600.0;tcp://192.0.2.7,192.0.2.8:41783"}
OPEN_MPI_5 = MPIRUN | {"PMIX_NAMESPACE": "prterun-big-node-7-12291@1"}
HYDRA = {"PMI_RANK": "3", "PMI_SIZE": "4", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}
TORCHRUN = {
    "RANK": "6",
    "WORLD_SIZE": "8",
    "LOCAL_RANK": "2",
    "LOCAL_WORLD_SIZE": "4",
    "MASTER_ADDR": "head",
    "MASTER_PORT": "29500",
    "TORCHELASTIC_RUN_ID": "none",
}


@pytest.fixture
def under(monkeypatch):
    """Replace the environment, and return the job that it describes."""

    def under(variables, **more):
        monkeypatch.setattr(os, "environ", variables | more)
        return find_job()

    return under


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (TORCHRUN, ("torchrun", 6, 8, 2, 4, "head")),
        ({"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "-1"}, ("env", 1, 2, None, None, None)),
        (SRUN, ("srun", 9, 11, 1, 3, "gpu02")),
        (SRUN | {"MASTER_ADDR": "fast02"}, ("srun", 9, 11, 1, 3, "fast02")),
        (SRUN | {"PMI_RANK": "9", "PMI_SIZE": "11"}, ("srun", 9, 11, 1, 3, "gpu02")),
        (SRUN | {"WORLD_SIZE": "16"}, ("srun", 9, 11, 1, 3, "gpu02")),
        (FIRST_TASK | {"SLURM_STEP_TASKS_PER_NODE": "11"}, ("srun", 0, 11, 0, 11, "127.0.0.1")),
        (OPEN_MPI_4, ("mpirun", 5, 8, 1, 4, "192.0.2.7")),
        (OPEN_MPI_5, ("mpirun", 5, 8, 1, 4, "big-node-7")),
        (OPEN_MPI_4 | {"OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, ("mpirun", 5, 8, 1, 8, "127.0.0.1")),
        (HYDRA, ("mpirun", 3, 4, 1, 2, None)),
        # One launcher inside another
        (SRUN | TORCHRUN, ("torchrun", 6, 8, 2, 4, "head")),
        (OPEN_MPI_4 | TORCHRUN, ("torchrun", 6, 8, 2, 4, "head")),
        (SRUN | OPEN_MPI_4, ("mpirun", 5, 8, 1, 4, "192.0.2.7")),
        (SRUN | HYDRA, ("mpirun", 3, 4, 1, 2, "gpu01")),
    ],
)
def test_a_ranks_place(under, variables, expected):
    job = under(variables)
    assert (
        job.launcher,
        job.rank,
        job.size,
        job.local_rank,
        job.local_size,
        job.address,
    ) == expected


@pytest.mark.parametrize(
    ("hosts", "first"),
    [
        ("a", "a"),
        ("a-1,b[2-3]", "a-1"),
        ("n[007,009-012],m1", "n007"),
        ("rack[1-2]-gpu[07,09].site,login", "rack1-gpu07.site"),
    ],
)
def test_slurms_lists_of_hosts(under, hosts, first):
    assert under(SRUN, SLURM_STEP_NODELIST=hosts).address == first


def test_the_ranks_of_a_job_share_a_port_that_other_jobs_do_not_have(under):
    assert under(SRUN).port == under(FIRST_TASK).port
    jobs = [SRUN, SRUN | {"SLURM_STEP_ID": "4"}, SRUN | {"SLURM_JOB_ID": "4712"}]
    assert len({under(job).port for job in [*jobs, OPEN_MPI_4, OPEN_MPI_5]}) == 5
    assert under(SRUN, MASTER_PORT="1234").port == 1234


@pytest.mark.parametrize(
    "variables",
    [
        {},
        SBATCH,
        {"SLURM_JOB_ID": "4711", "SLURM_NTASKS": "16"},  # salloc, on the login node
        FIRST_TASK | {"SLURM_STEP_ID": str(0xFFFFFFFA)},  # salloc, in an interactive step
        FIRST_TASK | {"SLURM_STEP_NUM_TASKS": "1"},
        SBATCH | TORCHRUN | {"RANK": "0", "WORLD_SIZE": "1"},
        {"LOCAL_RANK": "-1"},
    ],
)
def test_one_process_that_is_meant_to_be_alone(under, variables):
    job = under(variables)
    assert (job.rank, job.size, job.doubt) == (0, 1, None)


@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        (SRUN | {"RANK": "0", "WORLD_SIZE": "1"}, "srun started 11 processes, but WORLD_SIZE is 1"),
        (MPIRUN | TORCHRUN | {"RANK": "0", "WORLD_SIZE": "1"}, "mpirun started 8 processes"),
        (SBATCH | {"WORLD_SIZE": "16"}, "WORLD_SIZE is 16, but"),
        ({"PMIX_RANK": "2"}, "PMIX_RANK is 2"),
        (FIRST_TASK | {"SLURM_PTY_PORT": "1", "SLURM_TASK_PID": "1"}, "started by hand"),
    ],
)
def test_a_world_of_one_under_a_launcher_is_never_silent(under, monkeypatch, variables, reason):
    made = []
    under(variables)
    monkeypatch.setattr(os, "isatty", lambda fd: True)
    monkeypatch.setattr(dist, "is_initialized", lambda: False)
    monkeypatch.setattr(dist, "init_process_group", lambda *_, **options: made.append(options))
    with pytest.warns(LaunchWarning, match=f"runs alone.*{reason}"):
        shardplug.init()
    assert [options["world_size"] for options in made] == [1]


def test_python_as_the_task_of_a_step_with_a_terminal_joins_it(under, monkeypatch):
    monkeypatch.setattr(os, "isatty", lambda fd: True)
    assert under(FIRST_TASK, SLURM_PTY_PORT="1", SLURM_TASK_PID=str(os.getpid())).size == 11


@pytest.mark.parametrize(
    ("variables", "error", "message"),
    [
        (TORCHRUN | {"RANK": "8"}, ValueError, "RANK is 8 and WORLD_SIZE is 8"),
        (SRUN | {"MASTER_PORT": "http"}, ValueError, "MASTER_PORT must be a number, not 'http'"),
        (SRUN | {"MASTER_PORT": "70000"}, ValueError, "MASTER_PORT must be from 1 to 65535"),
        (MPIRUN, ValueError, "mpirun started 8 ranks, but .* set MASTER_ADDR"),
        (HYDRA | {"MASTER_ADDR": "head"}, ValueError, "set MASTER_PORT"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, ValueError, "MASTER_ADDR"),
    ],
)
def test_a_job_that_cannot_be_joined_is_refused(monkeypatch, variables, error, message):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(dist, "is_initialized", lambda: False)
    with pytest.raises(error, match=message):
        shardplug.init()


def test_a_port_that_is_taken(under, monkeypatch):
    monkeypatch.setattr(dist, "is_initialized", lambda: False)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        under(FIRST_TASK, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(taken.getsockname()[1]))
        with pytest.raises(CollectiveError, match=r"cannot listen .* MASTER_PORT to a port"):
            shardplug.init()


def test_windows_is_refused(monkeypatch, capsys):
    init = shardplug.init
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        with pytest.raises(NotImplementedError, match=r"Windows is not supported.*WSL"):
            init()
        assert [main([command]) for command in ("run", "doctor")] == [1, 1]
    assert capsys.readouterr().err.count("shardplug: Windows is not supported") == 2


@pytest.mark.ranks(2)
def test_windows_is_refused_in_a_group_of_the_scripts_own():
    own = dist.new_group()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(NotImplementedError, match="Windows"):
        patch.setattr(sys, "platform", "win32") or shardplug.group_of(own)


def test_doctor_shows_the_job_without_joining_it(monkeypatch, capsys):
    for name, value in SRUN.items():
        monkeypatch.setenv(name, value)
    assert main(["doctor"]) == 0
    line = f"launcher    srun: rank 9 of 11, meeting at gpu02:{find_job().port}"
    assert line in capsys.readouterr().out.splitlines()
