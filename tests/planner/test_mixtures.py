"""A mixture with shared experts takes one all-reduce, and equals the dense one."""

import copy

import pytest
import torch
from tests.planner import families, sweep
from tests.planner.test_families import assert_same_layer, sharded_part

import shardplug
from shardplug.testing import assert_collectives
from shardplug_parallel import axes_of

pytestmark = pytest.mark.ranks(2)

BLOCK = "model.layers.1.mlp"
X = torch.randn(2, 8, 32, generator=torch.Generator().manual_seed(0))


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("name", ["qwen2_moe", "deepseek_v3"])
@pytest.mark.parametrize("kernel", ["grouped_mm", "batched_mm", "eager"])
def test_any_kernel(name, kernel):
    dense = families.build(name, experts_implementation=kernel)  # 6 + 5 + 5 features on 3 ranks
    block, whole = sharded_part(dense, BLOCK)
    assert_same_layer(block, whole, forward=1)
    with assert_collectives(all_reduce=1) as count:
        shardplug.full_tensor(block(X))
    assert count.bytes == X.nbytes


@pytest.mark.ranks(3)
@pytest.mark.parametrize("kernel", ["grouped_mm", "eager"])
def test_a_rank_with_no_hidden_features(kernel):
    dense = families.build("deepseek_v3", experts_implementation=kernel)
    model = copy.deepcopy(dense)
    shardplug.shard_module(model, shardplug.auto_plan(model, speed_per_rank=[1, 1, 1e-3]))
    assert shardplug.layout_of(model.get_submodule(BLOCK).experts.down_proj).split.sizes[2] == 0
    assert_same_layer(model.get_submodule(BLOCK), dense.get_submodule(BLOCK), forward=1)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize(
    ("name", "path", "collectives"),
    [
        ("qwen2_moe", BLOCK, 1),
        ("deepseek_v4", BLOCK, 1),  # it has a gate of its own
        ("llama4_text", "model.layers.1.feed_forward", 1),
        ("laguna", BLOCK, 2),  # it scales the routed experts' result
    ],
)
def test_bfloat16(name, path, collectives):
    routers = {"mlp_layer_types": ["moe"] * 2} if name == "deepseek_v4" else {}
    dense = families.build(name, **routers).bfloat16()
    inputs, results = [X.bfloat16().requires_grad_() for _ in range(2)], []
    blocks = sharded_part(dense, path)
    for block, x, expected in zip(blocks, inputs, (collectives, 0), strict=True):
        with assert_collectives(expected):
            out = block(x)
            out = shardplug.full_tensor(out[0] if isinstance(out, tuple) else out)
        (out * X.view(out.shape)).sum().backward()
        grads = (shardplug.full_tensor(w.grad) for w in block.parameters() if w.grad is not None)
        results.append([out, x.grad, *grads])
    for found, expected in zip(*results, strict=True):
        torch.testing.assert_close(found, expected, rtol=0, atol=0.03 * expected.abs().max().item())


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("name", "rows", "options"),
    [
        ("deepseek_v3", 3, {"data": 2}),
        ("qwen2_moe", 1, {"data": 2, "fully_shard": True}),
        ("qwen2_moe", 2, {"context": 2}),
        ("deepseek_v3", 2, {"data": 2, "sequence_parallel": True}),
    ],
)
def test_on_a_mesh(name, rows, options):
    dense = families.build(name)
    model = shardplug.parallelize(copy.deepcopy(dense), **options)
    ids = torch.randint(3, 90, (rows, 8), generator=torch.Generator().manual_seed(0))
    sweep.assert_same_step(model, dense, lambda each: [each(ids, labels=ids).loss])
    experts, routing = model.get_submodule(BLOCK).experts, torch.arange(16).view(8, 2) % 4
    assert shardplug.pending_groups(experts(X[0], routing, routing / 4))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("name", ["qwen2_moe", "deepseek_v3"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("axis", "dim"), [("data", 0), ("context", 1)])
def test_one_all_reduce_on_a_mesh(name, dtype, axis, dim):
    dense, x = families.build(name).to(dtype), X.to(dtype)
    model = shardplug.parallelize(copy.deepcopy(dense), **{axis: 2})
    split = shardplug.Split.even(x.shape[dim], getattr(axes_of(model), axis))
    cut = shardplug.reshard(x, shardplug.Layout(x.shape, dim, split))
    with assert_collectives(all_reduce=1):
        out = model.get_submodule(BLOCK)(cut).neg()
    atol = 0.02 if dtype is torch.bfloat16 else 1e-5
    expected = -dense.get_submodule(BLOCK)(x)
    torch.testing.assert_close(shardplug.full_tensor(out), expected, rtol=0, atol=atol)


def test_experts_that_are_cut_across_their_gates_are_left_to_dispatch():
    dense = families.build("qwen2_moe")
    model, batch = copy.deepcopy(dense), families.batch_for(dense)
    specs = {
        f"model.layers.*.mlp.experts.{name}": shardplug.ChunkShardingSpec(dim, [0, 1])
        for name, dim in (("gate_up_proj", 1), ("down_proj", 2))
    }
    shardplug.shard_module(model, shardplug.ShardingPlan(specs))
    sweep.assert_same_step(model, dense, lambda each: [each(**batch).loss])


def test_a_gate_that_mixes_features_is_left_to_dispatch():
    dense = families.build("deepseek_v3")
    experts = dense.get_submodule(BLOCK).experts

    def apply_gate(self, rows):
        gate, up = rows.chunk(2, -1)
        return gate.softmax(-1) * up

    plan = shardplug.auto_plan(dense)
    experts.__class__ = type("Mixing", (type(experts),), {"_apply_gate": apply_gate})
    model, batch = shardplug.shard_module(copy.deepcopy(dense), plan), families.batch_for(dense)
    sweep.assert_same_step(model, dense, lambda each: [each(**batch).loss])
