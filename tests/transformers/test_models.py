"""Tiny models of many architectures, sharded with no plan, against the dense model."""

import pytest
import torch
from tests.transformers import zoo

import shardplug
from shardplug.testing import assert_collectives


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", zoo.MODELS)
def test_values_gradients_and_share(name, world_size):
    dense = zoo.build(name)
    model = zoo.sharded_copy(dense)
    assert zoo.share_of(model) <= 1 / world_size + 0.1
    zoo.assert_trains_alike(model, dense)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen2", {}),  # fewer KV heads than ranks
        ("qwen2", {"attn_implementation": "eager"}),
        ("gemma", {"attn_implementation": "eager"}),
        ("gpt2", {"attn_implementation": "eager", "num_attention_heads": 4}),
        ("t5", {"attn_implementation": "eager"}),
        ("mixtral", {"experts_implementation": "eager"}),
        ("mixtral", {"experts_implementation": "batched_mm"}),
        ("bert", {"max_position_embeddings": 512}),
    ],
    ids=str,
)
def test_other_kernels_on_three_ranks(name, options):
    dense = zoo.build(name, **options)
    model = zoo.sharded_copy(dense)
    assert zoo.share_of(model) <= 1 / 3 + 0.1
    zoo.assert_trains_alike(model, dense)


@pytest.mark.ranks(2)
def test_dropout_and_gradient_checkpointing():
    dense = zoo.build("gpt2", num_attention_heads=3, attn_implementation="eager").train()
    model = zoo.sharded_copy(dense)
    model.activation_checkpointing_enable()
    zoo.assert_trains_alike(model, dense)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("name", ["llama", "qwen2", "phi3", "gpt2", "gpt_neox", "mixtral"])
def test_a_layer_takes_two_all_reduces_each_way(name):
    model = zoo.sharded_copy(zoo.build(name).base_model)
    hidden = torch.randn(2, 5, 24, requires_grad=True)
    with assert_collectives(all_reduce=2 * 2):
        output = model(inputs_embeds=hidden).last_hidden_state
    with assert_collectives(all_reduce=2 * 2):
        output.sum().backward()


@pytest.mark.ranks(2)
def test_one_kv_head_adds_two_collectives_backward():
    model = zoo.sharded_copy(zoo.build("gemma", num_hidden_layers=1).base_model)
    with assert_collectives(all_reduce=2):
        output = model(inputs_embeds=torch.randn(2, 5, 24, requires_grad=True)).last_hidden_state
    with assert_collectives(all_reduce=4):
        output.sum().backward()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["llama", "gpt2", "t5", "mixtral"])
def test_generate(name):
    dense = zoo.build(name)
    model = zoo.sharded_copy(dense)
    batch = zoo.batch_for(dense)
    prompt = {key: batch[key].flip(1) for key in ("input_ids", "attention_mask")}
    for options in (
        {},
        {"do_sample": True, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.2},
        {"num_beams": 3, "no_repeat_ngram_size": 2, "min_new_tokens": 2},
        {"num_beams": 2, "do_sample": True},
    ):
        outputs = []
        for each in (dense, model):
            torch.manual_seed(3)
            outputs.append(each.generate(**prompt, max_new_tokens=4, **options))
        assert type(outputs[1]) is torch.Tensor
        assert outputs[1].tolist() == outputs[0].tolist(), options


@pytest.mark.ranks(2)
def test_the_cache_stays_sharded_and_unseeded_ranks_sample_alike():
    model = zoo.sharded_copy(zoo.build("llama", eos_token_id=None))
    torch.manual_seed(torch.distributed.get_rank())
    output = model.generate(
        torch.tensor([[5, 6]]), max_new_tokens=6, do_sample=True, return_dict_in_generate=True
    )
    first, second = shardplug.group_of().exchange(output.sequences.tolist())
    assert first == second
    heads = [layer.keys.local_tensor().shape[1] for layer in output.past_key_values.layers]
    assert sorted(heads) == [1, 2]
