"""One AdamW step of an 8-layer Llama, eager and compiled, on a batch of 2 x 64 tokens.

    shardplug run -n 2 benchmarks/training.py

Every contender passes `fused=True`, which leaves only the sharding to compare.
"""

import os
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import harness
import llama
import torch


def trainer(model: Any, ids: torch.Tensor | None = None) -> Callable[[], float]:
    """A function that makes one step and returns the loss."""
    if ids is None:
        ids = torch.randint(1024, (2, 64), generator=torch.Generator().manual_seed(0))
    by_class = defaultdict(list)  # the fused kernel cannot take DTensors beside plain tensors
    for parameter in model.parameters():
        by_class[type(parameter)].append(parameter)
    groups = [{"params": parameters} for parameters in by_class.values()]
    optimizer = torch.optim.AdamW(groups, lr=1e-4, fused=True)

    def step() -> float:
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def main() -> None:
    args = harness.options(__doc__, rounds=25).parse_args()
    os.environ["SHARDPLUG_FALLBACK"] = "error"
    steps, losses = {}, {}

    def run(model: Any) -> float:
        if model not in steps:
            steps[model], losses[model] = trainer(model), []
        return 1000 * harness.seconds(lambda: losses[model].append(steps[model]()))

    dense = llama.build(layers=8, vocabulary=1024)
    samples = harness.take_turns(llama.contenders(dense, run, compiled=True), args.rounds)
    first, *others = losses.values()
    for other in others:
        torch.testing.assert_close(other, first, rtol=1e-3, atol=1e-3)
    compiled = {name: samples.pop(name) for name in list(samples) if "compile" in name}
    compiled = {harness.OURS: compiled.pop(llama.COMPILED), **compiled}
    compiled["hand-written, eager"] = samples["hand-written"]
    works = {"Training step": samples, "Training step, compiled": compiled}
    harness.report([harness.Result(work, "ms", each) for work, each in works.items()], args.json)


if __name__ == "__main__":
    main()
