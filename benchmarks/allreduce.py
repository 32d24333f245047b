"""All-reduce through `Group.all_reduce`, beside gloo and beside the C routine called directly.

shardplug run -n 2 benchmarks/allreduce.py [--dtype bfloat16]
"""

import statistics
from collections.abc import Callable
from functools import partial

import harness
import torch
import torch.distributed as dist

import shardplug
from shardplug_shm._transport import _CODES

SIZES = {"2 KiB": 2 << 10, "64 KiB": 64 << 10, "1 MiB": 1 << 20, "16 MiB": 16 << 20}


def typical(call: Callable[[], object], calls: int) -> float:
    call()  # the ranks leave a barrier at different times
    return 1e6 * statistics.median(harness.seconds(call) for _ in range(calls))


def main() -> None:
    parser = harness.options(__doc__, rounds=11)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    args = parser.parse_args()
    group, dtype = shardplug.group_of(), getattr(torch, args.dtype)
    shm = group.transport
    if shm.name != "shm":
        raise SystemExit(f"this needs 2 or more ranks on the shm transport, but has {group}")
    results = []
    for label, nbytes in SIZES.items():
        pattern = torch.arange(nbytes // dtype.itemsize) % 7
        data = torch.empty_like(pattern, dtype=dtype)
        ways = {
            harness.OURS: partial(group.all_reduce, data),
            "gloo": partial(dist.all_reduce, data),
            "the C routine alone": partial(
                shm._endpoint.all_reduce, shm._watch, _CODES[dtype], data.data_ptr(), nbytes
            ),
        }
        for way in ways.values():
            data.copy_(pattern + group.rank)
            way()
            torch.testing.assert_close(data, (pattern * group.size + sum(group.ranks)).to(dtype))
        data.zero_()  # repeated sums stay finite
        calls = 100 if nbytes <= 1 << 20 else 10
        turns = {name: partial(typical, way, calls) for name, way in ways.items()}
        samples = harness.take_turns(turns, args.rounds)
        results.append(harness.Result(f"All-reduce, {label}", "µs", samples))
    harness.report(results, args.json)


if __name__ == "__main__":
    main()
