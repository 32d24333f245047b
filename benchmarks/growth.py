"""What a rank keeps as a run grows ten times longer: memory, descriptors and threads.

shardplug run -n 2 benchmarks/growth.py
"""

import gc

import harness
import psutil
import torch
import torch.distributed as dist

import shardplug

PROCESS = psutil.Process()


def appending(turns: int) -> float:
    """The megabytes in use after appending to a tensor, whose every result has a new layout."""
    seen = shardplug.from_local(torch.ones(2), 0)
    for _ in range(turns):
        seen = torch.cat([seen, shardplug.from_local(torch.ones(2), 0)])
    return PROCESS.memory_info().rss / 1e6


def destroying(groups: int) -> float:
    """The descriptors and threads after making, using and destroying subgroups."""
    for _ in range(groups):
        process_group = dist.new_group()
        shardplug.from_local(torch.ones(2), 0, process_group).sum()
        dist.barrier()
        dist.destroy_process_group(process_group)
    del process_group
    gc.collect()
    return PROCESS.num_fds() + PROCESS.num_threads()


def main() -> None:
    args = harness.options(__doc__, rounds=2).parse_args()
    shardplug.init()
    results = []
    for work, title, unit, size in [
        (appending, "Memory gained by appending", "MB", 2000),
        (destroying, "Descriptors and threads left by destroyed groups", "left", 10),
    ]:
        before = work(1)
        samples = {
            f"{count:,} times": [work(count) - before for _ in range(args.rounds)]
            for count in (size, 10 * size)
        }
        results.append(harness.Result(title, unit, samples))
    harness.report(results, args.json)


if __name__ == "__main__":
    main()
