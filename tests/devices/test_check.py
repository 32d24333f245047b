"""`shardplug check --device sim` finds what only an accelerator shows."""

import json
import os
import subprocess
import sys

import pytest
from tests.authors.plugins import PRELUDE
from tests.devices.hardware import DEVICE
from tests.plugins.fakes import Site

pytestmark = pytest.mark.skipif(DEVICE != "sim", reason="it only ever uses the simulation")

PLUGIN = """
import shardplug
from torch import nn

def local(x, function):
    return shardplug.from_layout(function(x.local_tensor()), shardplug.layout_of(x))

@torch.overrides.wrap_torch_function(lambda x: (x,))
def right(x): return 2 * x

@torch.overrides.wrap_torch_function(lambda x: (x,))
def on_the_host(x): return 2 * x

@torch.overrides.wrap_torch_function(lambda x: (x,))
def waiting(x): return 2 * x

@sharded_op(right)
def _right(x): return local(x, lambda x: 2 * x)

@sharded_op(on_the_host)
def _on_the_host(x): return local(x, lambda x: 2 * x * torch.ones(x.shape, dtype=x.dtype))

@sharded_op(waiting)
def _waiting(x): return local(x, lambda x: int(x.new_ones((), dtype=torch.long)) * 2 * x)

@torch.overrides.wrap_torch_function(lambda x, y: (x, y))
def two_steps(x, y): return torch.rand_like(x) * y

@sharded_op(two_steps)
def _two_steps(x, y): return torch.rand_like(x) * y

@hookimpl
def shardplug_samples():
    yield from (partial(op, torch.randn(3)) for op in (right, on_the_host, waiting))
    yield partial(two_steps, torch.randn(3), torch.randn(3))

class Forgetful(shardplug.Sharder):
    name = "forgetful"

    def shard(self, module):
        rows = shardplug.ChunkShardingSpec(0, shardplug.group_of(self.process_group).ranks)
        shardplug.shard_parameter(module.cpu(), "weight", rows)
        return module

@hookimpl
def shardplug_sharders():
    return [Forgetful]

@hookimpl
def shardplug_sample_modules():
    yield Forgetful(), partial(nn.Linear(2, 3), torch.randn(2, 2))
"""


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("site"))
    site.install("placing", PRELUDE + PLUGIN)
    arguments = "-m shardplug check placing --device sim --ranks 2 --depth 1 --timeout 300 --json"
    done = subprocess.run(
        [sys.executable, *arguments.split()],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [site.path, *sys.path]))},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 1, done.stderr
    found = json.loads(done.stdout)
    assert found["device"] == "sim"
    rows = {row["op"].rpartition(".")[2]: row for row in found["ops"]}
    return rows | {row["sharder"]: row for row in found["sharders"]}


def test_a_right_op_passes(report):
    row = report["right"]
    assert (row["status"], row["notes"]) == ("passed", [])
    assert 0 < row["device_cases"] < row["cases"]


def test_a_tensor_on_the_wrong_device_fails(report):
    row = report["on_the_host"]
    assert row["error"].startswith("on sim: ") and "the same device" in row["error"]
    assert 'ranks(2, device="sim")' in row["code"] and 'a = a.to(device="sim")' in row["code"]


def test_a_wait_gets_a_note_with_its_line(report):
    row = report["waiting"]
    assert row["status"] == "passed"
    (note,) = row["notes"]
    assert note.startswith("it makes the host wait more than dense does: item at ")
    assert "placing" in note


def test_a_random_step_that_some_cuts_leave_plain_passes(report):
    row = report["two_steps"]
    assert (row["status"], row["error"]) == ("passed", None) and row["device_cases"]


def test_a_sharder_that_leaves_the_device_fails(report):
    row = report["forgetful"]
    assert row["status"] == "failed" and row["cases"]
    assert row["error"].endswith(", on sim")
