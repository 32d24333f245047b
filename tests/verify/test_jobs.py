"""`shardplug run --verify` as a real job, and `verify` on what is slow to import."""

import subprocess
import sys

import pytest
import torch
from tests.transformers import zoo
from torch import nn

import shardplug
from shardplug import verify
from shardplug.cli import main

SCRIPT = """\
import sys, torch, shardplug
if sys.argv[1:] == ["wrong"]:
    sin = shardplug.sharded_op(torch.sin)(lambda input: input.tanh())
    shardplug.register_plugin(sys.modules[__name__], "mine")
elif sys.argv[1:] == ["unequal"]:
    shardplug.ones(shardplug.ChunkShardingSpec(0, [0, 1]), 4 + shardplug.group_of().rank)
shardplug.ones(shardplug.ChunkShardingSpec(0, [0, 1]), 1000).exp()
x = shardplug.ones(shardplug.ChunkShardingSpec(0, [0, 1]), 4, requires_grad=True)
x.sin().sum().backward()
"""


def run(folder, *arguments):
    (folder / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "shardplug", "run", "--verify", "-n", "2", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
    return done.returncode, done.stderr


def test_a_right_program(tmp_path):
    status, printed = run(tmp_path, "--verify-limit", "999", "script.py")
    assert status == 0
    assert printed.splitlines() == [
        f"shardplug verify: not compared: torch.Tensor.exp at {tmp_path}/script.py:7, 1 time: "
        "too large: its tensors take over 999 bytes",
        "shardplug verify: 2 sharded calls and 2 backward calls matched dense torch; 1 not "
        "compared, as listed above",
    ]


def test_a_wrong_plugin(tmp_path):
    status, printed = run(tmp_path, "script.py", "wrong")
    assert status == 1
    assert printed.count("torch.Tensor.sin differs from dense torch") == 1
    assert f"at {tmp_path}/script.py:9\n" in printed
    assert "the plugin 'mine'" in printed
    assert printed.count("  File ") == 1  # the traceback ends at the user's own frame


def test_a_mismatch_in_a_bundled_plugin_also_ends_at_the_users_frame(tmp_path):
    status, printed = run(tmp_path, "script.py", "unequal")
    assert status == 1
    assert "MismatchError" in printed
    assert printed.count("  File ") == 1


@pytest.mark.parametrize("options", [["--verify-limit", "9"], ["--verify", "--verify-limit", "0"]])
def test_bad_options(options, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", "-n", "2", *options, __file__])
    assert "--verify-limit" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.ranks(2)
def test_a_llama():
    model, ids = (
        zoo.sharded_copy(zoo.build("llama", eos_token_id=None)),
        torch.tensor([[3, 5, 7, 2]]),
    )
    with verify() as report:
        model(ids, labels=ids).loss.backward()
        model.generate(ids, max_new_tokens=2, do_sample=True)
    assert report.backward > 20 and not report.skipped


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The .grad attribute")
def test_a_compiled_module_runs_eagerly_and_is_compared():
    model = nn.Sequential(nn.Linear(8, 33), nn.GELU(), nn.Linear(33, 8))
    shardplug.shard_module(model, shardplug.auto_plan(model))
    shardplug.compile_module(model, backend="aot_eager", fullgraph=True)
    with verify() as report:
        for _ in range(3):
            model(torch.ones(4, 8)).sum().backward()
    assert (report.forward, report.backward) == (9, 9)
    assert f"not seen: the compiled code of the module at {__file__}" in str(report)
