"""What each of dispatch's shortcuts saves in a decoded token, which is why it is there.

    shardplug run -n 2 benchmarks/shortcuts.py

One model makes one token a turn, with one shortcut taken away.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import harness
import llama
from checks import decoder
from torch import Tensor

import shardplug
from shardplug._tensor import cache, shortcuts

WITHOUT: dict[str, list[tuple[Any, str, Any]]] = {
    harness.OURS: [],
    "without the methods' shortcuts": [
        (shardplug.ShardedTensor, name, getattr(Tensor, name)) for name in shortcuts._REPEATED
    ],
    "without the residual add's": [
        (shardplug.PartialTensor, name, getattr(Tensor, name)) for name in ("__add__", "__radd__")
    ],
    "without the fast path in C": [
        (cache, "repeat", cache._repeat),
        (cache, "call_key", cache._call_key),
    ],
}


def main() -> None:
    args = harness.options(__doc__, rounds=400).parse_args()
    step = decoder(llama.with_shardplug(llama.build(30, 49152).eval()))

    def turn(changes: list[tuple[Any, str, Any]]) -> Callable[[], float]:
        def take() -> float:
            with ExitStack() as stack:
                for change in changes:
                    stack.enter_context(patch.object(*change))
                return 1000 * harness.seconds(step)

        return take

    turns = {name: turn(changes) for name, changes in WITHOUT.items()}
    samples = harness.take_turns(turns, args.rounds, swap=True)
    harness.report([harness.Result("Shortcuts in a decoded token", "ms", samples)], args.json)


if __name__ == "__main__":
    main()
