"""`trace`, `picture`, and collectives in torch's profiler."""

import inspect
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
import torch.nn.functional as F
from tests.mesh.meshes import axes, cut

import shardplug
from shardplug import (
    ChunkShardingSpec,
    EnumerableShardingSpec,
    Layout,
    Ranks,
    ShardMetadata,
    Split,
    picture,
)
from shardplug.errors import FallbackWarning

ROWS, COLUMNS = ChunkShardingSpec(0, [0, 1]), ChunkShardingSpec(1, [0, 1])


@pytest.mark.ranks(2)
def test_a_trace_has_plugins_layouts_collectives_and_lines():
    x = torch.ones(3, 4, requires_grad=True)
    up, down = shardplug.ones(ROWS, 6, 4), shardplug.ones(COLUMNS, 5, 6)
    with shardplug.count_collectives() as count, shardplug.trace() as trace:
        line = inspect.currentframe().f_lineno
        hidden = F.linear(x, up)
        assert (hidden.shape, hidden.dtype) == ((3, 6), torch.float32)  # not ops
        F.linear(hidden, down).t().exp().sum().backward()
        shardplug.full_tensor(up)
    found = [(s.op, s.plugin, s.inputs, s.outputs, s.collectives) for s in trace.steps]
    linear = "torch.nn.functional.linear"
    assert found == [
        (linear, "ops", ["[3, 4]", "[6, 4] dim 0"], ["[3, 6] dim 1"], []),
        (linear, "ops", ["[3, 6] dim 1", "[5, 6] dim 1"], ["[3, 5] partial"], []),
        ("torch.Tensor.t", None, ["[3, 5] partial"], ["[5, 3] partial"], []),
        ("torch.Tensor.exp", None, ["[5, 3] partial"], ["[5, 3]"], [("all_reduce", 60)]),
        ("Tensor.backward", None, [], [], [("all_reduce", 48)]),
        ("full_tensor", None, [], [], [("all_gather", 48)]),
    ]
    assert [s.where for s in trace.steps] == [f"{__file__}:{line + n}" for n in (1, 3, 3, 3, 3, 4)]
    assert count.bytes == 156
    assert str(trace).endswith("in all: 2 x all_reduce 108 B, all_gather 48 B")


@pytest.mark.ranks(2)
def test_a_trace_names_who_served_not_who_was_asked():
    x = shardplug.ones(ROWS, 4)
    shardplug.register_plugin(shardplug.sharded_op(torch.sin)(lambda input: NotImplemented), "shy")
    shardplug.register_plugin(shardplug.sharded_op(torch.tan)(lambda input: x.sin() / x.cos()), "a")
    with shardplug.trace() as outer:
        x.tan()
        with shardplug.trace() as inner, pytest.warns(FallbackWarning):
            x.histc()
        torch.add(x, 1, out=torch.empty(4))
        with pytest.raises(RuntimeError):
            x.view(5)
    assert [step.plugin for step in outer.steps] == ["a", "(fallback)", "ops", "ops"]
    assert [step.plugin for step in outer.steps[0].steps] == ["ops"] * 3
    assert inner.steps == outer.steps[1:2]
    assert "raised RuntimeError" in outer.table()
    assert ("  Tensor.sin" in outer.table(2), "Tensor.sin" in outer.table()) == (True, False)


@pytest.mark.ranks(2)
def test_one_rank_may_trace_and_it_leaves_nothing_behind():
    x = shardplug.ones(ROWS, 4)
    kinds = (shardplug.ShardedTensor, shardplug.PartialTensor)

    def state():
        calls = [found.call for found in shardplug.op_table().implementations(torch.sum)]
        return [vars(kind)["__torch_function__"] for kind in kinds], calls

    before = state()
    if shardplug.group_of().rank == 0:
        with pytest.raises(ZeroDivisionError), shardplug.trace() as trace:
            int(x.sum()) / 0
        assert x.sum() == 4
        assert len(trace.steps) == 1
    else:
        assert int(x.sum()) == x.sum() == 4  # the same two sums as on rank 0
    assert state() == before


@pytest.mark.ranks(2)
def test_the_profiler_names_collectives():
    x = shardplug.ones(ROWS, 4, 4)
    with torch.profiler.profile(acc_events=True) as profile:
        x.sum()
        shardplug.full_tensor(shardplug.reshard(x, COLUMNS))
    names = [event.name for event in profile.events() if event.name.startswith("shardplug::")]
    assert names == [f"shardplug::{n}" for n in ("all_reduce", "check", "all_to_all", "all_gather")]


