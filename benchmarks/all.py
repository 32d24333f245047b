"""Run the benchmarks on 2 ranks, and write a table, JSON and a chart.

    python benchmarks/all.py [NAME ...] [--out FOLDER]

Results that are not run again are kept from the folder's JSON. Close other programs first.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import harness
from matplotlib import rcParams
from matplotlib.figure import Figure

HERE = Path(__file__).parent
ON_RANKS = [sys.executable, "-m", "shardplug", "run", "-n", "2"]
RUNS = {
    "dispatch": (ON_RANKS, "dispatch.py"),
    "allreduce": (ON_RANKS, "allreduce.py"),
    "decode": (ON_RANKS, "decode.py"),
    "training": (ON_RANKS, "training.py"),
    "data_parallel": (ON_RANKS, "data_parallel.py"),
    "fully_sharded": (ON_RANKS, "fully_sharded.py"),
    "context": (ON_RANKS, "context.py"),
    "shortcuts": (ON_RANKS, "shortcuts.py"),
    "checks": (ON_RANKS, "checks.py"),
    "embedding": (ON_RANKS, "embedding.py"),
    "ring": (ON_RANKS, "ring.py"),
    "bfloat16": (ON_RANKS, "decode.py --dtype bfloat16 --rounds 5"),
    "smollm2": (ON_RANKS, "decode.py --model HuggingFaceTB/SmolLM2-135M-Instruct --rounds 5"),
    **{
        f"compiled_{weights}": (ON_RANKS, f"compiled.py --weights {weights}")
        for weights in ("float32", "bfloat16", "int8", "int4")
    },
    "products": ([sys.executable], "quantized.py products"),
    "compile_time": ([sys.executable], "compile_time.py"),
    "checkpoints": (ON_RANKS, "checkpoints.py"),
    "growth": (ON_RANKS, "growth.py"),
    "memory": ([sys.executable], "memory.py"),
    "imports": ([sys.executable], "imports.py"),
    "layouts": ([sys.executable], "layouts.py"),
}


def run(name: str) -> list[dict[str, object]]:
    launcher, command = RUNS[name]
    script, *options = command.split()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "results.json")
        if subprocess.run([*launcher, HERE / script, *options, "--json", path]).returncode:
            raise SystemExit(f"the benchmark {name!r} failed")
        return json.loads(path.read_text())


def chart(results: list[harness.Result], path: Path) -> None:
    """A bar for each comparison, to the right where shardplug is faster."""
    bars = [
        (f"{result.work.replace('`', '')}: {name}", result.speed_up(name))
        for result in results
        if harness.OURS in result.samples and result.unit != "MB"
        for name in result.samples
        if not name.startswith(harness.OURS)
    ]
    figure = Figure(figsize=(8, 1 + 0.24 * len(bars)), layout="constrained")
    axes = figure.subplots()
    leads = [lead for _, lead in bars]
    colours = ["tab:blue" if lead >= 1 else "tab:orange" for lead in leads]
    drawn = axes.barh(range(len(bars)), [lead - 1 for lead in leads], left=1, color=colours)
    axes.bar_label(drawn, [f"{lead:.2f}x" for lead in leads], padding=3, fontsize=8)
    axes.set_yticks(range(len(bars)), [label for label, _ in bars], fontsize=8)
    axes.set(xscale="log", xlabel="shardplug's speed over the contender's", ylim=(len(bars), -1))
    axes.set_xlim(min(leads, default=1) / 3, max(leads, default=1) * 4)
    axes.xaxis.set_major_formatter("{x:g}x")
    rcParams["svg.fonttype"] = "none"
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(RUNS))
    parser.add_argument("--out", type=Path, default=Path("build"), help="`docs` updates the manual")
    args = parser.parse_args()
    if unknown := set(args.names) - RUNS.keys():
        parser.error(f"there is no benchmark {unknown.pop()!r}")
    args.out.mkdir(parents=True, exist_ok=True)
    stored, page = args.out / "benchmarks.json", args.out / "benchmarks.md"
    found = json.loads(stored.read_text()) if stored.exists() else {}
    for name in args.names or RUNS:
        found[name] = run(name)
        stored.write_text(json.dumps(found) + "\n")
    results = [harness.Result(**result) for name in RUNS for result in found.get(name, ())]
    chart(results, args.out / "benchmarks.svg")
    table = f"<!-- figures -->\n{harness.table(results)}\n<!-- end -->"
    text = page.read_text() if page.exists() else "<!-- figures --><!-- end -->\n"
    page.write_text(re.sub(r"<!-- figures -->.*<!-- end -->", table, text, flags=re.DOTALL))
    print(f"Wrote {page}, and the JSON and chart beside it.")


if __name__ == "__main__":
    main()
