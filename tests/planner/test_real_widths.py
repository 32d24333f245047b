"""What a rank holds of models at their real widths, planned on the meta device."""

import warnings

import pytest
import torch
from tests.planner import models, sweep

import shardplug


@pytest.mark.ranks(1)
@pytest.mark.parametrize("build", models.ALL)
def test_a_ranks_share_at_real_widths(build):
    with warnings.catch_warnings(action="ignore"), torch.device("meta"):
        model, call = build(tiny=False)
    plan = shardplug.auto_plan(model, world_size=4, example_inputs=call)
    assert sweep.share_of(plan, model) <= 1 / 4 + 0.1
