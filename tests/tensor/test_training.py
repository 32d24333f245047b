import copy
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn, optim

import shardplug
from shardplug import ChunkShardingSpec, ShardedTensor, ShardingPlan, full_tensor, shard_module


def models(dtype=torch.float64):
    """A dense model, and a copy with sharded and plain parameters."""
    dense = nn.Sequential(nn.Linear(4, 5), nn.GELU(), nn.Linear(5, 3), nn.LayerNorm(3)).to(dtype)
    ranks = range(torch.distributed.get_world_size())
    rows, columns = ChunkShardingSpec(0, ranks), ChunkShardingSpec(1, ranks)
    plan = ShardingPlan({"0.weight": rows, "0.bias": rows, "2.weight": columns})
    return dense, shard_module(copy.deepcopy(dense), plan)


def loss(model, seed=0):
    x = torch.randn(6, 4, generator=torch.Generator().manual_seed(seed))
    return (model(x.to(model[0].weight.dtype)) - x[:, :3]).pow(2).mean()


def assert_same(sharded, dense, **tolerances):
    whole = {key: full_tensor(value) for key, value in sharded.state_dict().items()}
    torch.testing.assert_close(whole, dict(dense.state_dict()), **tolerances)


OPTIONS = {
    optim.SGD: {"momentum": 0.9, "weight_decay": 0.1, "nesterov": True},
    optim.Adam: {"amsgrad": True},
    optim.AdamW: {},
    optim.Adagrad: {},
    optim.RMSprop: {"centered": True, "momentum": 0.5},
    **{kind: {} for kind in (optim.Adadelta, optim.Adamax, optim.ASGD, optim.NAdam, optim.RAdam)},
    **{kind: {} for kind in (optim.Rprop, optim.Adafactor)},
}
FUSED = (optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad)
WAYS = [
    (kind, way) for kind in OPTIONS for way in ["plain", "foreach"] + ["fused"] * (kind in FUSED)
]


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize(("kind", "way"), WAYS)
def test_optimizers_with_accumulation_and_clipping(kind, way):
    dense, sharded = models()
    for model in (dense, sharded):
        options = OPTIONS[kind] | ({} if way == "plain" else {way: True})
        optimizer = kind(model.parameters(), lr=0.05, **options)
        for step in range(3):
            optimizer.zero_grad(set_to_none=step == 1)
            for part in (step, step + 10):
                loss(model, part).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=way == "foreach" or None)
            nn.utils.clip_grad_value_(model.parameters(), 0.1, foreach=way == "foreach" or None)
            optimizer.step()
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert_same(sharded, dense)
    weight = sharded[0].weight
    for state in optimizer.state[weight].values():
        if getattr(state, "shape", None) == weight.shape:
            assert state.local_tensor().shape == weight.local_tensor().shape


@pytest.mark.ranks(2)
def test_lbfgs():
    dense, sharded = models()
    for model in (dense, sharded):
        optimizer = optim.LBFGS(model.parameters(), max_iter=3)

        def closure(model=model):
            model.zero_grad()
            (value := loss(model)).backward()
            return value

        optimizer.step(closure)
    assert_same(sharded, dense)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("way", [{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_known_values(way):
    sharded = nn.Parameter(shardplug.ones(ChunkShardingSpec(0, [0, 1]), 4))
    both = [sharded, nn.Parameter(torch.ones(1))]
    both[0].grad, both[1].grad = torch.tensor([1.0, 2, 2, 0]), torch.tensor([4.0])
    assert nn.utils.clip_grad_norm_(both, 10, foreach=way.get("foreach")) == 5
    for p in both:
        p.grad = torch.ones_like(p)
    optim.SGD(both, lr=0.1, **way).step()
    assert torch.cat(both).tolist() == pytest.approx([0.9] * 5)


@pytest.mark.ranks(2, 4)
def test_autocast_and_loss_scaling():
    dense, sharded = models(torch.float32)
    for model in (dense, sharded):
        optimizer, scaler = optim.SGD(model.parameters(), lr=0.1), torch.GradScaler("cpu")
        for overflow in (False, True):
            with torch.autocast("cpu"):
                assert model[:3](torch.ones(4)).dtype is torch.bfloat16
                value = loss(model)
            scaler.scale(value).backward()
            if overflow:
                model[0].weight.grad[0, 0] = float("inf")  # on one rank only
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2**15
    assert_same(sharded, dense, atol=0.02, rtol=0.02)


@pytest.mark.ranks(1, 3)
def test_copying_casting_and_loading():
    dense, sharded = models()
    loss(sharded).backward()
    twin = copy.deepcopy(sharded)
    weight = sharded[0].weight
    assert sharded.to(torch.float32)[0].weight is weight
    assert weight.dtype is weight.grad.dtype is torch.float32
    assert isinstance(twin[0].weight, nn.Parameter) and isinstance(twin[0].weight, ShardedTensor)
    assert_same(twin, dense)

    other = models()[0]
    twin.load_state_dict(other.state_dict())
    dense.load_state_dict(twin.state_dict())
    sharded.double().load_state_dict(twin.state_dict())
    assert type(dense[0].weight) is nn.Parameter
    for model in (twin, dense, sharded):
        assert_same(model, other)
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                torch.testing.assert_close(loss(model), loss(other))


@pytest.mark.ranks(1, 3)
def test_a_meta_model_is_initialised_as_the_dense_one(world_size):
    def initialised(model):
        torch.manual_seed(1)
        for layer in model:
            layer.reset_parameters()
        return model

    def build():
        return nn.Sequential(nn.Embedding(7, 4, padding_idx=2), nn.Linear(4, 5))

    with torch.device("meta"):
        empty = build()
    plan = ShardingPlan({"*.weight": ChunkShardingSpec(0, range(world_size))})
    assert_same(initialised(shard_module(empty, plan)), initialised(build()))


@pytest.mark.ranks(1, 2, 3)
def test_the_example_follows_the_dense_loss_curve(world_size):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train.py"))
    dense = example["Transformer"]()
    sharded = shard_module(copy.deepcopy(dense), example["plan"](world_size))
    expected, losses = (example["train"](model, 50) for model in (dense, sharded))
    assert losses == pytest.approx(expected, abs=1e-3)
    assert losses[-1] < losses[0] / 2
