"""Each rank's peak memory while it loads a model, against its share of the weights. Needs Linux.

shardplug run -n 2 benchmarks/loading.py [MODEL] [--dtype float32]

The baseline is the resident memory after the imports, the model's own code among them.
"""

import argparse
import re
import sys
from pathlib import Path

import transformers

import shardplug
from shardplug_transformers import from_pretrained

TARGET = 1.3


def memory(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="auto")
    args = parser.parse_args()
    group = shardplug.group_of()
    getattr(transformers, transformers.AutoConfig.from_pretrained(args.model).architectures[0])

    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    baseline = memory("VmRSS")
    model = from_pretrained(args.model, dtype=args.dtype, progress=False)
    peak = memory("VmHWM") - baseline
    share = sum(getattr(x, "local_tensor", x.detach)().nbytes for x in model.parameters())

    results = group.exchange([share, peak])
    if group.rank == 0:
        print(f"{args.model} in {model.dtype}; the target is a ratio of at most {TARGET}")
        for rank, (share, peak) in enumerate(results):
            sizes = f"holds {share / 1e6:.1f} MB, peak {peak / 1e6:.1f} MB"
            print(f"rank {rank}: {sizes}, {peak / share:.2f}x")
        sys.exit(any(peak > TARGET * share for share, peak in results))


if __name__ == "__main__":
    main()
