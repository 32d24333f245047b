"""Sequence, context and expert parallelism on transformers' own models."""

from collections import Counter

import pytest
import torch
from tests.parallel.token_helpers import assert_trains_alike, spread
from tests.transformers import zoo

import shardplug

no_fallback = pytest.mark.filterwarnings("error::shardplug.errors.FallbackWarning")
MESHES = {
    "context": {"context": 4},
    "context and data": {"context": 2, "data": 2},
    "context and tensor": {"context": 2},
    "context, fully sharded": {"context": 2, "data": 2, "fully_shard": True},
    "sequence": {"sequence_parallel": True},
    "sequence and data": {"sequence_parallel": True, "data": 2},
    "sequence and context": {"sequence_parallel": True, "context": 2},
}
EXPERTS = {
    "whole tokens": {},
    "data": {"data": 4},
    "tensor and data": {"data": 2},
    "data and context": {"data": 2, "context": 2},
    "sequence and data": {"data": 2, "sequence_parallel": True},
}


def assert_steps_alike(model, dense, *batches, **options):
    for batch in batches:
        assert_trains_alike(model, dense, lambda each, batch=batch: each(**batch, **options).loss)


def unpadded(*shape):
    ids = torch.randint(3, zoo.VOCABULARY, shape)
    return {"input_ids": ids, "labels": ids}


@no_fallback
@pytest.mark.ranks(4)
@pytest.mark.parametrize("mesh", MESHES)
def test_a_llama_trains(mesh):
    dense = zoo.build("llama").train()
    model = spread(dense, **MESHES[mesh])
    packed = {**unpadded(1, 7), "position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3]])}
    assert_steps_alike(model, dense, zoo.batch_for(dense), unpadded(1, 3))
    assert_steps_alike(model, dense, unpadded(3, 9), packed, use_cache=False)
    model.activation_checkpointing_enable()
    assert_steps_alike(model, dense, zoo.batch_for(dense), use_cache=False)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("mesh", ["context", "sequence and context"])
def test_a_llama_generates(mesh):
    dense = zoo.build("llama", eos_token_id=None)
    model = spread(dense, **MESHES[mesh])
    ids, mask = torch.randint(3, zoo.VOCABULARY, (2, 5)), torch.ones(2, 5, dtype=torch.long)
    ids[1, :2] = mask[1, :2] = 0
    for options in ({}, {"num_beams": 2}):
        found, expected = (
            each.generate(ids, attention_mask=mask, max_new_tokens=4, **options)
            for each in (model, dense)
        )
        assert torch.equal(shardplug.full_tensor(found), expected)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("name", ["mistral", "gpt2", "gemma2", "bert", "t5"])
def test_other_models_train(name):
    dense = zoo.build(name).train()
    model = spread(dense, **MESHES["sequence and context"])
    assert_steps_alike(model, dense, zoo.batch_for(dense))


@no_fallback
@pytest.mark.ranks(4)
@pytest.mark.parametrize("mesh", EXPERTS)
def test_a_mixtral_trains_with_its_auxiliary_loss(mesh):
    dense = zoo.build("mixtral", output_router_logits=True, router_aux_loss_coef=1.0).train()
    model = spread(dense, expert_parallel=True, **EXPERTS[mesh])
    for implementation in ("eager", "batched_mm", "grouped_mm"):
        for each in (model, dense):
            each.set_experts_implementation(implementation)
        assert_steps_alike(model, dense, zoo.batch_for(dense), unpadded(1, 2))
    model.activation_checkpointing_enable()
    assert_steps_alike(model, dense, unpadded(1, 2), use_cache=False)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("name", ["qwen3_moe", "qwen2_moe", "gpt_oss", "deepseek_v3"])
def test_other_mixtures_train_and_generate(name, monkeypatch):
    monkeypatch.setitem(zoo.MODELS, "qwen3_moe", zoo.MODELS["qwen2_moe"])
    dense = zoo.build(name)
    model = spread(dense, expert_parallel=True, data=2)
    assert_steps_alike(model, dense, zoo.batch_for(dense))
    ids = unpadded(2, 3)["input_ids"]
    found, expected = (each.generate(ids, max_new_tokens=2) for each in (model, dense))
    assert torch.equal(shardplug.full_tensor(found), expected)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("data", [1, 4])
def test_a_step_sends_less_than_one_expert(data):
    dense = zoo.build("mixtral", intermediate_size=2048, num_hidden_layers=1)
    model, batch = spread(dense, expert_parallel=True, data=data), zoo.batch_for(dense)
    count = assert_trains_alike(model, dense, lambda each: each(**batch).loss)
    assert count.bytes < dense.model.layers[0].mlp.experts.down_proj[0].nbytes


@pytest.mark.ranks(4)
def test_each_block_of_a_llama_takes_one_gather_and_one_reduce_scatter_each_way():
    kinds = []
    for layers in (1, 2):
        model = spread(zoo.build("llama", num_hidden_layers=layers), sequence_parallel=True)
        with shardplug.count_collectives() as count:
            model(**unpadded(2, 9), use_cache=False).loss.backward()
        kinds.append(Counter(count.kinds))
    # The gradients of the further layer's norms join a bucket.
    assert kinds[1] - kinds[0] == {"all_gather": 4, "reduce_scatter": 4}
