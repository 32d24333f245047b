"""What the default spot checks cost, in the work of decode.py and training.py.

    shardplug run -n 2 benchmarks/checks.py

A difference of 1% would drown in the noise between long turns. So a turn is one token or one step,
the two contenders' weights are in the same memory, and each goes first in half of the rounds.
The lead still moves by a few percent between runs, so the time inside the checks is measured too.
"""

import copy
import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import harness
import llama
import torch
import torch.distributed as dist
from training import trainer

import shardplug
from shardplug._drift.checks import SpotChecks

SETTINGS = {harness.OURS: "", f"{harness.OURS}, `SHARDPLUG_CHECK=0`": "0"}


def twins(dense: Any) -> dict[str, Any]:
    """The model on two groups. Each group reads the setting when it is first used."""
    models = {}
    for name, setting in SETTINGS.items():
        os.environ["SHARDPLUG_CHECK"] = setting
        group = shardplug.group_of(dist.new_group())
        models[name] = llama.with_shardplug(copy.deepcopy(dense), group)
    for ours, theirs in zip(*(model.parameters() for model in models.values()), strict=True):
        layout = shardplug.layout_of(theirs)
        theirs.data = shardplug.from_layout(ours.local_tensor().data, layout) if layout else ours
    return models


def decoder(model: Any) -> Callable[[], None]:
    """A function that makes the next token, after a prompt of 32."""
    ids, cache = torch.arange(32)[None], None

    @torch.no_grad()
    def step() -> None:
        nonlocal ids, cache
        output = model(ids, cache=cache, use_cache=True, logits_to_keep=1)
        ids, cache = shardplug.full_tensor(output.logits).argmax(-1), output.cache

    return step


def share_in_checks(step: Callable[[], object]) -> float:
    """The percentage of one step that is spent in the checks, which includes waiting for a peer."""
    spent: list[float] = []

    def timed(method: Any) -> Any:
        return lambda *args: spent.append(harness.seconds(partial(method, *args)))

    with ExitStack() as stack:
        for name in ("note_use", "returned", "gradient", "stepping"):
            stack.enter_context(patch.object(SpotChecks, name, timed(getattr(SpotChecks, name))))
        total = harness.seconds(step)
    return 100 * sum(spent) / total


def main() -> None:
    args = harness.options(__doc__, rounds=200).parse_args()
    shardplug.init()
    results = []
    for transport in ("shm", "gloo"):
        works: dict[str, Any] = {
            "a decoded token": (llama.build(30, 49152).eval(), decoder),
            "a training step": (llama.build(8, 1024), trainer),
        }
        for work, (dense, start) in works.items():
            models = twins(dense)
            turns = {
                name: lambda step=start(model): 1000 * harness.seconds(step)  # noqa: B008
                for name, model in models.items()
            }
            samples = harness.take_turns(turns, args.rounds, swap=True)
            results.append(harness.Result(f"Spot checks in {work}, on {transport}", "ms", samples))
            inside = {harness.OURS: partial(share_in_checks, start(models[harness.OURS]))}
            samples = harness.take_turns(inside, max(args.rounds // 4, 2))
            results.append(harness.Result("Of that, inside the checks", "%", samples))
        if transport == "shm":
            shardplug.unregister_plugin("shm")
    harness.report(results, args.json)


if __name__ == "__main__":
    main()
