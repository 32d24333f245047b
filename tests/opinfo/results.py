"""What the sweep found, and the coverage page made from it."""

import re
import textwrap
from collections import Counter, defaultdict
from dataclasses import dataclass, field

CLASSES = {
    "none": "No collective in any case that spreads the first input, and no other, over ranks",
    "some": "Collectives in some such case, but not an all-gather of the input in every one",
    "gathered": "Implemented, but every such case all-gathered as many elements as the input has",
    "fallback": "At least one case needs the fallback",
    "raises": "At least one case raises an error",
    "wrong": "At least one case differs from dense",
}
RUN_TARGET, SHARDED_TARGET, SHARDED_TARGET_ON_A_MESH = 0.97, 0.87, 0.85
_MESH_HEADING = "## On a 2 x 2 mesh"
# From that heading up to the next. Each sweep rewrites its own part of the page.
_MESH_SECTION = re.compile(rf"(?:{_MESH_HEADING}\n.*?)?(?=^## Method)", re.DOTALL | re.MULTILINE)


@dataclass
class Case:
    """One sample in one layout."""

    where: str
    telling: bool = False
    """The entry's own op, with only its first input split, and that over several ranks."""
    communicated: bool = False
    gathered: bool = False
    rounded: bool = False
    fallback: str = ""
    """The function that needed it."""
    error: str = ""
    wrong: bool = False


@dataclass
class Result:
    """One entry."""

    name: str
    cases: list[Case] = field(default_factory=list)
    left_out: str = ""

    @property
    def split(self):
        return [case for case in self.cases if case.telling] or self.cases

    @property
    def kind(self):
        if any(case.wrong for case in self.cases):
            return "wrong"
        if any(case.error for case in self.cases):
            return "raises"
        if any(case.fallback for case in self.cases):
            return "fallback"
        if all(case.gathered for case in self.split):
            return "gathered"
        return "some" if any(case.communicated for case in self.split) else "none"

    def explain(self, most=2):
        """The entry's class, and the first cases that keep it from a better one."""
        failed = sorted((c for c in self.cases if c.error), key=lambda case: not case.wrong)
        bad = failed or [case for case in self.cases if case.fallback]
        lines = [
            f"{self.name}: {self.kind}, in {len(bad or self.split)} of {len(self.cases)} cases"
        ]
        for case in bad[: most if failed else 1]:
            lines += [
                f"  {case.where}",
                textwrap.indent(_shortened(case.error) or case.fallback, "    "),
            ]
        return "\n".join(lines)


def _shortened(text, most=24):
    lines = [line for line in text.splitlines() if line.strip(" ^")]
    return "\n".join(lines if len(lines) <= most else [*lines[:4], "...", *lines[5 - most :]])


def shares(results):
    """The number of entries tried, those that run, and those that run on shards."""
    count = Counter(result.kind for result in results if result.cases)
    sharded = count["none"] + count["some"]
    return count.total(), sharded + count["gathered"] + count["fallback"], sharded


def summary(results):
    tried, run, sharded = shares(results)
    wrong = sum(result.kind == "wrong" for result in results)
    return (
        f"Of {tried} entries, {wrong} are wrong, {run} run ({run / max(tried, 1):.1%}), and "
        f"{sharded} ({sharded / max(tried, 1):.1%}) run with `SHARDPLUG_FALLBACK=error` and do not "
        "always gather."
    )


