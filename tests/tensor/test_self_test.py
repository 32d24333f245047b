"""The self-test notices the loss of any one wrapper, and shardplug then refuses to run."""

import json
import subprocess
import sys

import pytest
import torch

import shardplug
from shardplug._patches import self_test
from shardplug.cli import main
from shardplug.errors import UnsupportedTorchError

# It finds what importing shardplug changes in torch, so a new wrapper with no probe fails here.
TAKE_EACH_AWAY = """
import inspect, json, sys, torch, torch.func, torch.utils.checkpoint

modules = [module for name, module in sys.modules.items() if name.partition(".")[0] == "torch"]
classes = {x for each in modules for x in list(vars(each).values()) if issubclass(type(x), type)}
before = {owner: dict(vars(owner)) for owner in (*modules, *classes)}

from shardplug._api import _patches

def is_ours(value):
    code = getattr(value, "fget", None) or getattr(value, "__func__", None) or value
    home = code.__globals__["__name__"] if inspect.isfunction(code) else type(value).__module__
    return home.startswith("shardplug")

assert _patches.self_test.failures() == []
noticed = {}
for owner, old in before.items():
    for name, new in list(vars(owner).items()):
        if new is not old.get(name) and is_ours(new):
            setattr(owner, name, old[name]) if name in old else delattr(owner, name)
            noticed[f"{owner.__name__}.{name}"] = _patches.self_test.failures.__wrapped__()
            setattr(owner, name, new)
print(json.dumps(noticed))
"""


def test_each_wrapper_has_a_probe_that_fails_without_it():
    run = [sys.executable, "-W", "ignore", "-c", TAKE_EACH_AWAY]
    noticed = json.loads(subprocess.run(run, stdout=subprocess.PIPE, timeout=120).stdout)
    assert {"BackwardCFunction.__init__", "Tensor.data", "torch.autograd._make_grads"} < {*noticed}
    # Without these, clipping takes more collectives, and gives the same values.
    for_speed = {"torch.nn.utils.clip_grad._get_total_norm", "torch.nn.utils.get_total_norm"}
    assert {name for name, failures in noticed.items() if not failures} == for_speed


@pytest.fixture
def again():
    shardplug.ShardedTensor  # noqa: B018 (it installs the wrappers)
    self_test.failures.cache_clear()
    yield
    self_test.failures.cache_clear()


def test_a_torch_that_goes_around_a_wrapper_is_refused(again, monkeypatch, capsys):
    monkeypatch.delattr(torch.autograd.function.BackwardCFunction, "__init__")
    assert main(["doctor", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert report["wrappers"] == "failed" and "custom autograd Functions" in report["problems"][0]


@pytest.mark.ranks(2)
def test_nothing_can_be_sharded_on_such_a_torch(monkeypatch):
    monkeypatch.delattr(torch.autograd.function.BackwardCFunction, "__init__")
    monkeypatch.setattr(self_test, "failures", self_test.failures.__wrapped__)
    spec, group = shardplug.ChunkShardingSpec(0, [0, 1]), torch.distributed.new_group()
    for _ in range(2):
        with pytest.raises(UnsupportedTorchError, match=r"autograd Functions.*torch 2\.11 to 2\."):
            shardplug.ones(spec, 3, process_group=group)


def test_a_torch_that_has_moved_a_slow_module_is_refused(again, monkeypatch, tmp_path):
    monkeypatch.setattr(torch, "__file__", str(tmp_path / "__init__.py"))
    failed = {failure.partition(" (")[0] for failure in self_test.failures()}
    assert {"fully_shard", "async_save", "torch.compile"} < failed


@pytest.mark.parametrize(
    "context",
    [
        torch.no_grad,
        torch.inference_mode,
        torch._C.DisableTorchFunctionSubclass,
        lambda: torch.device("meta"),
        lambda: torch.autocast("cpu"),
        lambda: torch.autograd.graph.saved_tensors_hooks(lambda x: 1 / 0, lambda x: x),
    ],
)
def test_it_passes_wherever_the_first_use_is_and_draws_nothing(again, context):
    state = torch.get_rng_state()
    with context():
        assert self_test.failures() == []
    assert torch.equal(torch.get_rng_state(), state)
