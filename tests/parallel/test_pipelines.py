"""The manual's pipeline, whose stages are each spread over ranks of their own."""

import copy

import pytest
import torch
import torch.nn.functional as F
from tests.sharding.helpers import assert_close
from tests.test_manual import examples
from torch import nn

import shardplug
from shardplug_parallel import axes_of


@pytest.mark.ranks(4)
@pytest.mark.parametrize("axis", ["tensor", "data", "context"])
def test_the_recipe_gives_the_dense_losses_and_gradients(axis):
    (recipe,) = (block for block in examples("docs/parallel.md") if "PipelineStage" in block)
    setup, keyword, rest = recipe.replace('"tensor"', f'"{axis}"').partition("part = ")
    names = {"torch": torch, "nn": nn, "shardplug": shardplug}
    exec(setup, names)
    dense = nn.Sequential(*copy.deepcopy(names["blocks"]))
    with shardplug.count_collectives() as count:
        exec(keyword + rest, names)

    loss = F.mse_loss(dense(names["batch"]), names["target"])
    loss.backward()
    part, index = names["part"], names["index"]
    assert count.calls and getattr(axes_of(part), axis).size == 2
    if index == 1:
        assert_close(torch.stack(names["losses"]).mean(), loss)
    for x, other in zip(part.parameters(), dense[index].parameters(), strict=True):
        assert_close(x.grad, other.grad)
