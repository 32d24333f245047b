"""A slice of `make test-families`, and the layers whose collectives are promised."""

import copy
import random

import pytest
import torch
from tests.planner import families, sweep

import shardplug

pytestmark = pytest.mark.ranks(2)


@pytest.mark.parametrize("name", random.Random(0).sample(sorted(sweep.RECORDED), 12))
def test_a_family_equals_dense_and_its_plan_is_no_worse(name):
    sweep.assert_no_worse(name, sweep.measure(name))


def sharded_part(dense, path):
    model = copy.deepcopy(dense)
    shardplug.shard_module(model, shardplug.auto_plan(model))
    return model.get_submodule(path), dense.get_submodule(path)


def assert_same_layer(layer, dense, forward):
    x = torch.randn(2, 8, 32, generator=torch.Generator().manual_seed(0))
    inputs = {each: x.clone().requires_grad_() for each in (layer, dense)}
    for mode in (torch.no_grad, torch.enable_grad):
        with mode(), shardplug.count_collectives() as count:
            shardplug.full_tensor(layer(inputs[layer]))
        assert count.calls == forward
    sweep.assert_same_step(layer, dense, lambda each: [each(inputs[each]).square().sum()])
    torch.testing.assert_close(inputs[layer].grad, inputs[dense].grad, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("groups", "collectives"), [(2, 1), (1, 2)])
def test_a_mamba2_layer_takes_at_most_three_collectives(groups, collectives):
    dense = families.build("mamba2", n_groups=groups)
    assert_same_layer(*sharded_part(dense, "backbone.layers.1"), forward=collectives)


@pytest.mark.parametrize("name", ["mamba2", "qwen3_5_text"])
def test_a_convolutions_cache_stays_split(name):
    dense = families.build(name)
    model, ids = sharded_part(dense, "")[0], families.batch_for(dense)["input_ids"]
    options = {"use_cache": True, "max_new_tokens": 3, "return_dict_in_generate": True}
    for beams in (2, 1):
        found, expected = (x.generate(ids, num_beams=beams, **options) for x in (model, dense))
        assert found.sequences.tolist() == expected.sequences.tolist()
    assert isinstance(found.past_key_values.layers[0].conv_states[0], shardplug.ShardedTensor)
