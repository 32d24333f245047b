"""Sharding modules onto a device, training them there, and saving them."""

import copy

import pytest
import torch
import torch.distributed as dist
from tests.devices.hardware import MOST, on_ranks
from tests.devices.helpers import devices_of, on, train
from tests.parallel.data_helpers import assert_runs_alike
from tests.sharding.helpers import assert_close, assert_same_state, built_on, chunks
from torch import nn

import shardplug
from shardplug import ShardingPlan, shard_module
from shardplug.errors import MismatchError

pytestmark = on_ranks()


def build():
    return nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.GELU(), nn.Linear(5, 3, bias=False))


def sharded(model, device):
    return shard_module(model, ShardingPlan({"0.*": on(device), "3.weight": on(device, 1)}))


@pytest.mark.parametrize("start", ["cpu", "meta", "values on the first rank"])
def test_the_whole_model_goes_where_the_placements_say(device, start):
    dense = built_on(0, build).to(device)
    on_meta = start == "meta" or (start != "cpu" and dist.get_rank())
    with torch.device("meta" if on_meta else "cpu"):
        model = built_on(dist.get_rank(), lambda: nn.Sequential(build(), nn.Linear(3, 2)))
    gain, plan = model[0][1].weight, {"0.0.weight": on(device), "0.3.weight": chunks(1)}
    shard_module(model, ShardingPlan({**plan, "1": "linear"}))
    assert set(devices_of(model).values()) == {device}
    assert model[0][1].weight is gain
    batch = torch.randn(4, 3, device=device)
    assert model(batch).isfinite().all()
    if start != "meta":
        assert_close(model[0](batch), dense(batch))


def test_a_module_that_the_plan_puts_on_the_host_stays_there(device):
    model = shard_module(build(), ShardingPlan({"0.weight": on("cpu"), "3.weight": on(device)}))
    on_host = [name for name, kind in devices_of(model).items() if kind == "cpu"]
    assert on_host == ["0.weight", "0.bias"]


def test_a_model_that_was_placed_by_hand_keeps_its_devices(device):
    model = build()
    before = devices_of(model[:3].cpu()) | devices_of(model[3:].to(device))
    assert devices_of(shard_module(model, ShardingPlan({"3.weight": on(device)}))) == before


def test_a_plan_that_fails_leaves_the_model_on_the_host(device):
    class Failing(nn.Module):
        def __init__(self):
            super().__init__()
            self.blank = nn.Parameter(torch.empty(2, device="meta"))

        def reset_parameters(self):
            raise ValueError("no")

    model = build().append(Failing())
    before = devices_of(model)
    with pytest.raises(ValueError, match="no"):
        sharded(model, device)
    assert devices_of(model) == before


@pytest.mark.skipif(MOST < 2, reason="one rank cannot differ from the others")
def test_models_on_different_types_of_device(device):
    def mixed():
        return build().to(device if dist.get_rank() else "cpu")

    with pytest.raises(MismatchError, match=f"type of device.*{device}"):
        shard_module(mixed(), ShardingPlan({"0.weight": chunks(0)}))


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"foreach": False}], ids=str)
def test_training(device, options):
    dense, batch = build().to(device), torch.randn(4, 3, device=device)
    model = sharded(copy.deepcopy(dense), device)
    assert_runs_alike(lambda m: train(m, lambda m: m(batch).pow(2).sum(), **options), model, dense)


def test_moving_a_sharded_model(device):
    dense, batch = build(), torch.randn(4, 3)
    model = shard_module(copy.deepcopy(dense), ShardingPlan({"0.*": chunks(0)}))
    for place in (device, "cpu"):
        x = batch.to(place)
        assert_runs_alike(lambda m, x=x: m.to(x.device)(x).pow(2).sum().backward(), model, dense)


def test_mixed_precision(device):
    dense, batch = build().to(device), torch.randn(4, 3, device=device)
    results = []
    for model in (sharded(copy.deepcopy(dense), device), dense):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scaler = torch.amp.GradScaler(device, init_scale=2.0**20, backoff_factor=2.0**-14)
        for _ in range(2):  # the first step overflows, and is skipped
            optimizer.zero_grad()
            with torch.autocast(device, torch.float16):
                out = model(batch)
            assert out.dtype is torch.float16
            scaler.scale(out.float().pow(2).mean()).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2**6
        results.append([shardplug.full_tensor(x) for x in model.parameters()])
    torch.testing.assert_close(*results, rtol=1e-2, atol=1e-2)


def test_dropout_in_a_checkpointed_block(device):
    model = sharded(build(), device).append(nn.Identity())
    model[2], batch, grads = nn.Dropout(), torch.randn(4, 3, device=device), []
    for run in (model, lambda x: torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False)):
        torch.manual_seed(1)
        grads += torch.autograd.grad(run(batch).pow(2).sum(), model[0].weight)
    assert_close(grads[0], shardplug.full_tensor(grads[1]))


def test_verify_and_spot_checks(device):
    model, batch = sharded(build(), device), torch.randn(4, 3, device=device)
    with shardplug.verify():
        model(batch).sum().backward()
    if dist.get_world_size() > 1:
        with pytest.raises(MismatchError):
            model(batch + dist.get_rank())
            model.state_dict()  # on a device, a spot check's result is read later


@pytest.mark.parametrize("fused", [False, True])
def test_resuming_from_a_checkpoint(device, tmp_path, fused):
    batch = torch.randn(4, 3, device=device)

    def start(plan):
        model = shard_module(build().to(device), ShardingPlan(plan))
        return {
            "model": model,
            "optimizer": torch.optim.AdamW(model.parameters(), eps=1e-3, fused=fused),
        }

    def step(model, optimizer):
        optimizer.zero_grad()
        model(batch).pow(2).sum().backward()
        optimizer.step()

    saved, resumed = start({"0.*": on(device)}), start({"*.weight": on(device, -1)})
    step(**saved)
    shardplug.save(saved, tmp_path)
    shardplug.load(resumed, tmp_path)
    shardplug.load({"model": (on_host := build())}, tmp_path)
    assert set(devices_of(on_host).values()) == {"cpu"}
    assert_same_state(resumed["model"], on_host.to(device))
    step(**saved)
    step(**resumed)
    for ours, theirs in zip(*(x["model"].parameters() for x in (resumed, saved)), strict=True):
        assert_close(ours, shardplug.full_tensor(theirs))
