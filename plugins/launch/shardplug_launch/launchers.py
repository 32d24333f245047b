"""Reads this process's place in a job from the variables that its launcher sets."""

import os
import re
import zlib
from dataclasses import dataclass, replace

_LOOPBACK = "127.0.0.1"
# Ports that the kernel does not hand out to clients, and that leave out torchrun's 29500.
_PORTS = range(20000, 29000)
# SLURM gives step ids from here up to what is no job step, such as the shell of `salloc`.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
# A process is one of several if one of these exceeds its value, whatever else is missing.
_SIGNS_OF_OTHERS = {
    **dict.fromkeys(("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"), 1),
    **dict.fromkeys(("RANK", "LOCAL_RANK", "SLURM_PROCID", "PMIX_RANK", "PALS_RANKID"), 0),
}


@dataclass(frozen=True)
class Job:
    """A process's place among those that were started together."""

    launcher: str | None = None
    """One of "torchrun", "srun" and "mpirun", "env" if something else set `RANK`, or None."""
    rank: int = 0
    size: int = 1
    local_rank: int | None = None
    """The rank among the processes on this host, if the launcher tells."""
    local_size: int | None = None
    address: str | None = None
    """The host of rank 0, at which the ranks meet, if it is known."""
    port: int | None = None
    name: str | None = None
    """What the launcher calls this job, if the ranks need that to tell it from another."""
    doubt: str | None = None
    """For a process that is alone, the reason to think that it was not meant to be."""


def find_job() -> Job:
    """This process's place in its job, as `init` will see it. It does not communicate."""
    # Launchers nest in this order: srun starts mpirun's daemons, and either may start torchrun.
    jobs = [job for read in (_torchrun, _open_mpi, _hydra, _srun, _pmi) if (job := read())]
    if not jobs:
        names = (name for name, most in _SIGNS_OF_OTHERS.items() if _exceeds(name, most))
        if name := next(names, None):
            return Job(doubt=f"{name} is {os.environ[name]}, but RANK or WORLD_SIZE is not set")
        return Job()
    job, outer = jobs[0], jobs[-1]
    if job.size == 1 and outer.size > 1 and job.launcher in ("torchrun", "env"):
        doubt = f"{outer.launcher} started {outer.size} processes, but WORLD_SIZE is 1"
        return replace(job, doubt=doubt)
    if job.size == 1:
        return replace(job, address=None, port=None)
    address, port = os.environ.get("MASTER_ADDR") or job.address, _number("MASTER_PORT")
    if port is not None and not 0 < port < 2**16:
        raise ValueError(f"cannot join the job: MASTER_PORT must be from 1 to 65535, not {port}")
    return replace(job, address=address, port=port or job.port)


def export(job: Job) -> None:
    """Set torchrun's variables, which scripts and libraries read under any launcher."""
    values = {
        "RANK": job.rank,
        "WORLD_SIZE": job.size,
        "LOCAL_RANK": job.local_rank,
        "LOCAL_WORLD_SIZE": job.local_size,
        "MASTER_ADDR": job.address,
        "MASTER_PORT": job.port,
    }
    os.environ.update({name: str(value) for name, value in values.items() if value is not None})