@pytest.mark.ranks(3)
def test_pictures():
    boxes = [([0, 0], [1, 4], 2), ([1, 0], [2, 3], 0), ([1, 3], [2, 1], 2)]
    grid = shardplug.ones(EnumerableShardingSpec([ShardMetadata(*box) for box in boxes]), 3, 4)
    many = shardplug.ones(ChunkShardingSpec(0, [0, 1, 2] * 20), 60)
    deep = shardplug.ones(ChunkShardingSpec(1, [1, 0]), 2, 5, 3, 4)
    partial = shardplug.PartialTensor.from_local(torch.ones(2))
    with shardplug.count_collectives() as count:
        assert str(picture(grid)).splitlines() == [
            "[3, 4]: dim 0 down, dim 1 across",
            "       0:3      3:4",
            "    +--------+--------+",
            "0:1 | rank 2 | rank 2 |",
            "    +--------+--------+",
            "1:3 | rank 0 | rank 2 |",
            "    +--------+--------+",
            "elements: rank 0 has 6, rank 1 has 0, rank 2 has 6",
        ]
        cells = ElementTree.fromstring(picture(grid)._repr_html_()).findall(".//td")
        assert [cell.text[-1] for cell in cells] == list("2202")
        assert len({cell.get("style") for cell in cells}) == 2
        assert str(picture(many)).splitlines()[1].split()[-3:] == ["5:6", "...", "59:60"]
        assert "dim 1 down, dim 3 across" in str(picture(deep))
        assert "3:5 | rank 0 |" in str(picture(shardplug.layout_of(deep)))
        assert str(picture(partial)) == "[2]: every rank holds a term of the sum"
        assert str(picture(torch.ones(2))) == "[2]: every rank holds all of it"
        assert str(picture(deep[:0])) == "[0, 5, 3, 4]: it has no elements"
    assert (count.calls, count.checks) == (0, 0)
    with pytest.raises(TypeError, match="not list"):
        picture([1])


@pytest.mark.ranks(2, 4)
def test_the_page_prints_what_it_shows(world_size):
    page = (Path(__file__).parents[2] / "docs" / "debugging.md").read_text()
    pairs = re.findall(r"```python\n(.*?)```\n\n```text\n(.*?)```", page, re.DOTALL)
    assert len(pairs) == 4
    on_a_mesh = pairs.pop(2)
    names = {"torch": torch, "F": F, "shardplug": shardplug, "ChunkShardingSpec": ChunkShardingSpec}
    for code, shown in pairs if world_size == 2 else [on_a_mesh]:
        printed = []
        names["print"] = printed.append
        exec(compile(code, "model.py", "exec"), names)
        if world_size == 2 or not shardplug.group_of().rank:
            assert "".join(f"{value}\n" for value in printed) == shown
    if world_size == 2:  # the last example asserts for itself
        exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[-1], names)


@pytest.mark.ranks(4)
def test_a_trace_and_a_count_name_axes_and_take_no_sum():
    outer, inner = axes()
    x, weight = cut(torch.ones(6, 6), (0, 1)), cut(torch.ones(5, 6), (None, 1))
    shardplug.register_plugin(shardplug.sharded_op(torch.tan)(lambda input: input.sin()), "old")
    with shardplug.count_collectives() as count, shardplug.trace() as trace:
        y = F.linear(x, weight)
        assert "in terms of a sum over" in str(picture(y))
        assert shardplug.pending_groups(y) == (inner,) and not count.calls
        y.exp()
        with pytest.warns(FallbackWarning):
            x.tan()
    linear, exp, tan = trace.steps
    across, along = (f"over ({axis.ranks[0]},{axis.ranks[1]})" for axis in (outer, inner))
    assert linear.inputs[1] == f"[5, 6] dim 1 {along}"
    assert linear.outputs == [f"[6, 5] dim 0 {across}, partial {along}"]
    assert ([kind for kind, _ in exp.collectives], exp.axes) == (["all_reduce"], [inner.ranks])
    assert (exp.plugin, tan.plugin) == ("ops", "old (on one axis)")
    assert re.search(rf"all_reduce \d+ B {re.escape(along)}", str(trace))
    assert count.axes[inner.ranks]["all_reduce"] == 1
    assert sum(sum(kinds.values()) for kinds in count.axes.values()) == count.calls == 2


@pytest.mark.ranks(4)
def test_pictures_on_a_mesh():
    def drawn(dims, kind="uneven"):
        lines = str(picture(cut(torch.ones(6, 3), dims, kind))).splitlines()
        return [lines[0], *lines[3::2], lines[-1]]

    assert drawn((0, 1))[1:3] == ["0:2 | rank 0 | rank 1 |", "2:6 | rank 2 | rank 3 |"]
    assert drawn((0, 1))[-1] == "elements: rank 0 has 2, rank 1 has 4, rank 2 has 4, rank 3 has 8"
    assert [line[-3] for line in drawn((0, 0), "strided")[1:7]] == list("012323")
    assert drawn((0, 0))[-1] == "elements: rank 0 has 6, rank 1 has 0, rank 2 has 0, rank 3 has 12"
    title, *rows = drawn((0, None))
    assert title.endswith("replicated over ({},{})".format(*axes()[1].ranks))
    assert rows[:2] == ["0:2 | ranks 0, 1 |", "2:6 | ranks 2, 3 |"]


def test_a_picture_of_a_large_mesh_that_does_not_run():
    data, tensor = Ranks(range(0, 1024, 16)), Ranks(range(16))
    cuts = [(0, Split.even(64, data)), (1, Split.even(32, tensor))]
    assert "| rank 1008 | rank 1009 |" in str(picture(Layout.from_cuts([64, 32], cuts)))
    cuts = [(dim, Split.even(4, Ranks([0, 1]))) for dim in (0, 1)]
    assert "numbered by their place" in str(picture(Layout.from_cuts([4, 4], cuts)))
