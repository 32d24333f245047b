"""The time that sharding adds to a tiny op: its time less that of the op on the local tensor.

shardplug run -n 2 benchmarks/dispatch.py
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import harness
import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import shardplug

# Of a split tensor, a whole one and a split weight. None of them communicates.
OPS: dict[str, Callable[..., Any]] = {
    "add": lambda x, whole, weight: x + x,
    "silu": lambda x, whole, weight: F.silu(x),
    "linear": lambda x, whole, weight: F.linear(whole, weight),
    "view": lambda x, whole, weight: x.view(8, 2, 4),
    "transpose": lambda x, whole, weight: x.transpose(0, 1),
}
CALLS = 500


def added(op: Callable[..., Any], operands: Any, local: Callable[[], Any], calls: int) -> float:
    return 1e6 * (harness.seconds(partial(op, *operands), calls) - harness.seconds(local, calls))


@torch.no_grad()
def measure(device: str, rounds: int, calls: int = CALLS) -> list[harness.Result]:
    group = shardplug.group_of()
    mesh = init_device_mesh(device, (group.size,))
    torch.manual_seed(0)
    x, weight = torch.randn(8, 8).to(device), torch.randn(8, 8).to(device)
    rows = shardplug.ChunkShardingSpec(0, group.ranks)
    ours = shardplug.shard_tensor(x, rows), x, shardplug.shard_tensor(weight, rows)
    placed = zip((x, x, weight), (Shard(0), Replicate(), Shard(0)), strict=True)
    theirs = [distribute_tensor(tensor, mesh, [place]) for tensor, place in placed]
    local = ours[0].local_tensor(), x, ours[2].local_tensor()
    results = []
    for name, op in OPS.items():
        for result in (shardplug.full_tensor(op(*ours)), op(*theirs).full_tensor()):
            torch.testing.assert_close(result, op(x, x, weight))
        on_local = (lambda x, whole, weight: x.view(-1, 2, 4)) if name == "view" else op
        turns = {
            contender: partial(added, op, operands, partial(on_local, *local), calls)
            for contender, operands in {harness.OURS: ours, "DTensor": theirs}.items()
        }
        results.append(
            harness.Result(f"Added to `{name}`", "µs", harness.take_turns(turns, rounds))
        )
    return results


def main() -> None:
    args = harness.options(__doc__, rounds=41).parse_args()
    harness.report(measure("cpu", args.rounds), args.json)


if __name__ == "__main__":
    main()
