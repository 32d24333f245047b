"""One AdamW step of an 8-layer Llama, on a batch of 2 x 64 tokens.

shardplug run -n 2 benchmarks/training.py
"""

import os
from typing import Any

import harness
import llama
import torch


def main() -> None:
    args = harness.options(__doc__, rounds=15).parse_args()
    os.environ["SHARDPLUG_FALLBACK"] = "error"
    dense = llama.build(layers=8, vocabulary=1024)
    ids = torch.randint(1024, (2, 64))
    optimizers, losses = {}, {}

    def step(model: Any) -> None:
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizers[model].step()
        optimizers[model].zero_grad()
        losses[model].append(loss.item())

    def run(model: Any) -> float:
        if model not in optimizers:
            optimizers[model], losses[model] = torch.optim.AdamW(model.parameters(), lr=1e-4), []
        return 1000 * harness.seconds(lambda: step(model))

    samples = harness.take_turns(llama.contenders(dense, run), args.rounds)
    first, *others = losses.values()
    for other in others:
        torch.testing.assert_close(other, first, rtol=1e-3, atol=1e-3)
    harness.report([harness.Result("Training step", "ms", samples)], args.json)


if __name__ == "__main__":
    main()
