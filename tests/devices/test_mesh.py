"""`parallelize` on a 2 x 2 mesh."""

import pytest
import torch
from tests.devices.hardware import on_ranks
from tests.devices.helpers import train
from tests.parallel.data_helpers import assert_runs_alike, pair
from tests.parallel.test_experts import WIDTH as EXPERT_WIDTH
from tests.parallel.test_experts import Listed, Mixture
from tests.parallel.test_tokens import WIDTH, Layer
from tests.sharding.helpers import assert_same_state
from torch import nn

import shardplug

pytestmark = on_ranks(4)

MESHES = {
    "data and tensor": {"data": 2},
    "fully sharded and sequence": {"data": 2, "fully_shard": True, "sequence_parallel": True},
    "data and context": {"data": 2, "context": 2},
}


def decoder():
    return nn.Sequential(nn.Embedding(11, WIDTH), Layer(0.0), nn.Linear(WIDTH, 11))


@pytest.mark.parametrize("mesh", MESHES)
def test_training_and_saving(device, mesh, tmp_path):
    model, dense = pair(decoder().to(device), **MESHES[mesh])
    ids = torch.randint(11, (3, 5), device=device)

    def loss(model):
        return nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten())

    assert_runs_alike(lambda model: train(model, loss, 1), model, dense)
    shardplug.save({"model": model}, tmp_path)
    shardplug.load({"model": dense}, tmp_path)
    assert_same_state(model, dense)


def test_experts(device):
    dense = Mixture(Listed, 3).to(device)
    x = torch.randn(3, 4, EXPERT_WIDTH, device=device)
    assert_runs_alike(lambda model: model(x).backward(), *pair(dense, data=2, expert_parallel=True))
