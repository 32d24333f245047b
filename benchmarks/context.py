"""The activations that a rank keeps for a Llama's backward pass, with each sequence split.

shardplug run -n 2 benchmarks/context.py [--length 4096]
"""

import copy
import os
from functools import partial
from typing import Any

import harness
import llama
import torch
from harness import OURS

import shardplug


def kept(model: Any, batch: dict[str, torch.Tensor], losses: list[float]) -> float:
    """How far the forward pass grows the process, in MB, on the rank where that is the most."""
    before = harness.restart_peak()
    loss = model(**batch, use_cache=False).loss
    grown = harness.restart_peak() - before
    losses.append(loss.item())
    return max(shardplug.group_of().exchange(grown))


def main() -> None:
    parser = harness.options(__doc__, rounds=2)
    parser.add_argument("--length", type=int, default=4096, help="of the sequence")
    args = parser.parse_args()
    os.environ["SHARDPLUG_FALLBACK"] = "error"
    dense = llama.build(layers=8, vocabulary=1024)
    size = shardplug.group_of().size
    models = {OURS: shardplug.parallelize(copy.deepcopy(dense), context=size), "dense": dense}
    ids, mask = torch.randint(1024, (1, args.length)), torch.ones(1, args.length, dtype=torch.long)
    mask[:, -7:] = 0
    results = []
    for name, extra in {"": {}, ", padded": {"attention_mask": mask}}.items():
        batch, losses = {"input_ids": ids, "labels": ids, **extra}, list[float]()
        turns = {key: partial(kept, model, batch, losses) for key, model in models.items()}
        samples = harness.take_turns(turns, args.rounds)
        torch.testing.assert_close(losses, losses[:1] * len(losses), rtol=1e-4, atol=1e-4)
        work = f"Activations of a rank, `context={size}`, {args.length:,} tokens{name}"
        results.append(harness.Result(work, "MB", samples))
    harness.report(results, args.json)


if __name__ == "__main__":
    main()
