"""One training step when the second of two ranks runs at half speed.

    shardplug run -n 2 benchmarks/unequal.py

Each rank is pinned to one core, and the second shares its core with a process that only spins. The
speeds are measured, not assumed. The target is 1.2x the even split, and the ideal is 1.5x.
"""

import contextlib
import copy
import os
import subprocess
import sys
from collections.abc import Iterator

import harness
import torch
import training
import transformers

import shardplug


@contextlib.contextmanager
def second_rank_slowed(rank: int) -> Iterator[None]:
    torch.set_num_threads(1)
    cores = shardplug.group_of().exchange(sorted(os.sched_getaffinity(0)))
    if len(cores) != 2 or len({*cores[0], *cores[1]}) < 2:
        sys.exit("this benchmark needs two ranks and two cores")
    os.sched_setaffinity(0, {cores[0][0] if rank == 0 else cores[1][-1]})
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(100_000))"
    rival = subprocess.Popen([sys.executable, "-c", spin]) if rank else None
    try:
        yield
    finally:
        if rival:
            rival.kill()
            rival.wait()


def main() -> None:
    args = harness.options(__doc__, rounds=7).parse_args()
    os.environ["SHARDPLUG_FALLBACK"] = "error"
    rank = shardplug.group_of().rank
    torch.manual_seed(0)
    sizes = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
    config = transformers.LlamaConfig(vocab_size=3072, num_hidden_layers=4, **sizes)
    dense, ids = transformers.LlamaForCausalLM(config), torch.randint(3072, (2, 128))
    with second_rank_slowed(rank):
        speeds = shardplug.measure_speeds()
        steps, losses = {}, {}
        for name, given in (("shardplug, by measured speed", speeds), ("An even split", None)):
            model = copy.deepcopy(dense)
            shardplug.shard_module(model, shardplug.auto_plan(model, speed_per_rank=given))
            steps[name], losses[name] = training.trainer(model, ids), []

        def turn(name: str) -> float:
            return 1000 * harness.seconds(lambda: losses[name].append(steps[name]()))

        turns = {name: lambda name=name: turn(name) for name in steps}
        samples = harness.take_turns(turns, args.rounds, swap=True)
    torch.testing.assert_close(*losses.values(), rtol=1e-3, atol=1e-3)
    if rank == 0:
        print("Measured speeds:", ", ".join(f"{speed:.2f}" for speed in speeds))
    harness.report(
        [harness.Result("Training step, one rank at half speed", "ms", samples)], args.json
    )


if __name__ == "__main__":
    main()
