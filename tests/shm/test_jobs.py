"""Deaths and namespaces, with real processes. The jobs are in jobs.py."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    command = [sys.executable, Path(__file__).with_name("jobs.py"), folder]
    with subprocess.Popen(command, start_new_session=True) as process:
        try:
            process.wait(90)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def read(job):
        found = {path.suffix[1:]: json.loads(path.read_text()) for path in folder.glob(f"{job}.*")}
        for report in (json.loads((folder / job).read_text()), *found.values()):
            assert "crash" not in report, report["crash"]
            if "skip" in report:
                pytest.skip(report["skip"])
        return {int(rank): report for rank, report in found.items()}

    return read


@pytest.mark.parametrize(
    ("job", "dead", "survivors"),
    [
        ("killed", 1, [0, 2]),
        ("killed_before_a_start", 1, [0]),
        ("killed_in_a_collective", 1, [0]),
        ("killed_in_a_pid_namespace", 1, [0]),
        ("store_host_killed_leaving_a_child", 0, [1, 2]),
        ("exited_early", 1, [0]),
    ],
)
def test_a_dead_rank_is_named_within_five_seconds(reports, job, dead, survivors):
    for rank in survivors:
        assert reports(job)[rank]["error"].startswith(f"rank {dead} died")
        assert reports(job)[rank]["waited"] < 5


def test_gloo_names_a_dead_rank_too(reports):
    for rank in (0, 2):
        report = reports("killed_on_gloo")[rank]
        assert report["transport"] == "gloo"
        assert report["error"].startswith("rank 1 may have died")
        assert report["waited"] < 5


@pytest.mark.parametrize("job", ["exited_after_its_last_collective", "small_memory"])
def test_jobs_that_work(reports, job):
    for rank in range(2):
        assert reports(job)[rank] == {"result": 2, "transport": "shm", "warnings": []}


@pytest.mark.parametrize(
    ("job", "reason"),
    [
        ("in_two_networks", "different network namespaces"),
        ("separate_memory", "do not share /dev/shm"),
        ("full_memory", "No space left on device"),
    ],
)
def test_jobs_that_fall_back(reports, job, reason):
    for rank in range(2):
        report = reports(job)[rank]
        assert (report["result"], report["transport"]) == (2, "gloo")
        (warning,) = report["warnings"]
        assert reason in warning
