"""Runs mixed collectives of random sizes and delays over shm, and checks every result.

    python tests/shm/soak.py [--collectives 1000000] [--ranks 2 3 4] [--seed 0]

It fails on a wrong bit, or if a rank's memory, mappings or descriptors grow after the warm-up.
"""

import argparse
import ctypes
import functools
import os
import random
import time
from pathlib import Path

import torch

import shardplug
from shardplug.testing import RankPool

DTYPES = [
    *(torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.complex64),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
]
TABLE_BYTES = 3 << 20  # several slots
ALLOWED_GROWTH = 4 << 20  # the allocator's slack: 13 bytes a call in a third of a million


def make_tables(dtype, size):
    """Every rank's numbers, from which the messages are cut, and their sum in rank order."""
    shape = (size, TABLE_BYTES // dtype.itemsize)
    if dtype.is_floating_point or dtype.is_complex:
        terms = torch.randn(shape, dtype=dtype)
    else:
        terms = torch.randint(2 if dtype == torch.bool else 1 << 62, shape).to(dtype)
    wide = terms.float() if dtype in (torch.float16, torch.bfloat16) else terms
    return terms, functools.reduce(torch.add, wide).to(dtype)


def one_collective(group, shared, terms, total):
    """What a random collective gave, and what it should have."""
    rank, size = group.rank, group.size
    most = len(total) if shared.random() < 0.01 else 20_000
    at = shared.randrange(len(total) - most + 1)

    def draw(limit):
        return 0 if shared.random() < 0.1 else int(limit ** shared.random() ** 0.5)

    kind = shared.choice(["all_reduce", "reduce_scatter", "all_gather", "all_to_all"])
    if kind == "all_reduce":
        end = at + draw(most)
        return kind, group.all_reduce(terms[rank, at:end].clone()), total[at:end]
    if kind == "reduce_scatter":
        sizes = [draw(most // size) for _ in range(size)]
        found = group.reduce_scatter(terms[rank, at : at + sum(sizes)], sizes)
        return kind, found, total[at + sum(sizes[:rank]) :][: sizes[rank]]
    if kind == "all_gather":
        sizes = [draw(most) for _ in range(size)]
        runs = [terms[peer, at : at + n] for peer, n in enumerate(sizes)]
        return kind, group.all_gather(runs[rank], sizes), torch.cat(runs)
    sent = [[draw(most // size) for _ in range(size)] for _ in range(size)]
    runs = [terms[peer, at + sum(row[:rank]) :][: row[rank]] for peer, row in enumerate(sent)]
    mine = terms[rank, at : at + sum(sent[rank])]
    return kind, group.all_to_all(mine, sent[rank], [len(run) for run in runs]), torch.cat(runs)


def footprint():
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)  # count only memory that is in use
    return {
        "bytes": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE"),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "mappings": Path("/proc/self/maps").read_text().count("/dev/shm"),
    }


def soak(count, seed):
    """One rank's part. Returns how much its footprint grew."""
    group = shardplug.group_of()
    assert group.transport.name == "shm", group
    torch.manual_seed(seed)
    tables = [make_tables(dtype, group.size) for dtype in DTYPES]
    shared, own = random.Random(seed), random.Random(f"{seed} {group.rank}")
    for index in range(count):
        if index == min(count // 2, 10_000):
            before = footprint()
        # Mostly none; else within the spin, into the futex wait, or past a poll.
        if (chance := own.random()) < 0.02:
            time.sleep(0.12 if chance < 0.00005 else 0.002 * own.random() ** 4)
        kind, found, expected = one_collective(group, shared, *shared.choice(tables))
        assert torch.equal(found, expected), f"collective {index}: {kind} of {found.dtype}"
    del found, expected
    return {key: value - before[key] for key, value in footprint().items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--collectives", type=int, default=1_000_000, help="over all world sizes")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 3, 4])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--any-memory", action="store_true", help="for ASan, which hoards memory")
    args = parser.parse_args()
    count = -(-args.collectives // len(args.ranks))
    for size in args.ranks:
        start = time.monotonic()
        with RankPool(size, timeout=120 + count / 100) as pool:
            growths = pool.run(soak, count, args.seed)
            extension = pool.run(lambda: __import__("shardplug_shm")._native.__file__)[0]
        worst = {key: max(growth[key] for growth in growths) for key in growths[0]}
        seconds = time.monotonic() - start
        print(f"{size} ranks: {count:,} right in {seconds:.0f} s, growth {worst}", flush=True)
        leaked = worst["bytes"] > ALLOWED_GROWTH and not args.any_memory
        if leaked or worst["descriptors"] > 0 or worst["mappings"] > 0:
            raise SystemExit("a rank's footprint grew")
    print(f"tested {extension}")


if __name__ == "__main__":
    main()
