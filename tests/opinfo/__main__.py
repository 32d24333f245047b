"""Run torch's OpInfo database on shards. With no patterns, also write docs/coverage.md.

For example, `python -m tests.opinfo --mesh softmax 'F.conv*'` runs some entries on a 2 x 2 mesh.
"""

import argparse
import fnmatch
import math
import pickle
import sys
import time
from importlib.metadata import version
from pathlib import Path

from tests.opinfo import results, sweep

PAGE = Path(__file__).parents[2] / "docs" / "coverage.md"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.opinfo", description=__doc__)
    parser.add_argument("patterns", nargs="*", help="such as sort, 'linalg.*' or 'F.conv*'")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--ranks", type=int, nargs="+", default=[2, 3], help="default: 2 3")
    where.add_argument("--mesh", action="store_true", help="on a 2 x 2 mesh of four ranks")
    parser.add_argument("--device", choices=["cpu", "sim", "cuda"], default="cpu")
    parser.add_argument("--samples", type=int, default=6, help="for each entry (default: 6)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--show", type=int, default=2, help="failing cases to print for an entry")
    parser.add_argument(
        "--keep",
        type=Path,
        metavar="FOLDER",
        help="save results there, and skip those saved",
    )
    parser.add_argument(
        "--minutes", type=float, default=math.inf, help="start no entry after this long"
    )
    options = parser.parse_args()

    deadline = time.monotonic() + 60 * options.minutes
    mesh = sweep.MESH if options.mesh else None
    sizes = [math.prod(mesh)] if mesh else options.ranks
    pools = [sweep.new_pool(size, options.device) for size in sizes]
    every, names = sweep.entry_names(pools[0]), set()
    for pattern in options.patterns or ["*"]:
        spelt = pattern.replace("F.", "nn.functional.")
        matches = fnmatch.filter(every, spelt) + fnmatch.filter(every, f"{spelt}.*")
        if not matches:
            parser.error(f"no float32 entry matches {pattern!r}")
        names.update(matches)

    found = []
    for name in sorted(names):
        file = options.keep and _file_for(name, options)
        if file and file.exists():
            result = pickle.loads(file.read_bytes())
        elif time.monotonic() > deadline:
            continue
        else:
            result = sweep.run_entry(pools, name, options.samples, options.seed, mesh)
            if file:
                file.write_bytes(pickle.dumps(result))
        found.append(result)
        if result.cases and result.kind not in ("none", "some"):
            print(result.explain(options.show), flush=True)
    print(results.summary(found))
    tried, run, sharded = results.shares(found)
    if len(found) < len(names):
        print(f"Time ran out with {len(names) - len(found)} entries left.")
        return True
    if options.patterns or options.device != "cpu":
        return run < tried
    release = version("torch").partition("+")[0]
    if mesh:
        text = results.with_mesh_section(PAGE.read_text(), found, release, options.samples)
    else:
        text = results.page(found, release, options.ranks, options.samples, PAGE.read_text())
    PAGE.write_text(text)
    target = results.SHARDED_TARGET_ON_A_MESH if mesh else results.SHARDED_TARGET
    short = run < results.RUN_TARGET * tried or sharded < target * tried
    return short or any(result.kind == "wrong" for result in found)


def _file_for(name, options):
    """Where an entry's result is kept. Sweeps with other options do not share it."""
    where = "mesh" if options.mesh else "-".join(map(str, options.ranks))
    folder = options.keep / f"{options.device}_{where}_{options.samples}_{options.seed}"
    folder.mkdir(parents=True, exist_ok=True)
    return folder / f"{name}.pickle"


if __name__ == "__main__":
    sys.exit(main())
