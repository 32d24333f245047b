"""`shardplug check`, on plugins that are wrong in known ways."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tests.authors.plugins import MIXED, ON_A_MESH, PRELUDE, WRONG
from tests.plugins.fakes import Site

from shardplug import ChunkShardingSpec, Layout, Ranks
from shardplug.errors import FallbackWarning
from shardplug.testing import RankError, RankPool, assert_equals_dense
from shardplug_testing._check import cases

ROOT = Path(__file__).parents[2]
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
FAULTY = "faulty --ranks 2 --depth 1 --json"
MESH = "meshes --ranks 4 --depth 1 --json"
COMMANDS = [
    *(f"{name} {QUICK}" for name in [*WRONG, "mixed"]),
    FAULTY,
    MESH,
    "meshes released --ranks 4 --depth 1",
    *("mixed lonely", "mixed lonely --strict", "mixed nothing", "mixd", "checkpoint"),
    *("broken --json", "strays", "rejected --json"),
]
PLUGINS = {*WRONG, "mixed", "meshes", "faulty", "broken", "strays", "rejected"}
SIN = "op = rules.elementwise(torch.sin)\n@hookimpl\ndef shardplug_samples():\n    yield "


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("site"))
    sources = {**WRONG, "mixed": MIXED, "meshes": ON_A_MESH, "broken": "1 / 0"}
    sources |= {"strays": SIN + "partial(torch.cos, 1)", "rejected": SIN + "partial(torch.sin, 1)"}
    for name, source in sources.items():
        site.install(name, PRELUDE + source)
    site.install("faulty", Path(__file__).with_name("faulty.py").read_text())
    return site


def run(site, commands, **env):
    """Each command's exit status, output and errors."""
    path = os.pathsep.join(map(str, [site.path, ROOT, *sys.path]))
    done = subprocess.run(
        [sys.executable, "-c", DRIVER, *commands],
        env={**os.environ, "PYTHONPATH": path, **env},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def ran(site):
    return run(site, COMMANDS)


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


#: Each op of faulty.py that is wrong, the variant that shows it, and the flaw.
FAULTS = {
    "views_its_input": ("transposed inputs", "view size is not compatible"),
    "assumes_row_major": ("transposed inputs", "result differs"),
    "assumes_no_gaps": ("sliced inputs", "result differs"),
    "ignores_the_offset": ("offset inputs", "result differs"),
    "copies_the_strides": ("expanded inputs", "refers to a single memory location"),
    "copies_for_a_view": ("", "the memory of result is 'not shared with an input'"),
    "views_for_a_copy": ("", "the memory of result is 'shared with inputs[0]'"),
    "guards_a_copy": ("", "the memory of result is 'shared with inputs[0]'"),
    "changes_its_input": ("", "inputs[0] after the call differs"),
    "always_float32": ("float16 inputs", "the dtype of result is torch.float32"),
    "overflows": ("long float16 inputs", "but got inf"),
    "accumulates_in_bfloat16": ("long bfloat16 inputs", "result differs"),
    "rounds_integers": ("int64 inputs", "result differs"),
    "wraps_around": ("uint8 inputs", "result differs"),
    "counts_bools": ("bool inputs", "the dtype of result is torch.int64"),
    "does_not_promote": ("mixed dtypes", "the dtype of result is torch.float32"),
    "forgets_the_conjugate": ("complex64 inputs", "the gradient of inputs[0] differs"),
    "averages_integers": ("int64 inputs", "dense raises RuntimeError: mean()"),
    "wraps_any_dim": ("a dim out of range", "dense raises IndexError"),
    "crops_an_operand": ("shapes that do not fit", "dense raises RuntimeError: The size"),
    "pads_empty_shards_with_zero": ("", "result differs"),
    "assumes_equal_shards": ("", "result differs"),
    "spoils_the_next_ones_result": ("", "result differs"),
    "keeps_its_own_gradient": ("", "the gradient of inputs[1] differs"),
}


@pytest.fixture(scope="module")
def faulty(ran):
    return {row["op"].rpartition(".")[2]: row for row in json.loads(ran[FAULTY][1])["ops"]}


@pytest.fixture(scope="module")
def lasting_pool():
    with RankPool(2, env={"SHARDPLUG_DISABLE": ",".join(PLUGINS - {"faulty"})}) as pool:
        yield pool


@pytest.fixture
def pool(lasting_pool, site, monkeypatch):
    # Only for one test, or a pool that later modules share would load the wrong plugins too.
    monkeypatch.syspath_prepend(site.path)
    return lasting_pool


@pytest.mark.parametrize("op", FAULTS)
@pytest.mark.filterwarnings("ignore::shardplug.errors.FallbackWarning")
def test_each_fault_is_found_and_its_correction_passes(faulty, pool, op):
    (variant, flaw), row = FAULTS[op], faulty[op]
    assert row["status"] == "failed"
    assert re.match(r"(?:with (.*?): )?", row["error"])[1] == (variant or None)
    assert flaw in row["error"]
    assert variant.replace(" ", "_") in row["code"] and len(row["code"]) < 700
    if "failed: " not in row["error"]:
        assert flaw in pool.run(flaw_when_pasted, row["code"])[0]
    else:
        with pytest.raises(RankError, match=flaw):
            pool.run(paste, row["code"])
    assert (faulty[f"{op}_fixed"]["status"], faulty[f"{op}_fixed"]["notes"]) == ("passed", [])
    pool.run(paste, row["code"].replace(f"faulty.{op}(", f"faulty.{op}_fixed("))


def test_refusals_and_rounding_are_no_faults(faulty):
    assert {op for op, row in faulty.items() if row["status"] == "failed"} == FAULTS.keys()
    assert faulty["rounds_each_term"]["status"] == faulty["refuses_halves"]["status"] == "passed"
    assert faulty["only_defers"]["status"] == "unchecked"
    assert faulty["only_defers_fixed"]["status"] == "passed"
    assert faulty["refuses_halves"]["notes"] == [
        "it raised NotImplementedError for float16 inputs, long float16 inputs"
    ]


@pytest.fixture(scope="module")
def on_a_mesh(ran):
    return {row["op"].rpartition(".")[2]: row for row in json.loads(ran[MESH][1])["ops"]}


@pytest.mark.parametrize(
    ("op", "flaw"),
    [
        ("sums_one_axis", "result differs"),
        ("keeps_a_gradient", "the gradient of inputs[0] differs"),
        ("one_cut_a_dim", "result differs"),
        ("reads_the_dim", "MeshError"),
    ],
)
def test_a_fault_on_a_mesh_is_found_and_can_be_pasted(on_a_mesh, site, monkeypatch, op, flaw):
    row = on_a_mesh[op]
    assert row["status"] == "failed"
    assert row["error"].startswith("on a 2 x 2 mesh: ") and flaw in row["error"]
    assert_it_fails_when_pasted(row["code"], flaw, "meshes", site, monkeypatch, ranks=4)


def test_right_ops_pass_on_a_mesh_and_one_that_gathers_is_named(on_a_mesh, ran):
    for op in ("right", "rule", "released"):
        row = on_a_mesh[op]
        assert row["status"] == "passed" and row["mesh_cases"] > 0, row
        assert row["gathered_cases"] == row["mesh_cases"] * (op == "released")
        assert bool(row["notes"]) == (op == "released")
    status, out, _ = ran["meshes released --ranks 4 --depth 1"]
    assert status == 0
    assert "on a mesh, it gathers all axes but one" in out and "and a 2 x 2 mesh" in out


def paste(code):
    names = {}
    exec(code, names)
    next(test for key, test in names.items() if key.startswith("test_"))()


def flaw_when_pasted(code):
    """A difference is caught on the ranks, so that they need not restart."""
    with pytest.raises(AssertionError) as caught:
        paste(code)
    return str(caught.value)


def assert_it_fails_when_pasted(code, flaw, plugin, site, monkeypatch, ranks=2):
    monkeypatch.syspath_prepend(site.path)
    others = ",".join(PLUGINS - {plugin})
    pool = RankPool(ranks, env={"SHARDPLUG_DISABLE": others})
    with pool, pytest.raises(RankError, match=re.escape(flaw)):
        pool.run(paste, code)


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
        ("checkpoint", 0, "no ops to check"),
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
