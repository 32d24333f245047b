"""The peak resident memory of the fullest rank, over that after the imports. It needs glibc.

    python benchmarks/memory.py

Each sample starts new processes, as a peak depends on all that a process has done before.
"""

import argparse
import subprocess
import sys
from functools import partial
from typing import Any

import harness
import llama
import torch
import training
import transformers
from harness import OURS, megabytes, restart_peak

import shardplug
from shardplug_transformers import from_pretrained

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DENSE, DTENSOR, SHARE = "dense", "DTensor", "its share of the weights"
WORKS = {
    "float32": ("loading SmolLM2 in float32", [OURS, DENSE]),
    "bfloat16": ("loading SmolLM2 in bfloat16", [OURS, DENSE]),
    "int8": ("loading SmolLM2 in int8", [OURS]),
    "int4": ("loading SmolLM2 in int4", [OURS]),
    "training": ("training", [OURS, DTENSOR, DENSE]),
    "fully_sharded": ("fully sharded training", [OURS, llama.ON_GLOO, llama.FSDP2]),
}


def load(contender: str, dtype: str) -> Any:
    if dtype.startswith("int"):
        return from_pretrained(MODEL, quantize=dtype, progress=False)
    if contender == OURS:
        return from_pretrained(MODEL, dtype=dtype, progress=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    for parameter in model.parameters():
        parameter.detach().max()  # weights that are only mapped are not yet resident
    return model


def train(contender: str) -> Any:
    split = {OURS: llama.with_shardplug, DTENSOR: llama.with_dtensor, DENSE: lambda model: model}
    return steps(split[contender](llama.build(layers=8, vocabulary=1024)))


def train_fully_sharded(contender: str) -> Any:
    group, model = shardplug.group_of(), llama.build(layers=8, vocabulary=1024)
    ids = torch.randint(1024, (2 * group.size, 64), generator=torch.Generator().manual_seed(0))
    if contender == llama.FSDP2:
        return steps(llama.with_fsdp2(model), ids.chunk(group.size)[group.rank])
    return steps(shardplug.parallelize(model, data=group.size, fully_shard=True), ids)


def steps(model: Any, ids: torch.Tensor | None = None) -> Any:
    restart_peak()  # each rank has built the whole model, which a large job would not
    step = training.trainer(model, ids)
    for _ in range(3):
        step()
    return model


TRAININGS = {"training": train, "fully_sharded": train_fully_sharded}


def measure(work: str, contender: str) -> None:
    """On every rank of a new job. Prints the peak, and the weights that the fullest rank holds."""
    transformers.logging.disable_progress_bar()
    if contender == llama.ON_GLOO:
        shardplug.unregister_plugin("shm")
    group = shardplug.group_of()
    llama.build(layers=0, vocabulary=4)  # imports the model's code
    baseline = restart_peak()
    model = TRAININGS[work](contender) if work in TRAININGS else load(contender, work)
    peak = megabytes("VmHWM") - baseline
    held = sum(getattr(x, "local_tensor", x.detach)().nbytes for x in model.parameters()) / 1e6
    figures = max(group.exchange([peak, held]))
    if group.rank == 0:
        print(*figures)


def sample(work: str, contender: str) -> list[float]:
    launcher = [sys.executable, "-m", "shardplug", "run", "-n", "1" if contender == DENSE else "2"]
    output = subprocess.check_output([*launcher, __file__, "--measure", work, contender], text=True)
    return list(map(float, output.split()[-2:]))


def main() -> None:
    parser = harness.options(__doc__, rounds=3)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--only", choices=WORKS, help="measure just this work")
    args = parser.parse_args()
    if args.measure:
        return measure(*args.measure)
    results = []
    for work in [args.only] if args.only else WORKS:
        title, contenders = WORKS[work]
        rounds = [list(map(partial(sample, work), contenders)) for _ in range(args.rounds)]
        samples = {name: [each[at][0] for each in rounds] for at, name in enumerate(contenders)}
        if work not in TRAININGS:
            samples[SHARE] = [each[0][1] for each in rounds]
        results.append(harness.Result(f"Peak memory of a rank, {title}", "MB", samples))
    harness.report(results, args.json)


if __name__ == "__main__":
    main()
