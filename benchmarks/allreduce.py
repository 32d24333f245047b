"""All-reduce latency of the shm transport, beside gloo in the same run.

    shardplug run -n 2 benchmarks/allreduce.py [--dtype bfloat16] [--seconds 2] [--json FILE]

shm is timed through `Group.all_reduce`, and gloo through `torch.distributed.all_reduce`.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

import shardplug

SIZES = {"2 KiB": 2 << 10, "64 KiB": 64 << 10, "1 MiB": 1 << 20, "16 MiB": 16 << 20}
ROUNDS = 5

AllReduce = Callable[[torch.Tensor], object]


def time_calls(all_reduce: AllReduce, data: torch.Tensor, calls: int) -> list[float]:
    """Microseconds for each call."""
    dist.barrier()
    all_reduce(data)  # the ranks leave a barrier at different times
    times = []
    for _ in range(calls):
        start = time.perf_counter_ns()
        all_reduce(data)
        times.append((time.perf_counter_ns() - start) / 1000)
    return times


def check(all_reduce: AllReduce, numel: int, dtype: torch.dtype) -> None:
    pattern, size = torch.arange(numel) % 7, dist.get_world_size()
    data = (pattern + dist.get_rank()).to(dtype)
    all_reduce(data)
    torch.testing.assert_close(data, (pattern * size + sum(range(size))).to(dtype))


def measure(nbytes: int, dtype: torch.dtype, seconds: float) -> dict[str, list[float]]:
    """The quartiles of each transport's times."""
    group = shardplug.group_of()
    ways: dict[str, AllReduce] = {"shm": group.all_reduce, "gloo": dist.all_reduce}
    data = torch.zeros(nbytes // dtype.itemsize, dtype=dtype)  # repeated sums stay finite
    calls, times = {}, {name: list[float]() for name in ways}
    for name, way in ways.items():
        check(way, data.numel(), dtype)
        typical = max(group.exchange(statistics.median(time_calls(way, data, 5))))
        calls[name] = max(2, int(seconds * 1e6 / ROUNDS / typical))
    for _ in range(ROUNDS):
        for name, way in ways.items():
            times[name] += time_calls(way, data, calls[name])
    return {name: statistics.quantiles(times[name]) for name in ways}


def main() -> None:
    parser = argparse.ArgumentParser(description="All-reduce latency of shm and gloo.")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--seconds", type=float, default=1, help="for each size and transport")
    parser.add_argument("--json", type=Path, help="also write the quartiles to this file")
    args = parser.parse_args()

    group = shardplug.group_of()
    if group.transport.name != "shm":
        raise SystemExit(f"this needs 2 or more ranks on the shm transport, but has {group}")
    dtype = getattr(torch, args.dtype)
    results = {label: measure(nbytes, dtype, args.seconds) for label, nbytes in SIZES.items()}
    if group.rank != 0:
        return
    print(f"all-reduce of {args.dtype} on {group.size} ranks: median µs (quartiles)")
    print(f"{'size':>7} {'shm':>30} {'gloo':>30} {'gloo / shm':>11}")
    for label, row in results.items():
        cells = [f"{mid:.1f} ({low:.1f} to {high:.1f})" for low, mid, high in row.values()]
        print(f"{label:>7} {cells[0]:>30} {cells[1]:>30} {row['gloo'][1] / row['shm'][1]:>11.1f}")
    if args.json:
        report = {"ranks": group.size, "dtype": args.dtype, "quartiles_us": results}
        args.json.write_text(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