def page(results, version, ranks, samples, old=""):
    """The text of docs/coverage.md, with the section on meshes that its `old` text has."""
    tried = [result for result in results if result.cases]
    cases = [case for result in tried for case in result.cases]
    count, left_out = Counter(result.kind for result in tried), defaultdict(list)
    for result in results:
        if not result.cases:
            left_out[result.left_out].append(f"`{result.name}`")
    paragraphs = [
        "# Op coverage",
        f"`make opinfo` writes this page. It runs the float32 entries of the OpInfo database in "
        f"torch {version}, which are torch's own test inputs, on {' and '.join(map(str, ranks))} "
        f"CPU ranks: {len(cases):,} cases in all.",
        f"**{summary(results)}**",
        _table(["Class", "Entries", "Meaning"], [[k, count[k], v] for k, v in CLASSES.items()]),
        "The classes describe the call itself. A pending sum is taken when the result is used, and "
        "a plain operand's gradient is summed in the backward pass. An op moves its operands if a "
        "dim that it needs whole is split, and gathers them if it has no other dim, as when "
        "inverting one matrix.",
        "## Method",
        f"Each entry gives up to {samples} seeded samples, and a few more that are empty, 0-dim, "
        "in place or methods. The first input is split on each dim in turn: evenly, unequally, "
        "with an empty shard, in reverse, over some of the ranks, with several shards on a rank, "
        "or as a grid. Then the other inputs are split too. Each case compares with dense torch "
        "the shapes, dtypes and values of the results and of the inputs after the call, and the "
        "gradients for random cotangents wherever dense torch has them. It also compares whether "
        "each result is a view, is an input, or aliases one.",
        "Some samples run again with their numbers as 0-dim tensors, and as NumPy scalars, "
        "wherever dense torch takes those. Each such case repeats its call, and then changes the "
        "numbers, to show that no cached decision outlives them.",
        "Values must agree to a relative 1e-4 or an absolute 1e-5. Sums that cancel can miss that "
        "through rounding alone, so a case also passes if it agrees to 1e-2, and to 1e-9 when run "
        f"again in float64. That applied to {sum(case.rounded for case in cases)} cases.",
        "`make opinfo ARGS='linalg.* sort --samples 50'` runs some entries, and prints the cases "
        "that fail or fall back. The test suite runs a seeded slice.",
        "## Entries left out",
        _table(["Reason", "Entries"], [[k, ", ".join(v)] for k, v in sorted(left_out.items())]),
        "## Entries",
        "The last three columns count the cases that spread only the first input over ranks.",
        _table(
            ["Entry", "Class", "Cases", "No communication", "Some", "Gathered"], map(_row, tried)
        ),
    ]
    kept = _MESH_SECTION.search(old)
    return _with_section(_text(paragraphs), kept[0] if kept else "")


def with_mesh_section(old, results, version, samples):
    """The text of docs/coverage.md, with the results of the sweep on a mesh in place of the old."""
    tried = [result for result in results if result.cases]
    cases = [case for result in tried for case in result.cases]
    names = {kind: [f"`{r.name}`" for r in tried if r.kind == kind] for kind in CLASSES}
    rows = [
        [kind, len(found), "" if kind in ("none", "some") else ", ".join(found)]
        for kind, found in names.items()
    ]
    paragraphs = [
        _MESH_HEADING,
        f"`make opinfo ARGS='--mesh --samples {samples}'` runs the same entries of torch {version} "
        f"on four CPU ranks: {len(cases):,} cases in all, of which "
        f"{sum(case.rounded for case in cases)} pass by the rule for rounding below.",
        f"**{summary(results)}**",
        _table(["Class", "Entries", "Which"], rows),
        "Both axes cut the first input: each dim in turn together with another, and then one dim "
        "twice. Then the other inputs are cut too, alike, differently, or each by one axis alone. "
        "Every rank compares its own results, so replicas that differ count as wrong. An "
        "implementation that knows only one axis, and has the other gathered for it, counts as a "
        "fallback.",
    ]
    return _with_section(old, _text(paragraphs) + "\n")


def _with_section(text, section):
    return _MESH_SECTION.sub(lambda _: section, text, count=1)


def _text(paragraphs):
    wrapped = (text if text[0] == "|" else textwrap.fill(text, 100) for text in paragraphs)
    return "\n\n".join(wrapped) + "\n"


def _row(result):
    count = Counter(2 if c.gathered else int(c.communicated) for c in result.split if not c.error)
    return [f"`{result.name}`", result.kind, len(result.cases), count[0], count[1], count[2]]


def _table(head, rows):
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
