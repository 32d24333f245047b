"""The peak memory that `shardplug plan` predicts for each rank, beside the measured one.

    python benchmarks/predicted_memory.py

New processes load the model with the arguments that the command prints, and do the work twice. The
measured peak is their resident memory, over that with the code loaded and no model. It needs glibc.
"""

import argparse
import contextlib
import io
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from harness import megabytes, restart_peak

import shardplug
import shardplug.cli
from shardplug_transformers import from_pretrained

MODELS = {
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "DistilGPT2": "distilbert/distilgpt2",
    "T5-small": "google-t5/t5-small",
}
WORKS = {
    "inference": "--batch 4 --length 384",
    "training": "--batch 2 --length 256 --train",
    "checkpointing": "--batch 4 --length 160 --train --activation-checkpointing",
    "autocast": "--batch 2 --length 192 --train --autocast bfloat16",
}
SPLITS = {"no mesh": "-n 2", "mesh": "-n 4 --data 2 --tensor 2"}
CASES = [
    *itertools.product(MODELS, ("inference", "training"), SPLITS),
    ("SmolLM2", "checkpointing", "no mesh"),
    ("DistilGPT2", "checkpointing", "mesh"),
    ("DistilGPT2", "autocast", "no mesh"),
]
# By default glibc keeps freed blocks of up to 32 MiB. The command and the job get the same setting.
MALLOCS = {"default": {}, "threshold": {"MALLOC_MMAP_THRESHOLD_": "65536"}}
TARGET = 0.15


def predict(model: str, work: str, split: str) -> dict[str, Any]:
    options = f"{WORKS[work]} {SPLITS[split]} --dtype float32 --json".split()
    if work != "inference" and split == "mesh":
        options.append("--fully-shard")
    with contextlib.redirect_stdout(io.StringIO()) as out:
        if shardplug.cli.main(["plan", MODELS[model], *options]):
            raise SystemExit(1)
    found = json.loads(out.getvalue())
    del found["parameters"]
    return found


def run(found: dict[str, Any], length: int, times: int) -> None:
    model = from_pretrained(found["model"], dtype="float32", progress=False, **found["parallelize"])
    ids = torch.randint(5, 1000, (found["batch"], length))
    if not found["train"]:
        for _ in range(times):
            prompt = ids[:, :-1]
            model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=2)
        return
    if found["activation_checkpointing"]:
        model.activation_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.train().parameters(), fused=True)
    for _ in range(times):
        with torch.autocast("cpu", torch.bfloat16, enabled=bool(found["autocast"])):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def measure(found: dict[str, Any]) -> None:
    """On every rank of a new job. Prints each rank's baseline and its peak over that, in MB."""
    transformers.logging.set_verbosity_error()
    group = shardplug.group_of()
    run(found, 4, times=1)  # loads the code
    baseline = restart_peak()
    run(found, found["length"], times=2)
    peaks = group.exchange([baseline, megabytes("VmHWM") - baseline])
    if group.rank == 0:
        print(json.dumps(peaks))


def sample(found: dict[str, Any]) -> list[list[float]]:
    launcher = [sys.executable, "-m", "shardplug", "run", "-n", str(found["ranks"])]
    command = [*launcher, __file__, "--measure", json.dumps(found)]
    output = subprocess.check_output(command, text=True)
    return json.loads(output.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--measure", type=json.loads, help=argparse.SUPPRESS)
    filters = {"model": MODELS, "work": WORKS, "split": SPLITS, "malloc": MALLOCS}
    for name, choices in filters.items():
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=list(choices))
    parser.add_argument("--json", type=Path, help="also write every rank's figures to this file")
    args = parser.parse_args()
    if args.measure:
        return measure(args.measure)
    print("| Model | Work | Split | malloc | Predicted | Measured | Error | Not counted |")
    print("|---|---|---|---|--:|--:|--:|--:|")
    results = []
    for case in itertools.product(args.model, args.work, args.split, args.malloc):
        if case[:3] not in CASES:
            continue
        with mock.patch.dict(os.environ, MALLOCS[case[3]]):
            found = predict(*case[:3])
            baselines, measured = zip(*sample(found), strict=True)
        predicted = [size / 1e6 for size in found["peak_bytes_per_rank"]]
        ours, real = max(zip(predicted, measured, strict=True), key=lambda x: abs(x[0] / x[1] - 1))
        error = ours / real - 1  # of the rank for which it is largest
        figures = f"{ours:,.0f} MB | {real:,.0f} MB | {error:+.1%} | {max(baselines):,.0f} MB"
        print(f"| {' | '.join(case)} | {figures} |", flush=True)
        results.append({"case": case, "predicted": predicted, "measured": measured, "error": error})
    if args.json:
        args.json.write_text(json.dumps(results))
    if missed := [each["case"] for each in results if abs(each["error"]) > TARGET]:
        raise SystemExit(f"off by more than {TARGET:.0%}: {missed}")


if __name__ == "__main__":
    main()
