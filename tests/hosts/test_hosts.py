import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from torch.distributed.device_mesh import init_device_mesh

import shardplug

HERE = Path(__file__).parent
ISOLATED = "unshare --map-root-user --net --mount --pid --fork --kill-child --mount-proc"


@pytest.mark.ranks(4)
def test_tensor_parallel_inside_data_parallel_on_a_mesh():
    assert runpy.run_path(str(HERE / "job.py"))["check"]() == ["shm"] * 3
    with pytest.raises(ValueError, match="one dimension"):
        shardplug.group_of(init_device_mesh("cpu", (2, 2)))


def test_two_hosts_of_two_ranks():
    tools = shutil.which("ip") and shutil.which("unshare")
    if not tools or subprocess.run([*ISOLATED.split(), "true"], capture_output=True).returncode:
        pytest.skip("this needs iproute2, and permission to make namespaces")
    command = [*ISOLATED.split(), "bash", HERE / "two_hosts.sh", sys.executable, HERE / "job.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    lines = [f"host{host} equals dense on gloo shm gloo" for host in (0, 0, 1, 1)]
    assert sorted(done.stdout.splitlines()) == lines
