"""`generate` with a static cache, and with criteria that answer differently on each rank."""

import copy
import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from tests.sharding.helpers import assert_close
from tests.transformers import zoo

import shardplug

PROMPT = torch.tensor([[4, 9, 17, 5, 8], [30, 6, 11, 7, 3], [21, 22, 40, 9, 12]])
SPLITS = {
    "tensor": {},
    "data": {"data": 2},
    "context": {"context": 2},
}


def pair(name, **split):
    dense = zoo.build(name, eos_token_id=None, max_position_embeddings=32)
    return shardplug.parallelize(copy.deepcopy(dense), **split), dense


def generate(model, **options):
    mask = torch.ones_like(PROMPT)
    return model.generate(PROMPT, attention_mask=mask, **{"max_new_tokens": 5} | options)


def cache_layers(output):
    cache = output.past_key_values
    parts = [getattr(cache, f"{kind}_attention_cache", cache) for kind in ("self", "cross")]
    return [layer for part in parts for layer in part.layers]


def check_static_cache(name, split, **options):
    options |= {"cache_implementation": "static", "return_dict_in_generate": True}
    found, expected = (generate(model, **options) for model in pair(name, **split))
    assert found.sequences.tolist() == expected.sequences.tolist()
    for ours, theirs in zip(cache_layers(found), cache_layers(expected), strict=True):
        for x, whole in ((ours.keys, theirs.keys), (ours.values, theirs.values)):
            assert x.local_tensor().numel() <= x.numel() * 2 / 3
            assert_close(x, whole)
    return found


@pytest.mark.ranks(2)
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_the_static_cache_is_split(name, split):
    check_static_cache(name, SPLITS[split])


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("name", "options"),
    [("llama", {"num_beams": 2}), ("llama", {"prefill_chunk_size": 2}), ("t5", {})],
)
def test_other_uses_of_the_static_cache(name, options):
    check_static_cache(name, {}, **options)


@pytest.mark.ranks(2)
def test_a_users_own_cache_is_split_and_keeps_its_memory():
    import transformers

    model, dense = pair("llama")
    cache = transformers.StaticCache(dense.config, max_cache_len=12)
    cache.early_initialization(3, 3, 4, torch.float32, "cpu")
    places = []
    for _ in range(2):
        assert generate(model, cache=cache).tolist() == generate(dense).tolist()
        places.append([layer.keys.local_tensor().data_ptr() for layer in cache.layers])
        cache.reset()
    assert places[0] == places[1]


def run_out_of_time(monkeypatch, after):
    """The last rank's clock jumps after that many readings, and the others' stand still."""
    jump = 100 * (dist.get_rank() == dist.get_world_size() - 1)
    clock = itertools.chain([0] * after, itertools.repeat(jump))
    fake = SimpleNamespace(time=lambda: next(clock))
    monkeypatch.setattr("transformers.generation.stopping_criteria.time", fake)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("split", SPLITS)
def test_one_ranks_clock_stops_all(split, monkeypatch):
    model, dense = pair("llama", **SPLITS[split])
    for beams in (1, 2):
        expected = generate(dense, max_new_tokens=3, num_beams=beams)
        run_out_of_time(monkeypatch, after=3)
        assert generate(model, max_time=1, num_beams=beams).tolist() == expected.tolist()


@pytest.mark.ranks(2)
def test_a_clock_and_a_wrapper_or_an_assistant(monkeypatch):
    import peft

    model, dense = pair("llama")
    wrapped = peft.get_peft_model(copy.deepcopy(dense), peft.LoraConfig(task_type="CAUSAL_LM"))
    shardplug.parallelize(wrapped, data=2)
    run_out_of_time(monkeypatch, after=3)
    assert generate(wrapped, max_time=1).tolist() == generate(dense, max_new_tokens=3).tolist()

    dense.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0)
    run_out_of_time(monkeypatch, after=2)
    found = model.generate(PROMPT[:1], assistant_model=dense, max_new_tokens=12, max_time=1)
    assert found.tolist() == [
        row[: found.shape[1]] for row in dense.generate(PROMPT[:1], max_new_tokens=12).tolist()
    ]
    assert found.shape[1] < 17


@pytest.mark.ranks(4)
def test_a_criterion_of_one_rank_on_a_mesh():
    def second_row_after_two(ids, scores, **_):
        return torch.tensor([False, len(ids[1].tolist()) >= 7, False])

    def on_one_rank(ids, scores, **_):
        return dist.get_rank() == 3 and second_row_after_two(ids, scores)

    model, dense = pair("llama", data=2)
    found = generate(model, stopping_criteria=[on_one_rank], cache_implementation="static")
    assert found.tolist() == generate(dense, stopping_criteria=[second_row_after_two]).tolist()
