"""The demo's plan, on a tiny Llama with the same unequal heads."""

import copy

import pytest
import torch
from tests.sharding.helpers import assert_close, assert_same_gradients

import shardplug
from shardplug.testing import assert_collectives


def tiny_llamas(world_size, layers=2, **options):
    """A dense model and its sharded copy. transformers is slow to import, so only ranks do."""
    from examples.generate import llama_plan
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        hidden_size=36,
        intermediate_size=50,
        num_hidden_layers=layers,
        num_attention_heads=9,
        num_key_value_heads=3,
        vocab_size=41,
        tie_word_embeddings=True,
        initializer_range=0.3,
        eos_token_id=None,
        pad_token_id=0,
        **options,
    )
    dense = LlamaForCausalLM(config)
    return dense, shardplug.shard_module(copy.deepcopy(dense), llama_plan(config, world_size))


def padded_batch():
    ids, mask = torch.randint(1, 41, (2, 5)), torch.ones(2, 5, dtype=torch.long)
    ids[1, :2] = mask[1, :2] = 0
    return {"input_ids": ids, "attention_mask": mask}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_values_and_gradients(world_size, attention):
    dense, model = tiny_llamas(world_size, attn_implementation=attention)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    held = model.model.layers[0].self_attn.k_proj.weight.local_tensor()
    assert len(held) == [8, 4][torch.distributed.get_rank()]
    batch = padded_batch()
    expected, found = (each(**batch, labels=batch["input_ids"]) for each in (dense, model))
    assert_close(found.logits, expected.logits)
    assert_close(found.loss, expected.loss)
    expected.loss.backward()
    found.loss.backward()
    assert_same_gradients(model, dense)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("padded", [False, True])
def test_generate(world_size, padded):
    dense, model = tiny_llamas(world_size)
    batch = {name: x if padded else x[:1] for name, x in padded_batch().items()}
    expected, found = (
        each.eval().generate(**batch, max_new_tokens=6, do_sample=False) for each in (dense, model)
    )
    assert type(found) is torch.Tensor
    assert found.tolist() == expected.tolist()


@pytest.mark.ranks(2)
def test_a_layer_takes_two_all_reduces_each_way(world_size):
    _, model = tiny_llamas(world_size, layers=3)
    hidden = torch.randn(2, 5, 36, requires_grad=True)
    with assert_collectives(all_reduce=2 * 3):
        output = model.model(inputs_embeds=hidden).last_hidden_state
    with assert_collectives(all_reduce=2 * 3):
        output.sum().backward()