def _torchrun() -> Job | None:
    launcher = "torchrun" if "TORCHELASTIC_RUN_ID" in os.environ else "env"
    return _read(launcher, "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


def _open_mpi() -> Job | None:
    names = (f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
    if (job := _read("mpirun", *names)) is None:
        return None
    # Rank 0 most often runs where mpirun does. Open MPI 4 gives that host's address, and 5 has
    # its name in the name of the job.
    uri, name = os.environ.get("OMPI_MCA_orte_hnp_uri", ""), os.environ.get("PMIX_NAMESPACE", "")  # noqa: SIM112
    found = re.search(r"tcp://([\d.]+)", uri) or re.fullmatch(r"prterun-(.+)-\d+@\d+", name)
    return _with_meeting(job, found[1] if found else _first_host("SLURM_JOB_NODELIST"), uri + name)


def _hydra() -> Job | None:
    """The mpirun of MPICH and of Intel MPI."""
    return _pmi() if "MPI_LOCALNRANKS" in os.environ else None


def _pmi() -> Job | None:
    """Any launcher that speaks PMI. It comes last, because srun may set these variables too."""
    if job := _read("mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"):
        # Nothing names the job, so only a job's own MASTER_PORT keeps it apart from another.
        return _with_meeting(job, _first_host("SLURM_JOB_NODELIST"), None)
    return None


def _srun() -> Job | None:
    # A batch script also has SLURM_PROCID and SLURM_NTASKS, but it is no step.
    step = _number("SLURM_STEP_ID" if "SLURM_STEP_ID" in os.environ else "SLURM_STEPID")
    if step is not None and step >= _FIRST_SPECIAL_STEP:
        return None
    size = "SLURM_STEP_NUM_TASKS"
    size = size if size in os.environ or step is None else "SLURM_NTASKS"
    if (job := _read("srun", "SLURM_PROCID", size, "SLURM_LOCALID")) is None:
        return None
    if job.size > 1 and job.rank == 0 and _is_typed_in_a_step():
        return Job(doubt=f"it was started by hand in the first of srun's {job.size} tasks")
    tasks = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    by_node = [int(count) for count, nodes in tasks for _ in range(int(nodes or 1))]
    node = _number("SLURM_NODEID") or 0
    job = replace(job, local_size=by_node[node] if node < len(by_node) else None)
    host = _first_host("SLURM_STEP_NODELIST") or _first_host("SLURM_JOB_NODELIST")
    return _with_meeting(job, host, f"{os.environ.get('SLURM_JOB_ID')}.{step}")


def _is_typed_in_a_step() -> bool:
    """Whether this runs in the shell of `srun --pty bash`, whose other tasks have ended."""
    is_the_task = _number("SLURM_TASK_PID") == os.getpid()
    return "SLURM_PTY_PORT" in os.environ and os.isatty(0) and not is_the_task


def _read(launcher: str, rank_name: str, size_name: str, *local_names: str) -> Job | None:
    """The job that these variables describe, or None unless the first two are set."""
    if not (os.environ.get(rank_name) and os.environ.get(size_name)):
        return None
    rank, size = _number(rank_name), _number(size_name)
    if rank is None or size is None or rank >= size:
        raise ValueError(
            f"cannot join the job: {rank_name} is {os.environ[rank_name]} and {size_name} is "
            f"{os.environ[size_name]}, but ranks count from 0 and must be less than the size"
        )
    local_rank, local_size, *_ = *map(_number, local_names), None
    return Job(launcher, rank, size, local_rank, local_size)


def _with_meeting(job: Job, host: str | None, name: str | None) -> Job:
    """Add an address, and a port that all ranks derive alike and that another job seldom has."""
    port = _PORTS[zlib.crc32(name.encode()) % len(_PORTS)] if name else None
    address = _LOOPBACK if job.local_size == job.size else host
    return replace(job, address=address, port=port, name=name)


def _first_host(name: str) -> str | None:
    """The first host in a list of SLURM's, such as "rack[1-2]-gpu[07,09-12],login"."""
    hosts = re.sub(r"\[(\d+)[^\]]*\]", r"\1", os.environ.get(name, ""))
    return hosts.partition(",")[0] or None


def _number(name: str) -> int | None:
    """A variable's value, or None if it is unset or negative, which means the same."""
    text = os.environ.get(name, "").strip()
    try:
        return int(text) if text and int(text) >= 0 else None
    except ValueError:
        raise ValueError(f"cannot join the job: {name} must be a number, not {text!r}") from None


def _exceeds(name: str, most: int) -> bool:
    text = os.environ.get(name, "")
    return text.isdecimal() and int(text) > most
