"""Resumed training follows the run that was never interrupted."""

import pytest
import torch
from tests.checkpoint.helpers import same
from tests.sharding.helpers import chunks
from torch import nn, optim

import shardplug

OPTIMIZERS = {
    "adamw": lambda params: optim.AdamW(params, 0.05, amsgrad=True),
    "fused": lambda params: optim.AdamW(params, 0.05, fused=True),
    "foreach": lambda params: optim.SGD(params, 0.05, momentum=0.9, foreach=True),
    "adagrad": lambda params: optim.Adagrad(params, torch.tensor(0.05)),  # has state from the start
    "nadam": lambda params: optim.NAdam(params, 0.05),
}


class Run:
    """Two square layers, so that shapes alone do not say which state is whose."""

    def __init__(self, kind, dims, seed=0):
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5)).double()
        if dims:
            plan = {"0.weight": chunks(dims[0]), "2.weight": chunks(dims[1])}
            shardplug.shard_module(self.model, shardplug.ShardingPlan(plan))
        params = list(self.model.parameters())
        groups = [{"params": params[::2]}, {"params": params[1::2], "weight_decay": 0.1}]
        self.optim = OPTIMIZERS[kind](groups)
        self.schedule = optim.lr_scheduler.MultiStepLR(self.optim, [1, 3], 0.5)
        self.parts = {"optim": self.optim, "schedule": self.schedule, "model": self.model}

    def train(self, steps):
        for step in steps:
            self.optim.zero_grad()
            x = torch.linspace(-1, step, 15, dtype=torch.double).view(3, 5)
            self.model(x).square().mean().backward()
            self.optim.step()
            self.schedule.step()
        return [shardplug.full_tensor(x).detach() for x in self.model.parameters()]

    def dicts(self):
        return {key: part.state_dict() for key, part in self.parts.items()}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("before", [(0, 0), None])
def test_resuming_in_another_layout(kind, before, tmp_path):
    expected = Run(kind, None).train(range(4))
    first = Run(kind, before)
    first.train(range(2))
    shardplug.save(first.dicts() if before else first.parts, tmp_path)
    for dims, as_objects, stepped in [
        ((1, 0), True, False),
        ((1, 0), False, False),
        ((0, 1), False, True),
        (None, False, False),
        (None, True, True),
    ]:
        run = Run(kind, dims, seed=1)
        run.train([7] * stepped)
        state = shardplug.load(run.parts if as_objects else run.dicts(), tmp_path)
        for key in () if as_objects else state:
            run.parts[key].load_state_dict(state[key])
        for parameter, moments in run.optim.state.items():
            layouts = [shardplug.layout_of(x) for x in (parameter, *moments.values()) if x.ndim]
            assert len(layouts) > 1
            assert len({layout and layout.bare for layout in layouts}) == 1
        torch.testing.assert_close(run.train(range(2, 4)), expected)


@pytest.mark.ranks(2)
def test_the_same_layout_resumes_bit_for_bit(tmp_path):
    first, second = Run("adamw", (0, 1)), Run("adamw", (0, 1), seed=1)
    first.train(range(2))
    shardplug.save(first.parts, tmp_path)
    shardplug.load(second.parts, tmp_path)
    assert all(map(same, second.train(range(2, 4)), first.train(range(2, 4))))


@pytest.mark.ranks(2)
def test_an_optimizers_dict_loads_without_the_model(tmp_path):
    first, second = Run("adamw", (0, 0)), Run("adamw", (1, 1), seed=1)
    first.train(range(2))
    shardplug.save(first.parts, tmp_path)
    second.optim.load_state_dict(shardplug.load({"optim": None}, tmp_path)["optim"])
    shardplug.load({"model": second.model, "schedule": second.schedule}, tmp_path)
    torch.testing.assert_close(second.train(range(2, 4)), first.train(range(2, 4)))


def test_a_checkpoint_from_before_the_first_step_clears_the_state(tmp_path):
    run = Run("adamw", None)
    shardplug.save(run.parts, tmp_path)
    expected = [x.clone() for x in run.train(range(2))]
    shardplug.load(run.parts, tmp_path)
    assert not run.optim.state
    assert all(map(same, run.train(range(2)), expected))


def test_a_scheduler_of_schedulers_resumes(tmp_path):
    first, second = Run("adamw", None), Run("adamw", None, seed=1)
    for run in (first, second):
        stages = [optim.lr_scheduler.LinearLR(run.optim), run.schedule]
        run.schedule = run.parts["schedule"] = optim.lr_scheduler.SequentialLR(
            run.optim, stages, [2]
        )
    first.train([0])
    shardplug.save(first.parts, tmp_path)
    shardplug.load(second.parts, tmp_path)
    assert all(map(same, second.train(range(1, 4)), first.train(range(1, 4))))


@pytest.mark.parametrize("kind", [optim.Adafactor, optim.LBFGS])
def test_state_of_other_shapes_than_the_parameters(kind, tmp_path):
    def step(model, optimizer):
        def closure():
            optimizer.zero_grad()
            loss = (model(torch.eye(3)) - 1).pow(4).sum()
            loss.backward()
            return loss

        optimizer.step(closure)
        return model.weight

    options = {"max_iter": 3} if kind is optim.LBFGS else {}
    one, two = ([m := nn.Linear(3, 2), kind(m.parameters(), **options)] for _ in range(2))
    step(*one)
    shardplug.save({"run": one}, tmp_path)
    shardplug.load({"run": two}, tmp_path)
    assert same(step(*two), step(*one))


def test_another_optimizers_state_is_refused(tmp_path):
    layer = nn.Linear(3, 2)
    adam = optim.Adam(layer.named_parameters())
    layer(torch.ones(3)).sum().backward()
    adam.step()
    shardplug.save({"optim": adam}, tmp_path)
    for params, message in [
        (nn.Linear(4, 2).parameters(), r"'optim\.state\.0\.exp_avg'.*\[2, 4\].*\[2, 3\]"),
        ([layer.weight], r"'optim\.param_groups'.*\[1\] parameters"),
        (list(layer.named_parameters())[::-1], "another order"),
        (nn.Linear(3, 2, device="meta").parameters(), "Load the model first"),
    ]:
        other = optim.Adam(params, lr=5)
        with pytest.raises(ValueError, match=message):
            shardplug.load({"optim": other}, tmp_path)
        assert (other.state, other.param_groups[0]["lr"]) == ({}, 5)
