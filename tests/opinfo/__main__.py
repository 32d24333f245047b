"""Run torch's OpInfo database on shards. With no patterns, also write docs/coverage.md."""

import argparse
import fnmatch
import sys
from importlib.metadata import version
from pathlib import Path

from tests.opinfo import results, sweep

PAGE = Path(__file__).parents[2] / "docs" / "coverage.md"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.opinfo", description=__doc__)
    parser.add_argument("patterns", nargs="*", help="such as sort, 'linalg.*' or 'F.conv*'")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 3], help="default: 2 3")
    parser.add_argument("--samples", type=int, default=6, help="for each entry (default: 6)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--show", type=int, default=2, help="failing cases to print for an entry")
    options = parser.parse_args()

    pools = [sweep.new_pool(size) for size in options.ranks]
    every, names = sweep.entry_names(pools[0]), set()
    for pattern in options.patterns or ["*"]:
        spelt = pattern.replace("F.", "nn.functional.")
        matches = fnmatch.filter(every, spelt) + fnmatch.filter(every, f"{spelt}.*")
        if not matches:
            parser.error(f"no float32 entry matches {pattern!r}")
        names.update(matches)

    found = []
    for name in sorted(names):
        found.append(result := sweep.run_entry(pools, name, options.samples, options.seed))
        if result.cases and result.kind not in ("none", "some"):
            print(result.explain(options.show), flush=True)
    print(results.summary(found))
    tried, run, sharded = results.shares(found)
    if options.patterns:
        return run < tried
    release = version("torch").partition("+")[0]
    PAGE.write_text(results.page(found, release, options.ranks, options.samples))
    short = run < results.RUN_TARGET * tried or sharded < results.SHARDED_TARGET * tried
    return short or any(result.kind == "wrong" for result in found)


if __name__ == "__main__":
    sys.exit(main())
