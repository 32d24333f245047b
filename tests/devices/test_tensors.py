"""Making, moving and using sharded tensors on a device, also beside tensors on the host."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from tests.devices.hardware import DEVICE, ENV, MOST, on_ranks
from tests.devices.helpers import on
from tests.sharding.helpers import chunks

import shardplug
from shardplug import Layout, Shard, ShardMetadata, from_local, full_tensor, reshard, shard_tensor
from shardplug.errors import MismatchError
from shardplug.testing import assert_equals_dense

pytestmark = on_ranks()
several_ranks = pytest.mark.skipif(MOST < 2, reason="one rank cannot differ from the others")


@pytest.mark.ranks(3, device=DEVICE, env=ENV, timeout=300)
def test_gloo_carries_them_through_the_host(device):
    """It needs no NCCL, so the ranks can always share a card."""
    test_moves_and_ops(device, dist.new_group(backend="gloo"))


def test_moves_and_ops(device, group=None):
    whole = torch.arange(15).view(5, 3)
    x = reshard(shard_tensor(whole, on(device), process_group=group), on(device, 1))
    assert x.device == on(device).placements[dist.get_rank()].device()
    assert torch.equal(full_tensor(x).cpu(), whole)
    assert torch.equal(x.cpu(), whole)

    drawn = []
    for dim in (0, 1):
        torch.manual_seed(0)
        drawn.append(full_tensor(shardplug.randn(on(device, dim), 5, 3, process_group=group)))
    assert torch.equal(*drawn)

    ids = torch.tensor([[4, 0], [1, 1], [2, 3]], device=device)
    for function in (
        lambda a, b: F.linear(a, b).softmax(0).cumsum(1).amax(0),
        lambda a, b: F.embedding(ids, a).sum() + F.embedding_bag(ids, b, mode="max"),
        lambda a, b: F.scaled_dot_product_attention(a[None], b[None], b[None]).reshape(3, 5),
        lambda a, b: F.cross_entropy(a.t(), ids[:, 0]) + b[ids],
    ):
        inputs = (torch.randn(5, 3, device=device, dtype=torch.float64) for _ in range(2))
        assert_equals_dense(function, *inputs, limit=3, process_group=group)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "bool", "int16", "uint8", "complex64"])
def test_every_dtype_travels(device, dtype):
    x = torch.arange(15).view(5, 3).to(device, getattr(torch, dtype))
    assert_equals_dense(lambda x: (x.sum(0, dtype=x.dtype), x.flip(0)), x, limit=3)


@several_ranks
@pytest.mark.parametrize("idle", [0, 1])
@pytest.mark.parametrize("shape", [(0,), (0, 3)])
def test_an_empty_piece_on_the_host_joins_pieces_on_the_device(device, idle, shape):
    counts = [2 * (rank != idle) for rank in range(dist.get_world_size())]
    is_idle = dist.get_rank() == idle
    piece = (torch.ones(shape) if is_idle else torch.ones(2, 3, device=device)).requires_grad_()
    spec = chunks(0, [rank for rank, count in enumerate(counts) if count])
    for x in (from_local(piece, 0), from_local(piece, spec, size=(sum(counts), 3))):
        assert x.device.type == device
        (grad,) = torch.autograd.grad(total := x.square().sum(), piece)
        assert total.item() == 3 * sum(counts)
        assert torch.equal(grad, 2 * piece)


@several_ranks
def test_pieces_that_are_all_empty_join_on_the_device(device):
    x = from_local(torch.tensor([], device=device if dist.get_rank() else "cpu"), 0)
    assert x.device.type == device


@several_ranks
def test_a_rank_with_no_shard_takes_the_device_of_the_others(device):
    place, whole = ShardMetadata([0], [3], 1), torch.arange(3.0, device=device)
    shards = [Shard(whole, place)] if dist.get_rank() == 1 else []
    first = shardplug.init_from_local_shards(shards, 3)
    for x in (first, shardplug.init_from_local_shards(shards, first.metadata())):
        assert torch.equal(full_tensor(x), whole)


@several_ranks
@pytest.mark.parametrize(
    "make",
    [
        lambda: from_local(torch.ones(2), 0),
        lambda: shard_tensor(torch.ones(4), chunks(0), src_rank=None),
        lambda: shardplug.ones(chunks(0), 4),
        lambda: shardplug.randn(chunks(0), 4),
    ],
)
def test_ranks_with_data_on_different_types_of_device_are_refused(device, make):
    with (
        pytest.raises(MismatchError, match=device),
        torch.device(device if dist.get_rank() else "cpu"),
    ):
        make()
    assert shardplug.ones(on(device), 4).sum().item() == 4


def test_writing_values_that_need_gradients_to_a_tensor_that_does_not(device):
    ids = torch.tensor([4, 0, 2], device=device)

    def function(x, rows):
        return x.clone().index_add_(0, ids, rows), written(x, ids, rows)

    x, rows = torch.randn(5, 3, device=device), torch.randn(3, 3, device=device)
    assert_equals_dense(function, x, rows.requires_grad_(), specs=[(chunks(0), None)])


MASK, IDS = torch.tensor([True, False, True, True, False]), torch.tensor([4, 0, 2])


def written(x, index, value):
    x[index] = value
    return x


# Each takes a tensor on the device, and then tensors on the host.
WITH_HOST_OPERANDS = {
    "read by a mask": (lambda x, mask: x[mask], MASK),
    "read by ids": (lambda x, ids: x[ids, 1:], IDS),
    "fill by a mask": (lambda x, mask: written(x, mask, 0), MASK),
    "write a number by a mask": (written, MASK, torch.tensor(2.0)),
    "write a number by ids": (written, IDS, torch.tensor(2.0)),
    "write a number by ids on the device": (
        lambda x, value: written(x, IDS.to(x.device), value),
        torch.tensor(2.0),
    ),
    "write rows by a mask": (lambda x, mask: written(x, mask, x[:3] * 2), MASK),
    "write a slice": (lambda x, value: written(x, slice(1, 3), value), torch.ones(2, 3)),
    "copy": (torch.Tensor.copy_, torch.ones(5, 3)),
    "scale": (lambda x, scale: (scale * x, x.sum() * scale, x.sum(0) / scale), torch.tensor(2.0)),
    "fill": (torch.Tensor.fill_, torch.tensor(2.0)),
    "masked_fill": (lambda x, value: x.masked_fill(x > 0, value), torch.tensor(2.0)),
    "where": (lambda x, other: x.where(x > 0, other), torch.tensor(2.0)),
    "move to the host": (lambda x, other: (x.cpu() * other).sum(0), torch.ones(5, 3)),
}


@on_ranks(cpu_backend=False)
@pytest.mark.parametrize("name", WITH_HOST_OPERANDS)
def test_operands_on_the_host(device, name):
    function, *others = WITH_HOST_OPERANDS[name]
    assert_equals_dense(function, torch.randn(5, 3, device=device), *others, limit=10)


@pytest.mark.parametrize("op", ["__rmod__", "__rsub__", "__rdiv__", "mul"])
def test_a_sharded_number_on_the_host(device, op):
    """Its gradient is summed on the host, in the same backward pass as those on the device."""
    x, number = torch.rand(5, 3, device=device) + 1, torch.tensor(7.5)
    owned = [Layout.owned([], rank, shardplug.group_of()) for rank in range(dist.get_world_size())]
    specs = [(cut, layout) for cut in (None, chunks(0), chunks(1)) for layout in owned]
    assert_equals_dense(getattr(torch.Tensor, op), x, number, specs=specs)
    assert_equals_dense(getattr(torch.Tensor, op), number, x, specs=[s[::-1] for s in specs])
