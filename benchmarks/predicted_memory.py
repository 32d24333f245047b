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
WORKS = {"inference": "--batch 4 --length 384", "training": "--batch 2 --length 256 --train"}
SPLITS = {"no mesh": "-n 2", "mesh": "-n 4 --data 2 --tensor 2"}
TARGET = 0.15
# By default glibc keeps freed blocks of up to 32 MiB, which no tensor is using.
RETURN_FREED = {"MALLOC_MMAP_THRESHOLD_": "65536"}


def predict(model: str, work: str, split: str) -> dict[str, Any]:
    options = f"{WORKS[work]} {SPLITS[split]} --dtype float32 --json".split()
    if (work, split) == ("training", "mesh"):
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
    optimizer = torch.optim.AdamW(model.train().parameters(), fused=True)
    for _ in range(times):
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def measure(found: dict[str, Any]) -> None:
    """On every rank of a new job. Prints each rank's peak in MB."""
    transformers.logging.set_verbosity_error()
    group = shardplug.group_of()
    run(found, 4, times=1)  # loads the code
    baseline = restart_peak()
    run(found, found["length"], times=2)
    peaks = group.exchange(megabytes("VmHWM") - baseline)
    if group.rank == 0:
        print(json.dumps(peaks))


def sample(found: dict[str, Any], settings: dict[str, str]) -> list[float]:
    launcher = [sys.executable, "-m", "shardplug", "run", "-n", str(found["ranks"])]
    command = [*launcher, __file__, "--measure", json.dumps(found)]
    output = subprocess.check_output(command, text=True, env=os.environ | settings)
    return json.loads(output.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--measure", type=json.loads, help=argparse.SUPPRESS)
    for name, choices in (("model", MODELS), ("work", WORKS), ("split", SPLITS)):
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=list(choices))
    parser.add_argument("--keep-freed", action="store_true", help="leave glibc's settings alone")
    parser.add_argument("--json", type=Path, help="also write every rank's figures to this file")
    args = parser.parse_args()
    if args.measure:
        return measure(args.measure)
    print("| Model | Work | Split | Predicted | Measured | Error |\n|---|---|---|--:|--:|--:|")
    results = []
    for case in itertools.product(args.model, args.work, args.split):
        found = predict(*case)
        predicted = [size / 1e6 for size in found["peak_bytes_per_rank"]]
        measured = sample(found, {} if args.keep_freed else RETURN_FREED)
        ours, real = max(zip(predicted, measured, strict=True), key=lambda x: abs(x[0] / x[1] - 1))
        error = ours / real - 1  # of the rank for which it is largest
        print(
            f"| {' | '.join(case)} | {ours:,.0f} MB | {real:,.0f} MB | {error:+.1%} |", flush=True
        )
        results.append({"case": case, "predicted": predicted, "measured": measured, "error": error})
    if args.json:
        args.json.write_text(json.dumps(results))
    if missed := [each["case"] for each in results if abs(each["error"]) > TARGET]:
        raise SystemExit(f"off by more than {TARGET:.0%}: {missed}")


if __name__ == "__main__":
    main()
