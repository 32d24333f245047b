"""`shardplug check`, on plugins that are wrong in known ways."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch
from tests.authors.plugins import MIXED, PRELUDE, WRONG
from tests.plugins.fakes import Site

from shardplug import ChunkShardingSpec, Layout, Ranks
from shardplug.errors import FallbackWarning
from shardplug.testing import RankError, RankPool, assert_equals_dense
from shardplug_testing._check import cases

# One process serves all the commands, as torch's samples take seconds to import.
DRIVER = """
import contextlib, io, json, sys
from shardplug.cli import main
results = {}
for command in sys.argv[1:]:
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main(["check", *command.split()])
        except SystemExit as error:
            status = error.code
    results[command] = status, out.getvalue(), err.getvalue()
print(json.dumps(results))
"""
QUICK = "--ranks 2 --depth 2 --json"
COMMANDS = [
    *(f"{name} {QUICK}" for name in [*WRONG, "mixed"]),
    *("mixed lonely", "mixed lonely --strict", "mixed nothing", "mixd", "shm"),
    *("broken --json", "strays", "rejected --json"),
]
SIN = "op = rules.elementwise(torch.sin)\n@hookimpl\ndef shardplug_samples():\n    yield "


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("site"))
    sources = {**WRONG, "mixed": MIXED, "broken": "1 / 0"}
    sources |= {"strays": SIN + "partial(torch.cos, 1)", "rejected": SIN + "partial(torch.sin, 1)"}
    for name, source in sources.items():
        site.install(name, PRELUDE + source)
    return site


@pytest.fixture(scope="module")
def ran(site):
    done = subprocess.run(
        [sys.executable, "-c", DRIVER, *COMMANDS],
        env={**os.environ, "PYTHONPATH": str(site.path)},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("name", "flaw", "most"),
    [
        ("means", "result differs", 3),
        ("bias", "result differs", 3),
        ("gradient", "the gradient of inputs[0] differs", 2),
        ("index", "result differs", 2),
    ],
)
def test_a_wrong_plugin_fails_with_a_small_case(ran, site, monkeypatch, name, flaw, most):
    status, out, _ = ran[f"{name} {QUICK}"]
    report = json.loads(out)
    assert (status, report["passed"], report["failed"]) == (1, 0, 1)
    (row,) = report["ops"]
    assert row["error"].startswith(flaw)
    tensors = "".join(re.findall(r"torch\.tensor\(.*", row["code"]))
    assert 0 < len(re.findall(r"\d+\.\d*", tensors)) <= most, row["code"]
    assert_it_fails_when_pasted(row["code"], flaw, name, site, monkeypatch)


@pytest.mark.parametrize("op", ["stale", "odd"])
def test_a_case_that_needs_repeats_or_an_odd_spec_can_be_pasted(ran, site, monkeypatch, op):
    rows = json.loads(ran[f"mixed {QUICK}"][1])["ops"]
    (code,) = (row["code"] for row in rows if row["op"].endswith(f".{op}"))
    assert_it_fails_when_pasted(code, "result differs", "mixed", site, monkeypatch)


def assert_it_fails_when_pasted(code, flaw, plugin, site, monkeypatch):
    def pasted():
        names = {}
        exec(code, names)
        next(test for key, test in names.items() if key.startswith("test_"))()

    monkeypatch.syspath_prepend(site.path)
    others = ",".join({*WRONG, "mixed", "broken", "strays", "rejected"} - {plugin})
    pool = RankPool(2, env={"SHARDPLUG_DISABLE": others})
    with pool, pytest.raises(RankError, match=re.escape(flaw)):
        pool.run(pasted)


@pytest.mark.parametrize(
    ("op", "status", "text"),
    [
        ("lonely", "unchecked", "no samples"),
        ("shy", "unchecked", "served none"),
        ("unknown", "unchecked", "no Unknown was made"),
        ("crash", "failed", "amax(): Expected reduction dim"),
        ("noisy", "failed", "generators in different states"),
        ("constant", "failed", "its random values have mean 0 "),
        ("scribble", "failed", "changed something before it returned NotImplemented"),
        ("stale", "failed", "result differs"),
        ("rough", "failed", "result differs"),
        ("masked", "failed", "the gradient of"),
        ("odd", "failed", "result differs"),
        ("cos", "failed", "the plugin 'ops' may come before it"),
        ("cos", "failed", "result differs"),
        ("rand_like", "passed", "not dense's values"),
        ("twice", "passed", "Guessable"),
        ("sin", "passed", "'gradients': True"),
    ],
)
def test_each_op_is_judged_by_what_it_served(ran, op, status, text):
    rows = json.loads(ran[f"mixed {QUICK}"][1])["ops"]
    (row,) = (row for row in rows if row["op"].endswith(f".{op}"))
    assert row["status"] == status, row
    assert text in repr(row).replace("\\'", "'")
    assert (row["cases"] > 0) or status != "passed"


@pytest.mark.parametrize(
    ("command", "status", "text"),
    [
        (f"mixed {QUICK}", 1, "[15/15, 9 failed] torch.sin"),
        ("mixed lonely", 0, "mixed: 0 passed, 0 failed, 1 unchecked, on 1, 2, 3, 4 ranks"),
        ("mixed lonely --strict", 1, "unchecked"),
        ("mixed nothing", 2, "no op of 'mixed' matches 'nothing'"),
        ("mixd", 2, "Did you mean 'mixed'?"),
        ("shm", 0, "no ops to check"),
        ("broken --json", 1, '"error": "the plugin \'broken\' is not loaded: ZeroDivisionError'),
        ("strays", 1, "torch.cos, which is not one of its ops"),
        ("rejected --json", 1, "the plugin's sample"),
    ],
)
def test_exit_statuses(ran, command, status, text):
    found, out, err = ran[command]
    assert found == status
    assert text in out + err


def test_the_least_depth_cuts_every_dim_in_the_awkward_ways():
    shapes, seen = [(9, 8, 10), (11,)], set()
    for size in (2, 3, 4):
        for case in cases.general(shapes, size, depth=1):
            for at, (spec, shape) in enumerate(zip(case, shapes, strict=True)):
                if spec and (layout := Layout.of(spec, shape, Ranks(range(size)))).split:
                    sizes, owners = layout.split.sizes, layout.split.owners
                    kinds = (0 in sizes, len(set(sizes) - {0}) > 1, len(owners) > len(set(owners)))
                    seen |= {(at, layout.dim, kind) for kind, holds in enumerate(kinds) if holds}
    assert len(seen) == 4 * 3


@pytest.mark.ranks(2)
def test_faults_that_check_found_in_the_bundled_ops():
    rows = ChunkShardingSpec(0, [0, 1])
    six = [torch.rand(2) + 1 for _ in range(6)]
    assert_equals_dense(
        lambda *xs: torch._foreach_addcdiv(xs[:2], xs[2:4], xs[4:], value=3),
        *six,
        specs=[[rows] * 6],
    )
    with pytest.warns(FallbackWarning):
        assert_equals_dense(
            lambda x, *rest: torch._amp_foreach_non_finite_check_and_unscale_([x], *rest),
            *(torch.tensor([1, torch.inf]), torch.zeros(1), torch.ones(1)),
            specs=[[None, rows, None]],
            gradients=False,
        )
    assert_equals_dense(torch.bernoulli, torch.tensor([0.0, 1, 1]), specs=[[rows]])
    assert_equals_dense(lambda x: torch.normal(x, 0.0), torch.randn(3), specs=[[rows]])
