"""Builds the two optional C extensions. Where it cannot, the wheel is pure and says why."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ROOT = Path(__file__).parent
PACKAGE = ROOT / "plugins" / "shm" / "shardplug_shm"
# Each package with a `csrc` folder, and its place in the wheel.
PACKAGES = {PACKAGE: PACKAGE.name, ROOT / "core" / "shardplug" / "_tensor": "shardplug/_tensor"}
EXTENSION = "_native.abi3.so"
NOTE = "not_built.txt"
# Without -fno-trapping-math, GCC leaves the float16 loops scalar. It changes no result.
FLAGS = ["-std=gnu11", "-O3", "-fno-trapping-math", "-fPIC", "-shared", "-fvisibility=hidden"]


class BuildError(Exception):
    """Why there is no extension, in one line."""


def compile_extension(
    target: Path, extra_flags: Sequence[str] = (), package: Path = PACKAGE
) -> None:
    """Compile with `CC`, `CFLAGS` and `LDFLAGS` where they are set."""
    if sys.platform != "linux":
        raise BuildError("it needs Linux")
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise BuildError("free-threaded Python has no stable ABI")
    found = next(filter(shutil.which, ("cc", "gcc", "clang")), "cc")
    compiler = shlex.split(os.environ.get("CC", "")) or [found]
    command = [*compiler, *FLAGS, *extra_flags]
    command += [f"-I{sysconfig.get_path(name)}" for name in ("include", "platinclude")]
    command += shlex.split(f"{os.environ.get('CFLAGS', '')} {os.environ.get('LDFLAGS', '')}")
    command += [*map(str, sorted(package.glob("csrc/*.c"))), "-o", str(target)]
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(f"cannot run the C compiler {compiler[0]!r}: {error.strerror}") from None
    if result.returncode or not target.exists():
        errors = (line for line in result.stderr.splitlines() if "error" in line)
        why = next(errors, f"exit status {result.returncode}").removeprefix(f"{package}/")
        raise BuildError(f"the C compiler {compiler[0]!r} failed: {why}")


class ExtensionHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        for package in PACKAGES:
            self._build(package, version, build_data)

    def _build(self, package: Path, version: str, build_data: dict[str, Any]) -> None:
        product = Path(tempfile.mkdtemp(dir=self._scratch.name), EXTENSION)
        try:
            compile_extension(product, package=package)
        except BuildError as error:
            self.app.display_warning(f"building {PACKAGES[package]} without its C: {error}")
            product = product.with_name(NOTE)
            product.write_text(f"{error}\n")
        else:
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data.update(pure_python=False, tag=f"cp311-abi3-{platform}")

        if version == "editable":
            # Unlink rather than overwrite: a running process may have the old one mapped.
            for name in (EXTENSION, NOTE):
                (package / name).unlink(missing_ok=True)
            shutil.copy(product, package)
        else:
            build_data["force_include"][str(product)] = f"{PACKAGES[package]}/{product.name}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
