"""SHARDPLUG_DISABLE turns off plugins, and never the tools that the core forwards to."""

import os
import subprocess
import sys
from pathlib import Path

PROGRAM = """
import contextlib, io, sys
import shardplug, shardplug.testing
from shardplug.cli import main

for command in "check doctor list-ops list-plugins list-sharders new-plugin run".split():
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        main([command, "--help"])
    assert out.getvalue().startswith(f"usage: shardplug {command}"), command
assert "torch" not in sys.modules

for module in (shardplug, shardplug.testing):
    assert all(hasattr(module, name) for name in module.__all__)
assert {"shard_module", "compile_module", "trace", "to_dtensor"} <= set(shardplug.__all__)
plugins = shardplug.op_table().plugins.values()
assert {plugin.state for plugin in plugins} == {"disabled"}
bundled = {p.name for p in plugins if p.bundled}
assert bundled == {"checkpoint", "ops", "parallel", "sharders", "shm"}
assert main(["list-plugins"]) == 0
"""


def test_the_tools_survive_when_everything_is_disabled():
    packages = [path.name for path in (Path(__file__).parents[2] / "plugins").iterdir()]
    env = {**os.environ, "SHARDPLUG_DISABLE": ",".join([*packages, "shardplug"])}
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], env=env, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    assert "SHARDPLUG_DISABLE names 'testing', which is not installed" in done.stderr
