"""What the plans say."""

import copy

import pytest
import torch
from tests.transformers import zoo

import shardplug
from shardplug import auto_plan
from shardplug.errors import PlanError

pytestmark = pytest.mark.ranks(2)


def runs(plan, path, dim=0):
    return [(x.shard_sizes[dim], x.placement.rank()) for x in plan.plan[path].shards]


def test_fused_weights_are_cut_by_head():
    plan = auto_plan(zoo.build("gpt2", hidden_size=4, num_attention_heads=2))
    shards = plan.plan["transformer.h.0.attn.c_attn.weight"].shards
    columns = [
        x.shard_offsets[1] + i
        for x in shards
        for i in range(x.shard_sizes[1])
        if x.placement.rank() == 0
    ]
    assert columns == [0, 1, 4, 5, 8, 9]


def test_unequal_heads_take_turns():
    plan = auto_plan(zoo.build("llama"))
    first, second = (runs(plan, f"model.layers.{i}.self_attn.k_proj.weight") for i in (0, 1))
    assert (first, second) == ([(8, 0), (4, 1)], [(4, 0), (8, 1)])


def test_other_blocks_make_up_for_heads_that_cannot_be_shared():
    model = zoo.build("llama", num_hidden_layers=1, num_key_value_heads=2, head_dim=12)
    total = sum(x.nbytes for x in model.parameters())
    assert max(auto_plan(model, world_size=4).bytes_per_rank) <= 0.35 * total


def test_a_bias_for_all_layers_keeps_their_heads_together():
    plan = auto_plan(zoo.build("t5"))
    attention = "encoder.block.{}.layer.0.SelfAttention.{}.weight".format
    heads = runs(plan, attention(0, "relative_attention_bias"), 1)
    for layer in (0, 1):
        assert runs(plan, attention(layer, "q")) == [(4 * count, rank) for count, rank in heads]


def test_a_key_that_all_heads_share_stays_whole():
    plan = auto_plan(zoo.build("deepseek_v3"))
    assert "model.layers.0.self_attn.kv_a_proj_with_mqa.weight" in plan.notes
    assert runs(plan, "model.layers.0.self_attn.kv_b_proj.weight") == [(24, 0), (24, 1)]


def test_planning_changes_nothing_and_needs_no_weights():
    model, calls = zoo.build("llama").train(), []
    model.model.layers[0].register_forward_hook(lambda *_: calls.append(1))
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    plan = auto_plan(model)
    assert (calls, model.training) == ([], True)
    assert torch.equal(torch.get_rng_state(), generator)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    with torch.device("meta"), torch.inference_mode():
        assert auto_plan(zoo.build("llama")) == plan


def test_where_the_trace_fails_the_hint_is_used_or_the_plan_says_so(monkeypatch):
    model = zoo.build("llama", intermediate_size=400)
    traced = auto_plan(model)

    def refuse(*_, **__):
        raise NotImplementedError("needs a GPU")

    monkeypatch.setattr(type(model.model.layers[0].self_attn), "forward", refuse)
    assert auto_plan(model).plan == traced.plan
    model._tp_plan = model.model._tp_plan = None
    plan = auto_plan(model)
    note = plan.notes["model.layers.1.self_attn.q_proj.weight"]
    assert note == "not understood: tracing raised NotImplementedError: needs a GPU"
    assert "model.layers.1.mlp.up_proj.weight" in plan.plan


def test_a_limit_splits_more_and_then_gives_the_shortfall():
    model = zoo.build("gpt2")
    usual = auto_plan(model)
    assert "transformer.wpe.weight" in usual.notes
    tight = auto_plan(model, memory_per_rank=max(usual.bytes_per_rank) - 300)
    assert "transformer.wpe.weight" in tight.plan
    with pytest.raises(PlanError, match=r"too much.*So would \d ranks"):
        auto_plan(model, memory_per_rank=20_000)


def test_a_model_inside_another_module():
    plan = auto_plan(torch.nn.ModuleDict({"text": zoo.build("bert")}))
    assert "text.bert.encoder.layer.1.attention.self.key.bias" in plan.plan


def test_example_inputs_keep_the_plugins_hints():
    model = zoo.build("llama")
    assert auto_plan(model, example_inputs=zoo.batch_for(model)) == auto_plan(model)


def test_loading_onto_unequal_ranks(tmp_path):
    from shardplug_transformers import from_pretrained

    group, dense = shardplug.group_of(), zoo.build("llama")
    folder = group.exchange(str(tmp_path))[0]
    if group.rank == 0:
        dense.save_pretrained(folder)
    group.exchange(None)
    total = sum(x.nbytes for x in dense.parameters())
    for options in ({"speed_per_rank": [2, 1]}, {"memory_per_rank": [total, total // 3]}):
        model = from_pretrained(folder, progress=False, **options)
        assert group.exchange(zoo.share_of(model))[1] == pytest.approx(0.32, abs=0.04)
        dense.zero_grad()
        zoo.assert_trains_alike(model, dense)
