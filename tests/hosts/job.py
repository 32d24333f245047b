"""Four ranks train a model split over all of them, and then 2 x 2 on a mesh."""

import copy
import socket

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import shardplug
from shardplug import ChunkShardingSpec, ShardingPlan, full_tensor, group_of, shard_module


def split(model, group):
    rows, columns = (ChunkShardingSpec(dim, group_of(group).ranks) for dim in (0, 1))
    plan = ShardingPlan({"0.*": rows, "2.weight": columns})
    return shard_module(copy.deepcopy(model), plan, process_group=group)


def train(model, batch):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        (model(batch) - batch).pow(2).mean().backward()
        optimizer.step()
    return [full_tensor(p) for p in model.parameters()]


def check():
    """Returns the transports of the world, of this rank's replica, and across the replicas."""
    shardplug.init()
    torch.manual_seed(0)
    dense = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 4)).double()
    batch = torch.randn(6, 4).double()
    expected = train(copy.deepcopy(dense), batch)
    torch.testing.assert_close(train(split(dense, None), batch), expected)

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    replica = nn.parallel.DistributedDataParallel(
        split(dense, mesh["tp"]), process_group=mesh["dp"].get_group()
    )
    torch.testing.assert_close(
        train(replica, batch.chunk(2)[mesh["dp"].get_local_rank()]), expected
    )
    return [group_of(group).transport.name for group in (None, mesh["tp"], mesh["dp"])]


if __name__ == "__main__":
    print(f"{socket.gethostname()} equals dense on {' '.join(check())}\n", end="", flush=True)
