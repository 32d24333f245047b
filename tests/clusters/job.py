"""A rank of a job that joins twice, saves before it has joined, and trains beside dense."""

import copy
import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn

import shardplug

if os.environ.get("PRETEND_CARDS"):  # this rank's visible cards, as letters
    from types import SimpleNamespace

    cards, chosen, start = os.environ["PRETEND_CARDS"], [0], dist.init_process_group
    torch.cuda.device_count = lambda: len(cards)
    torch.cuda.get_device_properties = lambda index: SimpleNamespace(uuid=cards[index])
    torch.cuda.set_device = chosen.append
    dist.is_nccl_available = lambda: True

    def start_on_gloo(backend, **options):
        os.write(2, f"{backend} on card {cards[chosen[-1]]}\n".encode())
        start("gloo", **options)

    dist.init_process_group = start_on_gloo

launcher = shardplug.find_job().launcher
shardplug.save({"step": 7}, sys.argv[1])
assert dist.is_initialized()
dist.barrier()
dist.destroy_process_group()

shardplug.init()
torch.manual_seed(0)
dense, batch = nn.Linear(4, 5), torch.randn(3, 4)
rows = shardplug.ChunkShardingSpec(0, range(dist.get_world_size()))
model = shardplug.shard_module(copy.deepcopy(dense), shardplug.ShardingPlan({"weight": rows}))
for each in (dense, model):
    each(batch).pow(2).sum().backward()
torch.testing.assert_close(shardplug.full_tensor(model.weight.grad), dense.weight.grad)
names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
place = [launcher, dist.get_rank(), dist.get_world_size(), *map(os.environ.get, names)]
os.write(1, f"{json.dumps(place)}\n".encode())
