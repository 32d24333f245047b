"""Convolutional, diffusion and other models that are planned from example inputs."""

import copy
import warnings

import pytest
import torch
from tests.planner import models, sweep

import shardplug


@pytest.mark.ranks(3)
@pytest.mark.parametrize("build", models.ALL)
def test_values_gradients_and_statistics(build):
    with warnings.catch_warnings(action="ignore"):  # the libraries' own, and Longformer's fallback
        torch.manual_seed(0)
        dense, call = build(tiny=True)
        model = copy.deepcopy(dense.train())
        shardplug.shard_module(model, shardplug.auto_plan(model, example_inputs=call))

        def loss_of(each):
            output = (each(**call) if isinstance(call, dict) else each(*call))[0]
            return output.sin().sum(), output

        sweep.assert_same_step(model, dense, loss_of)
    for x, y in zip(model.buffers(), dense.buffers(), strict=True):
        torch.testing.assert_close(shardplug.full_tensor(x), y)
