"""Runs the C code under GCC's sanitizers, and fails on their first report.

    python tests/shm/sanitize.py [--collectives 60000] [--only thread|address]

address: the soak, on a build of the extension with ASan and UBSan.
thread:  the protocol between threads, under TSan, and again under ASan and UBSan.
"""

import argparse
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
BUILD = runpy.run_path(str(HERE.parents[1] / "hatch_build.py"))
STRICT = ["-O1", "-g", "-Wall", "-Wextra", "-Werror", "-fno-sanitize-recover=all"]
ADDRESS = ["-fsanitize=address,undefined"]
# The fences only decide who wakes whom, so TSan need not model them. It cannot start with ifuncs.
THREAD = ["-fsanitize=thread", "-Wno-tsan", "-DCLONED="]


def library(name):
    """The path of one of GCC's libraries, or None."""
    if not shutil.which("gcc"):
        return None
    path = subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
    return path if os.path.isabs(path) else None


def check_threads(folder, collectives):
    source = BUILD["PACKAGE"] / "csrc"
    files = [HERE / "threads.c", *(path for path in source.glob("*.c") if path.stem != "module")]
    for flags in (THREAD, ADDRESS):
        program = folder / "threads"
        command = ["gcc", *STRICT, *flags, "-pthread", f"-I{source}", *files, "-o", program]
        subprocess.run(command, check=True)
        # Older TSan runtimes cannot start under recent kernels' address randomisation.
        fixed = ["setarch", "-R"]
        if not shutil.which("setarch") or subprocess.run([*fixed, "true"]).returncode:
            fixed = []
        env = {**os.environ, "TSAN_OPTIONS": "halt_on_error=1"}
        subprocess.run([*fixed, program, str(collectives)], check=True, env=env)


def check_extension(folder, collectives, ranks):
    package = folder / BUILD["PACKAGE"].name
    shutil.copytree(BUILD["PACKAGE"], package, ignore=shutil.ignore_patterns("*.so"))
    os.environ["CC"] = "gcc"
    BUILD["compile_extension"](package / BUILD["EXTENSION"], [*STRICT, *ADDRESS])
    env = {
        **os.environ,
        "PYTHONPATH": str(folder),
        # ASan must load first, and must find the C++ runtime that torch throws with.
        "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so.6') or ''}",
        "ASAN_OPTIONS": "detect_leaks=0",  # Python and torch free little at exit
    }
    command = [sys.executable, HERE / "soak.py", "--any-memory", f"--collectives={collectives}"]
    command += ["--ranks", *ranks]
    output = subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout
    print(output, end="")
    if f"tested {package}" not in output:
        raise SystemExit("the soak did not load the sanitized build")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--collectives", type=int, default=60_000)
    parser.add_argument("--ranks", nargs="+", default=["2", "3", "4"], help="for the soak")
    parser.add_argument("--only", choices=["thread", "address"])
    args = parser.parse_args()
    if not library("libasan.so"):
        raise SystemExit("this needs GCC with its sanitizer libraries")
    with tempfile.TemporaryDirectory() as folder:
        if args.only != "address":
            check_threads(Path(folder), args.collectives)
        if args.only != "thread":
            check_extension(Path(folder), args.collectives, args.ranks)


if __name__ == "__main__":
    main()
