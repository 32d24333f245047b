"""How much `verify` slows the training step of training.py, and the decoded token of checks.py.

shardplug run -n 2 benchmarks/verifying.py
"""

from collections.abc import Callable
from functools import partial

import harness
import llama
from checks import decoder
from training import trainer

import shardplug


def milliseconds(step: Callable[[], object], verified: bool) -> float:
    return 1000 * harness.seconds(shardplug.verify()(step) if verified else step)


def main() -> None:
    args = harness.options(__doc__, rounds=3).parse_args()
    results = []
    for work, start in {"a training step": trainer, "a decoded token": decoder}.items():
        step = start(llama.with_shardplug(llama.build(layers=8, vocabulary=1024)))
        turns = {
            harness.OURS: partial(milliseconds, step, False),
            "inside `verify()`": partial(milliseconds, step, True),
        }
        samples = harness.take_turns(turns, args.rounds)
        results.append(harness.Result(f"Verifying {work}", "ms", samples))
    harness.report(results, args.json)


if __name__ == "__main__":
    main()
