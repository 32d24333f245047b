"""A checkpoint from one mesh loads on any other, on one axis, and dense."""

import errno
import math

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from tests.checkpoint.helpers import (
    barrier,
    blank,
    cut_and_pending,
    flip,
    manifest_of,
    mesh_layouts,
    on_first_rank,
    same,
    shard_files,
    strays,
    two_axes,
)
from tests.checkpoint.test_format import VERSION_1, WEIGHT
from torch import nn, optim

import shardplug
from shardplug import Layout, Split, from_layout, layout_of, reshard
from shardplug.cli import main
from shardplug.errors import CheckpointError, MismatchError
from shardplug_checkpoint import _safetensors

pytestmark = pytest.mark.ranks(4)


@pytest.mark.parametrize("shape", [(5, 3), (0, 3)])
def test_every_layout_loads_as_every_other(shape, tmp_path):
    layouts = mesh_layouts(shape)
    dense = {name: torch.randn(shape) for name in layouts}
    shardplug.save({name: reshard(dense[name], layouts[name]) for name in layouts}, tmp_path)
    for stored in manifest_of(tmp_path)["tensors"].values():  # each replicated piece only once
        assert sum(math.prod(piece["sizes"]) for piece in stored["pieces"]) == math.prod(shape)
    for layout in layouts.values():
        state = shardplug.load({name: blank(layout) for name in dense}, tmp_path)
        for name, x in state.items():
            assert torch.equal(x.local_tensor(), shardplug.to_local(dense[name], layout)), name
    for state in ({}, {name: torch.zeros(shape) for name in dense}):
        assert all(same(x, dense[name]) for name, x in shardplug.load(state, tmp_path).items())
    on_first_rank(lambda: main(["export", str(tmp_path), str(tmp_path / "out")]))
    exported = load_file(tmp_path / "out" / "model.safetensors")
    torch.testing.assert_close(exported, dense, rtol=0, atol=0)


def test_version_1_loads_on_a_mesh():
    for layout in mesh_layouts(WEIGHT.shape).values():
        model = {"rows": blank(layout), "columns": blank(layout, torch.bfloat16)}
        model["tied"] = model["rows"]
        assert shardplug.load({"model": model, "step": 0}, VERSION_1)["step"] == 3
        assert same(model["rows"], WEIGHT)
        assert same(model["columns"], WEIGHT.bfloat16())


def test_replicas_share_the_writing_and_ties_are_kept(tmp_path):
    layouts = mesh_layouts((4, 6))
    state = {name: reshard(torch.randn(4, 6), layouts["rows"]) for name in "ab"}
    state["c"] = state["tied"] = reshard(torch.randn(4, 6), layouts["blocks"])
    shardplug.save(state, tmp_path)
    written = [sum(x.numel() for x in load_file(path).values()) for path in shard_files(tmp_path)]
    assert written == [18] * 4


def test_a_meta_tensor_is_replaced_by_one_of_its_layout_and_roles(tmp_path):
    row, _ = two_axes()
    layout, x = mesh_layouts((5, 3))["nested"].with_roles({row: "storage"}), torch.randn(5, 3)
    shardplug.save({"x": x}, tmp_path)
    meta = from_layout(torch.empty(layout.local_shape, device="meta"), layout)
    loaded = shardplug.load({"x": nn.Parameter(meta)}, tmp_path)["x"]
    assert layout_of(loaded) is layout
    assert isinstance(loaded, nn.Parameter)
    assert same(loaded, x)


def test_a_pending_sum_is_saved_as_its_value_and_not_loaded_into(tmp_path):
    x = torch.arange(15.0).view(5, 3)
    both = shardplug.PartialTensor.from_local(x * (dist.get_rank() - 1.25), two_axes())
    shardplug.save({"cut": cut_and_pending(x), "both": both}, tmp_path)
    assert all(same(each, x) for each in shardplug.load({}, tmp_path).values())
    with pytest.raises(TypeError, match=r"'cut', whose sum .* is still pending"):
        shardplug.load({"cut": cut_and_pending(x)}, tmp_path)


