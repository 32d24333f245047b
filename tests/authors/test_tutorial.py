"""docs/tutorial.md, followed to the letter in a new environment with borrowed packages."""

import os
import re
import site
import subprocess
import sys
import venv
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text()


def environment(folder):
    venv.create(folder, symlinks=True)
    lines = [f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages()]
    next(folder.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text("".join(lines))
    for name in ("pip", "pytest", "shardplug"):
        script = folder / "bin" / name
        script.write_text(f'#!/bin/sh\nexec "{folder}/bin/python" -P -m {name} "$@"\n')
        script.chmod(0o755)
    ours = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    # pip reads the second as "build isolation: no", so the build borrows hatchling too.
    offline = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}
    return {**ours, **offline, "PATH": f"{folder}/bin:{os.path.dirname(sys.executable)}:/bin"}


def test_the_tutorial(tmp_path):
    env, here, added, ran = environment(tmp_path / "env"), tmp_path, "", 0
    for language, block in re.findall(r"```(\w+)\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE):
        if language == "toml":
            assert block in (here / "pyproject.toml").read_text()
        elif language == "python":
            path = here / "src/shardplug_stats/__init__.py"
            path.write_text(path.read_text().removesuffix(added) + (added := f"\n\n{block}"))
        for step in block.split("$ ")[1:] if language == "console" else ():
            command, _, shown = step.partition("\n")
            if command.startswith("cd "):
                here /= command[3:]
                continue
            done = subprocess.run(
                command, shell=True, cwd=here, env=env, capture_output=True, text=True, timeout=600
            )
            pattern = ".*".join(map(re.escape, shown.replace("...\n", "...").split("...")))
            assert re.fullmatch(pattern, done.stdout, re.DOTALL), done.stdout + done.stderr
            assert done.returncode == ("FAILED" in shown), done.stderr
            ran += 1
    assert ran == 9
