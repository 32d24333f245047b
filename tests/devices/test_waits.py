"""A sharded model makes the host wait for an accelerator exactly as often as the dense one does.

Most of these have no CPU backend, so that whatever the ranks compare on the host shows as a wait.
"""

import copy

import pytest
import torch
from tests.devices.hardware import DEVICE, on_ranks
from tests.devices.helpers import waits_for
from tests.recsys import helpers as recsys
from torch import nn

import shardplug
from shardplug import rules
from shardplug.testing import assert_collectives, sim
from shardplug_recsys import EmbeddingBagCollection

WAYS = {
    "a plan": None,
    "data": {"data": 2},
    "fully_shard": {"data": 2, "fully_shard": True},
    "context": {"context": 2},
    "sequence": {"sequence_parallel": True},
}


def llamas(options, device):
    """A dense Llama and its sharded copy. transformers is slow to import, so only ranks do."""
    from examples.generate import llama_plan
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 12, "intermediate_size": 9, "vocab_size": 41, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 3}
    config = LlamaConfig(**sizes, **heads, initializer_range=0.3, eos_token_id=None, pad_token_id=0)
    dense = LlamaForCausalLM(config).to(device)
    if options is None:
        return dense, shardplug.shard_module(copy.deepcopy(dense), llama_plan(config, 2))
    return dense, shardplug.parallelize(copy.deepcopy(dense), **options)


def train(model, ids, axes):
    """The waits of two training steps, and the last loss. `axes` is how many cut the weights."""
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    with waits_for(ids.device.type) as waits:
        for _ in range(2):
            (loss := model(ids, labels=ids).loss).backward()
            with assert_collectives(all_gather=axes):
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return waits, loss.item()


def decode(model, ids):
    """How often `generate` waits for two tokens and for three, and the tokens."""
    counts = []
    for count in (2, 3):
        with waits_for(ids.device.type) as waits:
            tokens = model.generate(ids, max_new_tokens=count, do_sample=False)
        counts.append(len(waits))
    assert counts[0] < counts[1]  # each token is read, so waits do get counted
    return counts, tokens.tolist()


def assert_waits_like_dense(options, device):
    dense, model = llamas(options, device)
    assert shardplug.group_of().spot_checks
    ids = torch.randint(1, 41, (3, 5)).to(device)
    assert decode(model, ids) == decode(dense, ids)
    axes = len(shardplug.groups_of(list(model.parameters())))
    (expected, dense_loss), (found, loss) = train(dense, ids, 0), train(model, ids, axes)
    assert found == expected == []
    assert loss == pytest.approx(dense_loss, rel=1e-3)


@on_ranks(2, cpu_backend=False)
@pytest.mark.parametrize("way", WAYS)
def test_a_llama(way, device):
    assert_waits_like_dense(WAYS[way], device)


@on_ranks(4, cpu_backend=False)
def test_a_llama_on_a_mesh(device):
    assert_waits_like_dense({"data": 2, "fully_shard": True, "sequence_parallel": True}, device)


@pytest.mark.skipif(DEVICE != "sim", reason="it uses the simulation's graphs")
@on_ranks(2, cpu_backend=False)
def test_a_training_step_in_a_graph():
    dense = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7)).to("sim")
    rows = shardplug.Budget((0, 1), [0, 0]).spec([7, 4], 0, [2, 2, 2, 1])  # two runs on each rank
    plan = shardplug.ShardingPlan({"0.weight": rows, "1.weight": rows})
    model, ids = shardplug.shard_module(copy.deepcopy(dense), plan), torch.arange(3, device="sim")

    def step(model):
        model.zero_grad()
        nn.functional.cross_entropy(model(ids), ids).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        torch.optim.SGD(model.parameters(), 1.0).step()

    step(model), step(dense)  # this leaves spot checks unread
    with sim.capture() as graph:
        step(model)
    ids.add_(4)
    graph.replay(), step(dense)
    state = rules.map_tensors(shardplug.full_tensor, dict(model.state_dict()))
    torch.testing.assert_close(state, dict(dense.state_dict()))


def recommender_waits(copies, rule, device):
    """The places of the waits in one step, with `copies` of three kinds of row-wise table."""
    kinds = {"sum": None, "mean": 1, "max": 1}
    tables = {
        f"{mode} {number}": nn.EmbeddingBag(9, 2, mode=mode, padding_idx=padding)
        for mode, padding in kinds.items()
        for number in range(copies)
    }
    dense = EmbeddingBagCollection(tables)
    batch = rules.map_tensors(lambda x: x.to(device), recsys.random_batch(dense, 4))
    tables = recsys.sharded(dense.to(device), placement="row_wise", **recsys.options_for(rule))
    with waits_for(device) as waits:
        tables(batch).sum().backward()
    return waits


@on_ranks(2, 4, cpu_backend=True)
@pytest.mark.parametrize("rule", [None, "rowwise_adagrad"])
def test_a_recommenders_waits_do_not_grow(rule, device):
    few, many = recommender_waits(1, rule, device), recommender_waits(3, rule, device)
    assert few == many
    assert len(many) == 8 or device != "sim"  # one of CUDA's kernels may wait more than once
