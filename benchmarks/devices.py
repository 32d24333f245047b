"""On an accelerator: the time added to each op, and a training step, beside DTensor.

`make gpu` runs it on ranks that have their cards.
"""

import copy
from functools import partial

import dispatch
import harness
import llama
import torch
from training import trainer

# Launching kernels takes most of the first step's time, and running them most of the second's.
BATCHES = ((2, 64), (8, 512))


def table(device: str, small: bool = False) -> str:
    """Markdown. With `small`, there is only enough work to show that it runs."""
    rounds = 2 if small else 15
    results = dispatch.measure(device, rounds, calls=2 if small else dispatch.CALLS)
    dense = llama.build(layers=1 if small else 8, vocabulary=1024).to(device)
    for shape in [(1, 2)] if small else BATCHES:
        results.append(_training(dense, torch.randint(1024, shape).to(device), rounds))
    return harness.table(results)


def _training(dense: torch.nn.Module, ids: torch.Tensor, rounds: int) -> harness.Result:
    ways = {harness.OURS: llama.with_shardplug, "DTensor": llama.with_dtensor}
    steps = {name: trainer(way(copy.deepcopy(dense)), ids) for name, way in ways.items()}
    losses: dict[str, list[float]] = {name: [] for name in ways}

    def turn(name: str) -> float:
        # A step ends by reading its loss, which waits for all of its kernels.
        return 1000 * harness.seconds(lambda: losses[name].append(steps[name]()))

    samples = harness.take_turns({name: partial(turn, name) for name in ways}, rounds)
    torch.testing.assert_close(*losses.values(), rtol=1e-2, atol=1e-2)
    return harness.Result(f"Training step, {ids.shape[0]} x {ids.shape[1]} tokens", "ms", samples)