def test_bad_saves_raise_on_all_ranks_and_keep_the_old_checkpoint(tmp_path, monkeypatch):
    (row, column), x, layouts = two_axes(), torch.randn(4, 4), mesh_layouts((4, 4))
    good = reshard(x, layouts["blocks"])
    shardplug.save({"x": good}, tmp_path)
    with pytest.raises(MismatchError, match="'x' on rank 3 differ from those on rank 1"):
        shardplug.save({"x": reshard(x + (dist.get_rank() == 3), layouts["rows"])}, tmp_path)
    with pytest.raises(MismatchError, match="replicas are cut differently"):
        shardplug.save({"x": blank(layouts["blocks" if column.rank else "columns"])}, tmp_path)
    with pytest.raises(ValueError, match="some of its shards are on ranks outside"):
        shardplug.save({"x": good}, tmp_path, row)

    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    barrier()
    with monkeypatch.context() as patch:
        if dist.get_rank() == 2:
            patch.setattr(_safetensors, "write", full_disk)
        with pytest.raises(OSError, match="No space left"):
            shardplug.save({"x": good + 1}, tmp_path)
    barrier()
    assert strays(tmp_path) == []
    assert same(shardplug.load({"x": blank(layouts["dealt"])}, tmp_path)["x"], x)


def test_damage_to_one_piece_changes_nothing_on_any_rank(tmp_path):
    layout = mesh_layouts((4, 4))["blocks"]
    shardplug.save({"x": reshard(torch.ones(4, 4), layout)}, tmp_path)
    on_first_rank(lambda: flip(shard_files(tmp_path)[3], -1))
    with pytest.raises(CheckpointError, match="00003"):
        shardplug.load({"x": (x := blank(layout))}, tmp_path)
    assert same(x, torch.zeros(4, 4))


def test_each_stage_of_a_pipeline_saves_with_its_own_ranks(tmp_path):
    row, column = two_axes()
    stages = torch.randn(2, 5, 3)
    layout, folder = Layout((5, 3), 1, Split.even(3, row)), tmp_path / f"stage {column.rank}"
    shardplug.save({f"layer {column.rank}": reshard(stages[column.rank], layout)}, folder, row)
    barrier()
    for at, x in enumerate(stages):  # and the whole job reads it
        state = {f"layer {at}": blank(mesh_layouts((5, 3))["blocks"])}
        assert same(*shardplug.load(state, tmp_path / f"stage {at}").values(), x)


class Run:
    def __init__(self, kind, names, seed):
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5)).double()
        for layer, name in zip(self.model[::2], names, strict=False):
            layer.weight = nn.Parameter(reshard(layer.weight.detach(), mesh_layouts((5, 5))[name]))
        self.optim = kind(self.model.parameters(), 0.05)
        self.parts = {"model": self.model, "optim": self.optim}

    def train(self, steps):
        for step in steps:
            self.optim.zero_grad()
            x = torch.linspace(-1, step, 15, dtype=torch.double).view(3, 5)
            shardplug.full_tensor(self.model(x)).square().mean().backward()
            self.optim.step()
        return [shardplug.full_tensor(x).detach() for x in self.model.parameters()]


@pytest.mark.filterwarnings("ignore::shardplug.errors.FallbackWarning")
@pytest.mark.parametrize("kind", [optim.AdamW, optim.Adafactor])
def test_training_resumes_on_another_mesh_on_one_axis_and_dense(kind, tmp_path):
    expected, first = Run(kind, (), 0).train(range(4)), Run(kind, ("blocks", "nested"), 0)
    first.train(range(2))
    shardplug.save(first.parts, tmp_path)
    for names, as_objects in [
        (("crossed", "dealt"), True),
        (("nested", "rows"), False),
        (("job", "job"), True),
        ((), True),
    ]:
        run = Run(kind, names, seed=1)
        dicts = {key: part.state_dict() for key, part in run.parts.items()}
        state = shardplug.load(run.parts if as_objects else dicts, tmp_path)
        for key in () if as_objects else state:
            run.parts[key].load_state_dict(state[key])
        for x, moments in run.optim.state.items():
            assert all(layout_of(y) is layout_of(x) for y in moments.values() if y.shape == x.shape)
        torch.testing.assert_close(run.train(range(2, 4)), expected)


def test_a_parallelized_model_resumes_under_other_kinds_of_parallelism(tmp_path):
    def build(seed, options):
        run = Run(optim.AdamW, (), seed)
        if options is not None:
            shardplug.parallelize(run.model, **options)
            run.optim = run.parts["optim"] = optim.AdamW(run.model.parameters(), 0.05)
        return run

    expected = build(0, None).train(range(5))
    for step, options in enumerate(
        [{"data": 2, "fully_shard": True}, {}, {"data": 4, "fully_shard": True}, {"data": 2}, None]
    ):
        run = build(step, options)
        if step:
            shardplug.load(run.parts, tmp_path)
        found = run.train([step])
        shardplug.save(run.parts, tmp_path)
    torch.testing.assert_close(found, expected)
