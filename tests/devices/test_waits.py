"""A sharded model makes the host wait for an accelerator exactly as often as the dense one does."""

import copy

import pytest
import torch
from tests.devices.hardware import DEVICE
from torch import nn

import shardplug
from shardplug.testing import sim

pytestmark = pytest.mark.skipif(DEVICE != "sim", reason="only the simulation counts waits")

WAYS = {
    2: {
        "a plan": None,
        "data": {"data": 2},
        "fully_shard": {"data": 2, "fully_shard": True},
        "context": {"context": 2},
        "sequence": {"sequence_parallel": True},
    },
    4: {"a mesh": {"data": 2, "fully_shard": True, "sequence_parallel": True}},
}


def waits(function, *args, **kwargs):
    with sim.record() as seen:
        function(*args, **kwargs)
    return seen.waits


def llamas(options):
    """A dense Llama and its sharded copy. transformers is slow to import, so only ranks do."""
    from examples.generate import llama_plan
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 12, "intermediate_size": 9, "vocab_size": 41, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 3}
    config = LlamaConfig(**sizes, **heads, initializer_range=0.3, eos_token_id=None, pad_token_id=0)
    dense = LlamaForCausalLM(config).to("sim")
    if options is None:
        return dense, shardplug.shard_module(copy.deepcopy(dense), llama_plan(config, 2))
    return dense, shardplug.parallelize(copy.deepcopy(dense), **options)


def train(model, ids):
    """The waits of each part of two training steps, and the last loss."""
    optimizer, found = torch.optim.AdamW(model.parameters(), 0.01), []
    for _ in range(2):
        with sim.record() as seen:
            loss = model(ids, labels=ids).loss
            loss.backward()
        found.append(seen.waits)
        found.append(waits(nn.utils.clip_grad_norm_, model.parameters(), 1.0))
        found.append(waits(optimizer.step))
        optimizer.zero_grad()
    return found, loss.item()


def decode(model, ids):
    """How often one more token waits, and the tokens."""
    counts = []
    for count in (2, 3):
        with sim.record() as seen:
            tokens = model.generate(ids, max_new_tokens=count, do_sample=False)
        counts.append(len(seen.waits))
    return counts, tokens.tolist()


def assert_waits_like_dense(options):
    dense, model = llamas(options)
    assert all(group.spot_checks for group in shardplug.groups_of(list(model.parameters())))
    ids = torch.randint(1, 41, (3, 5)).to("sim")
    assert decode(model, ids) == decode(dense, ids)
    (expected, dense_loss), (found, loss) = train(dense, ids), train(model, ids)
    assert found == expected == [[]] * 6
    assert loss == pytest.approx(dense_loss, rel=1e-3)


@pytest.mark.ranks(2, device="sim", cpu_backend=False)
@pytest.mark.parametrize("way", WAYS[2])
def test_a_llama(way):
    assert_waits_like_dense(WAYS[2][way])


@pytest.mark.ranks(4, device="sim", cpu_backend=False)
def test_a_llama_on_a_mesh():
    assert_waits_like_dense(WAYS[4]["a mesh"])
