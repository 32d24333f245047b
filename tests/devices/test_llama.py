"""An unmodified Llama. transformers is slow to import, so only the ranks do that."""

import copy

import pytest
import torch
from tests.devices.hardware import on_ranks
from tests.devices.helpers import captured, train
from tests.parallel.data_helpers import assert_runs_alike
from tests.sharding.helpers import assert_close, sharded_names
from tests.transformers import zoo

import shardplug

pytestmark = on_ranks()


def llamas(device):
    dense = zoo.build("llama", eos_token_id=None).to(device)
    model = shardplug.parallelize(copy.deepcopy(dense))
    assert sharded_names(model) or shardplug.group_of().size == 1
    return model, dense


def prompts(device):
    ids, mask = torch.randint(3, zoo.VOCABULARY, (2, 4)), torch.ones(2, 4, dtype=torch.long)
    ids[1, :2] = mask[1, :2] = 0
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device)}


def test_training(device):
    batch = prompts(device)

    def loss(model):
        return model(**batch, labels=batch["input_ids"]).loss

    assert_runs_alike(lambda model: train(model.train(), loss, 1, fused=True), *llamas(device))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The .grad attribute")
def test_compiled(device):
    (model, dense), batch = llamas(device), prompts(device)
    backend = "inductor" if torch.device(device).type == "cuda" else "aot_eager"
    shardplug.compile_module(model, backend=backend, fullgraph=True)

    def loss(model):
        return model(**batch, labels=batch["input_ids"], use_cache=False).loss

    assert_runs_alike(lambda model: train(model, loss, 1, fused=True), model, dense)


def test_with_the_device_as_the_default(device):
    with torch.device(device):
        (model, dense), batch = llamas(device), prompts(device)
        assert_close(model(**batch).logits, dense(**batch).logits)


def test_generate(device):
    (model, dense), batch = llamas(device), prompts(device)
    for options in ({}, {"num_beams": 2}, {"do_sample": True, "top_k": 5}):
        tokens = []
        for each in (model, dense):
            torch.manual_seed(1)
            tokens.append(each.eval().generate(**batch, max_new_tokens=3, **options))
        assert torch.equal(*tokens)


@torch.no_grad()
def test_a_decoding_step_in_a_graph(device):
    from transformers import StaticCache

    model, dense = (each.eval() for each in llamas(device))
    ids = torch.randint(3, zoo.VOCABULARY, (1, 8), device=device)
    cache, token = StaticCache(model.config, max_cache_len=8), ids[:, :1].clone()

    def step():
        return shardplug.full_tensor(model(token, cache=cache).logits)

    expected = dense(ids).logits
    for at in range(8):
        token.copy_(ids[:, at : at + 1])
        if at < 3:  # these fill the caches, and NCCL makes its communicators
            logits = step()
        else:
            if at == 3:
                logits, replay = captured(step, device)
            replay()
        assert_close(logits[:, 0], expected[:, at])


def test_from_pretrained(device, tmp_path):
    from shardplug_transformers import from_pretrained

    (model, dense), batch = llamas(device), prompts(device)
    model.save_pretrained(tmp_path)
    shardplug.group_of().exchange("saved")
    loaded = from_pretrained(tmp_path, device=device)
    assert_close(loaded(**batch).logits, dense.eval()(**batch).logits)
