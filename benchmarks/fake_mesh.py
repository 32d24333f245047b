"""One rank of a job whose other ranks do not exist, and a transformer's block for it to run."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardplug
from shardplug import ChunkShardingSpec, Group, Layout
from shardplug._layout import caches

BATCH, LENGTH, HEADS, HEAD_WIDTH = 8, 4096, 1024, 8
WIDTH = HEADS * HEAD_WIDTH


@contextmanager
def job(world_size: int, sizes: Sequence[int]) -> Iterator[list[Group]]:
    """The first rank's axes, in a mesh of the job's first ranks."""
    dist.init_process_group("fake", rank=0, world_size=world_size, store=FakeStore())
    try:
        strides = [math.prod(sizes[at + 1 :]) for at in range(len(sizes))]
        lines = [range(0, size * step, step) for size, step in zip(sizes, strides, strict=True)]
        yield [shardplug.group_of(dist.new_group(list(line))) for line in lines]
    finally:
        dist.destroy_process_group()


def cut(shape: Sequence[int], *cuts: tuple[int, Group]) -> Tensor:
    """A tensor with no values. Where two groups cut one dim, the first is the outer one."""
    x = torch.empty(shape, device="meta", requires_grad=True)
    for dim, group in cuts:
        if group.size > 1:
            x = shardplug.shard_tensor(x, ChunkShardingSpec(dim, group.ranks), None, group)
    return x


def first_step(data: Group, context: Group, tensor: Group) -> Layout | None:
    """Cut and run a fully sharded block, with nothing cached. Returns the output's layout."""
    caches.clear()

    def weight(dim: int) -> Tensor:
        x = cut((WIDTH, WIDTH), (dim, tensor), (0, data))
        for group, role in ((tensor, "compute"), (data, "storage")):
            if group.size > 1:
                shardplug.set_role(x, group, role)
        return x

    x = cut((BATCH, LENGTH, WIDTH), (0, data), (1, context))
    normed = F.rms_norm(x, [WIDTH], cut([WIDTH]))
    by_head = (BATCH, LENGTH, HEADS, HEAD_WIDTH)
    q, k, v = (F.linear(normed, weight(0)).view(by_head).transpose(1, 2) for _ in range(3))
    mixed = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
    x = x + F.linear(mixed, weight(1))
    x = x + F.linear(F.gelu(F.linear(x, weight(0))), weight(1))
    x.square().mean()
    return shardplug.layout_of(x)
