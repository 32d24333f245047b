"""`resize_token_embeddings` gives the dense model's weights, and they stay split."""

import copy

import pytest
import torch
from tests.transformers import zoo

import shardplug
from shardplug.testing import RankPool


def resize_and_train(dense, *args, **kwargs):
    model = zoo.sharded_copy(dense)
    split = {path for path, x in model.named_parameters() if shardplug.layout_of(x)}
    earlier = model(**zoo.batch_for(dense)).loss  # a live graph has the old weights
    for each in (model, dense):
        torch.manual_seed(2)
        each.resize_token_embeddings(*args, **kwargs)
    del earlier
    assert {path for path, x in model.named_parameters() if shardplug.layout_of(x)} == split
    assert shardplug.layout_of(model.get_output_embeddings().weight)
    assert zoo.share_of(model) <= 1 / torch.distributed.get_world_size() + 0.1
    assert model.config.vocab_size == dense.config.vocab_size
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, dense)]
    for _ in range(2):
        ids = torch.arange(dense.config.vocab_size)[-10:].view(2, 5)
        for each, optimizer in zip((model, dense), optimizers, strict=True):
            optimizer.zero_grad()
            each(input_ids=ids, labels=ids).loss.backward()
            optimizer.step()
    for ours, theirs in zip(model.parameters(), dense.parameters(), strict=True):
        zoo.assert_close(ours, theirs)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(("tokens", "mean"), [(60, True), (60, False), (40, True)])
def test_a_llama_grows_and_shrinks(tied, tokens, mean):
    dense = zoo.build("llama", vocab_size=53, tie_word_embeddings=tied)
    resize_and_train(dense, tokens, mean_resizing=mean)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", ["gptj", "bert", "bart"])
def test_heads_with_a_bias(name):
    resize_and_train(zoo.build(name), zoo.VOCABULARY + 3, pad_to_multiple_of=8)


def resize_and_save_with_a_hand_written_plan(folder):
    dense = zoo.build("llama", vocab_size=53, tie_word_embeddings=False)
    rows = shardplug.ChunkShardingSpec(0, [0, 1])
    plan = shardplug.ShardingPlan({"model.embed_tokens.weight": rows, "lm_head.weight": rows})
    model = shardplug.shard_module(copy.deepcopy(dense), plan)
    for each in (model, dense):
        torch.manual_seed(2)
        each.resize_token_embeddings(60)
    assert model.lm_head.weight.local_tensor().shape[0] == 30
    model.save_pretrained(folder)
    zoo.assert_close(type(dense).from_pretrained(folder).lm_head.weight, dense.lm_head.weight)


def test_a_hand_written_plan_is_enough(tmp_path):
    with RankPool(2) as pool:  # new ranks, on which the plugin has planned nothing
        pool.run(resize_and_save_with_a_hand_written_plan, tmp_path)
