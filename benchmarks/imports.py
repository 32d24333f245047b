"""What importing shardplug adds to importing torch, each time in a new process.

python benchmarks/imports.py
"""

import os
import subprocess
import sys

import harness

PROGRAM = """
import time, torch
marks = [time.perf_counter()]
import shardplug
marks.append(time.perf_counter())
shardplug.ShardedTensor
marks.append(time.perf_counter())
shardplug.group_of()
print(*(1000 * (mark - marks[0]) for mark in (*marks[1:], time.perf_counter())))
"""
STAGES = ("`import shardplug`", "and its first name", "and a group, with all plugins loaded")


def main() -> None:
    args = harness.options(__doc__, rounds=7).parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package is compiled already
    runs = [
        subprocess.check_output([sys.executable, "-c", PROGRAM]) for _ in range(1 + args.rounds)
    ]
    columns = zip(*(map(float, run.split()) for run in runs[1:]), strict=True)
    results = [
        harness.Result(f"After `import torch`: {stage}", "ms", {harness.OURS: list(times)})
        for stage, times in zip(STAGES, columns, strict=True)
    ]
    harness.report(results, args.json)


if __name__ == "__main__":
    main()
