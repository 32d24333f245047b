"""Tensors with several axes, to and from DTensor and `torch.distributed.checkpoint`."""

import itertools

import pytest
import torch
import torch.distributed as dist
from tests.checkpoint.helpers import blank, cut_and_pending, mesh_layouts, same, two_axes
from tests.interop.test_conversions import aliased

import shardplug
from shardplug import Ranks, from_dtensor, full_tensor, layout_of, reshard, to_dtensor
from shardplug.errors import MeshError
from shardplug.testing import assert_collectives


def placements(dims):
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor.placement_types import _StridedShard

    kinds = [Replicate(), Shard(0), Shard(1), _StridedShard(0, split_factor=2)]
    return itertools.product(kinds, repeat=dims)


def torchs_part(x, placements, sizes, place):
    for placement, size, at in zip(placements, sizes, place, strict=True):
        if not placement.is_replicate():
            x = placement._split_tensor(x, size, with_padding=False)[0][at]
    return x


@pytest.mark.parametrize("rows", [1, 7, 13])
def test_the_cuts_give_each_rank_what_torch_would(rows):
    from shardplug_interop._placements import Axis, layout_for

    x, sizes = torch.arange(rows * 4).view(rows, 4), (2, 3, 2)
    for each in list(placements(3))[1:]:
        shards = {at: p for at, p in enumerate(each) if not p.is_replicate()}
        for place in itertools.product(*map(range, sizes)):
            axes = [Axis(Ranks(range(n), at), range(n)) for n, at in zip(sizes, place, strict=True)]
            layout = layout_for(x.shape, shards, axes)
            ours = x[layout.positions(0, "cpu")][:, layout.positions(1, "cpu")]
            assert torch.equal(ours, torchs_part(x, each, sizes, place)), each


@pytest.mark.ranks(4)
@pytest.mark.parametrize("shape", [(8, 4), (5, 3), (1, 3)])
def test_a_dtensor_is_aliased_and_comes_back(shape):
    from torch.distributed.tensor import DTensor, init_device_mesh

    mesh, x, weights = init_device_mesh("cpu", (2, 2)), torch.randn(shape), torch.randn(shape)
    for each in list(placements(2))[1:]:
        part, weight = (torchs_part(y, each, (2, 2), mesh.get_coordinate()) for y in (x, weights))
        part = part.clone().requires_grad_()
        theirs = DTensor.from_local(part, mesh, each, shape=x.shape, stride=x.stride())
        with assert_collectives(0):
            ours = from_dtensor(theirs, theirs.device_mesh)
        assert len(layout_of(ours).groups) == sum(not p.is_replicate() for p in each)
        assert aliased(part, ours.local_tensor())
        assert same(ours, x), each
        (full_tensor(ours) * weights).sum().backward()
        assert torch.equal(part.grad, weight), each
        back = to_dtensor(ours, mesh)
        assert same(from_dtensor(back, back.device_mesh), x), each
        if "Strided" not in repr(each):
            assert aliased(part, back.to_local()), each


@pytest.mark.ranks(4)
def test_every_layout_becomes_a_dtensor_with_its_gradient():
    from torch.distributed.tensor import init_device_mesh

    x, weights = torch.randn(5, 3, requires_grad=True), torch.randn(5, 3)
    given = init_device_mesh("cpu", (2, 2))
    for name, layout in mesh_layouts(x.shape).items():
        for mesh in [None] if name == "job" else [None, given]:
            theirs = to_dtensor(reshard(x, layout), mesh)
            assert theirs.device_mesh.ndim == (2 if mesh else len(layout.groups))
            whole = theirs.sin().full_tensor()
            torch.testing.assert_close(whole, x.sin())
            (grad,) = torch.autograd.grad(whole, x, weights)
            torch.testing.assert_close(grad, weights * x.cos())
            back = from_dtensor(theirs, layout.groups if mesh else theirs.device_mesh)
            assert layout_of(back).groups == layout.groups
            assert same(back, x), name


@pytest.mark.ranks(4)
@pytest.mark.filterwarnings("ignore:FSDP2-wrapped")
@pytest.mark.parametrize("rows", [8, 5])
def test_a_weight_that_fsdp_and_tensor_parallelism_both_cut(rows):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    layer = torch.nn.Linear(3, rows)
    dense = layer.weight.detach().clone()
    fully_shard(parallelize_module(layer, mesh["tensor"], ColwiseParallel()), mesh=mesh["data"])
    ours = from_dtensor(layer.weight, layer.weight.device_mesh)
    assert same(ours, dense)
    back = to_dtensor(ours, mesh)
    assert back.placements == layer.weight.placements
    assert aliased(layer.weight.to_local(), back.to_local())


@pytest.mark.ranks(4)
def test_pending_sums_are_taken():
    from torch.distributed.tensor import DTensor, Partial, Shard, init_device_mesh

    mesh, x = init_device_mesh("cpu", (2, 2)), torch.arange(15.0).view(5, 3).requires_grad_()
    weights = torch.randn(5, 3)
    for pending in (cut_and_pending(x), shardplug.PartialTensor.from_local(x / 4, two_axes())):
        assert torch.equal(to_dtensor(pending).full_tensor(), x)

    layout = mesh_layouts(x.shape)["crossed"]
    product = reshard(x, layout) @ reshard(torch.eye(3), mesh_layouts((3, 3))["rows"])
    whole = to_dtensor(product, mesh).full_tensor()
    assert torch.equal(whole, x)
    assert torch.equal(torch.autograd.grad(whole, x, weights)[0], weights)

    column = mesh.get_coordinate()[1]
    term = (x.detach().chunk(2)[column] * (dist.get_rank() // 2 + 1)).requires_grad_()
    theirs = DTensor.from_local(term, mesh, [Partial(), Shard(0)], shape=x.shape, stride=(3, 1))
    whole = full_tensor(from_dtensor(theirs, theirs.device_mesh))
    assert torch.equal(whole, 3 * x)
    assert torch.equal(torch.autograd.grad(whole, term, weights)[0], weights.chunk(2)[column])


@pytest.mark.ranks(4)
def test_what_cannot_hold_the_axes_is_refused():
    from torch.distributed.tensor import init_device_mesh

    x = blank(mesh_layouts((4, 4))["blocks"])
    with pytest.raises(MeshError, match=r"has 2 axes\. Use to_dtensor"):
        shardplug.to_torch_sharded(x)
    with pytest.raises(ValueError, match="no dimension of"):
        to_dtensor(x, init_device_mesh("cpu", (4,)))
    with pytest.raises(ValueError, match="needs a process_group of those"):
        from_dtensor(to_dtensor(x), two_axes()[:1])


@pytest.mark.ranks(4)
@pytest.mark.parametrize("shape", [(5, 3), (0, 2)])
def test_torchs_checkpoints_save_and_load_every_layout(shape, tmp_path):
    import torch.distributed.checkpoint as dcp

    x, layouts = torch.randint(9, shape).float(), mesh_layouts(shape)
    for save in (dcp.save, dcp.async_save):
        state = {name: reshard(x, layout) for name, layout in layouts.items()}
        folder = tmp_path / save.__name__
        done = save(state | {"sum": cut_and_pending(x)}, checkpoint_id=folder)
        if save is dcp.async_save:
            done.result()
        others = dict(zip(layouts, map(blank, reversed(layouts.values())), strict=True))
        for state in (
            others | {"sum": cut_and_pending(x + 1)},
            {name: torch.zeros(shape) for name in [*layouts, "sum"]},
        ):
            dcp.load(state, checkpoint_id=folder)
            assert all(same(y, x) for y in state.values())
