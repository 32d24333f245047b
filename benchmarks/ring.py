"""Causal attention over a split sequence, forward and backward: time, and a rank's peak memory.

shardplug run -n 2 benchmarks/ring.py [--length 4096]
"""

import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import harness
import torch
import torch.nn.functional as F
from harness import OURS

import shardplug
from shardplug import collectives

sys.path.append(str(Path(__file__).parents[1] / "plugins" / "ring"))
import shardplug_ring

NO_OVERLAP = f"{OURS}, no overlap"
GATHERING, BY_HEADS = "the bundled op, gathering the keys", "the bundled op, splitting the heads"


def shift_at_once(*args: object, **kwargs: object) -> SimpleNamespace:
    block = collectives.shift(*args, **kwargs)
    return SimpleNamespace(wait=lambda: block)


def turn(contender: str, inputs: list[torch.Tensor], measure: str) -> object:
    """One step's time in ms, its peak memory in MB, or its results."""
    query, key, value = inputs
    mask = torch.ones(2 * [query.shape[-2]], dtype=torch.bool).tril()

    def step() -> tuple[torch.Tensor, ...]:
        if contender == GATHERING:  # it keeps the queries split only if it is given a mask
            whole = map(shardplug.full_tensor, (key, value))
            out = F.scaled_dot_product_attention(query, *whole, mask)
        else:
            out = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        assert shardplug.layout_of(out).dim == (1 if contender == BY_HEADS else 2)
        return out, *torch.autograd.grad(out.square().sum(), inputs)

    with ExitStack() as stack:
        if contender in (OURS, NO_OVERLAP):
            shardplug.register_plugin(shardplug_ring)
            stack.callback(shardplug.unregister_plugin, shardplug_ring)
        if contender == NO_OVERLAP:
            stack.enter_context(mock.patch.object(collectives, "start_shift", shift_at_once))
        results = step()  # a change of plugins empties dispatch's caches
        if measure == "results":
            return list(map(shardplug.full_tensor, results))
        del results
        if measure == "ms":
            figure = 1e3 * harness.seconds(step)
        else:
            before = harness.restart_peak()
            step()
            figure = harness.megabytes("VmHWM") - before
        return max(shardplug.group_of().exchange(figure))


def main() -> None:
    parser = harness.options(__doc__, rounds=7)
    parser.add_argument("--length", type=int, default=4096, help="of the sequence")
    args = parser.parse_args()
    ranks = shardplug.group_of().ranks
    zigzag = shardplug.ChunkShardingSpec(2, [*ranks, *ranks[::-1]])  # it evens out the causal work
    torch.manual_seed(0)
    inputs = [shardplug.randn(zigzag, 1, 8, args.length, 64, requires_grad=True) for _ in range(3)]
    contenders = [OURS, NO_OVERLAP, GATHERING, BY_HEADS]
    expected = turn(BY_HEADS, inputs, "results")
    for name in contenders:
        torch.testing.assert_close(turn(name, inputs, "results"), expected, rtol=1e-3, atol=1e-3)
    results = []
    for title, unit in (("Ring attention", "ms"), ("Peak memory of a rank, ring attention", "MB")):
        turns = {name: partial(turn, name, inputs, unit) for name in contenders}
        samples = harness.take_turns(turns, args.rounds if unit == "ms" else 2)
        results.append(harness.Result(f"{title}, {args.length:,} tokens", unit, samples))
    harness.report(results, args.json)


if __name__ == "__main__":
    main()
