"""Hugging Face models: plans, `from_pretrained`, the commands and LoRA."""

import copy
import json

import pytest
import torch
import torch.distributed as dist
from tests.quant.helpers import LLAMA, assert_same_tensors, collectives_in, dequantized, sharded
from tests.sharding.helpers import assert_close
from tests.transformers import zoo
from tests.transformers.test_commands import here
from tests.transformers.test_loading import load, saved

from shardplug import layout_of
from shardplug_quant import quantize

pytestmark = pytest.mark.ranks(3)


def logits(model, ids):
    with torch.no_grad():
        return model(ids).logits


@pytest.mark.parametrize(
    "name", ["llama", "gemma3_text", "phi3", "falcon", "opt", "qwen2_moe", "bert", "t5"]
)
@pytest.mark.filterwarnings("ignore:.* not quantized")
def test_models(name):
    dense = zoo.build(name)
    expected = quantize(copy.deepcopy(dense), "int4", group_size=4)
    batch = zoo.batch_for(dense)
    assert_close(expected(**batch).logits, dequantized(expected, dense)(**batch).logits)
    model = sharded(copy.deepcopy(expected))
    assert zoo.share_of(model) < 0.6
    zoo.assert_trains_alike(model, expected)


def test_cuts_fall_between_groups_and_heads():
    """Heads of 24 and groups of 32 meet at every 96, so a rank has four heads or none."""
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 24}
    dense = zoo.build("llama", **LLAMA | heads)
    model = sharded(quantize(copy.deepcopy(dense), "int8"))
    layer = model.model.layers[0]
    assert sorted(layout_of(layer.self_attn.q_proj.qweight).split.sizes) == [0, 96, 96]
    ids = torch.randint(zoo.VOCABULARY, (1, 4))
    # Two for the embedding, two for each layer, and the logits.
    kinds = collectives_in(lambda ids: model(ids).logits, ids)
    assert kinds == {"all_reduce": 6, "all_gather": 1}
    expected = quantize(copy.deepcopy(dense), "int8")
    for each in (model, quantize(sharded(dense), "int8")):
        assert_close(logits(each, ids), logits(expected, ids))


@pytest.mark.parametrize(
    ("name", "scheme", "options"),
    [
        ("llama", "int8", {}),
        ("llama", "int4-g16", {"dtype": torch.bfloat16}),
        ("llama", "int4", {"data": 3, "fully_shard": True}),
        ("phi3", "int4", {"tensor": 3}),
        ("llama", "int4-g96", {}),  # one group for each row, whose columns attention cuts
    ],
)
@pytest.mark.filterwarnings("ignore:.* not quantized")
def test_from_pretrained(name, scheme, options, tmp_path, monkeypatch):
    monkeypatch.setattr("shardplug_transformers._quantizing._CHUNK", 500)
    dense = saved(name, tmp_path, **LLAMA)
    model = load(tmp_path, quantize=scheme, **options)
    expected = dense.from_pretrained(tmp_path, dtype=options.get("dtype"))
    quantize(expected, scheme[:4], group_size=int(scheme[6:] or 32))
    assert_same_tensors(model, expected)
    assert zoo.share_of(model) < 0.5 and model.dtype == expected.dtype
    if "dtype" not in options:
        ids = torch.randint(3, zoo.VOCABULARY, (3, 4))
        tokens = (each.generate(ids, max_new_tokens=5) for each in (model, expected))
        assert_close(*tokens)


def test_a_new_head_stays_trainable_and_bad_input_is_refused(tmp_path):
    import transformers

    saved("llama", tmp_path, **LLAMA)
    with pytest.warns(UserWarning, match="start from random values"):
        model = load(tmp_path, transformers.AutoModelForSequenceClassification, quantize="int8")
    assert model.score.weight.requires_grad and model.model.embed_tokens.bits == 8
    with pytest.raises(ValueError, match=r"shardplug\.save"):
        model.save_pretrained(tmp_path / "again")
    with pytest.raises(ValueError, match="no plugin quantizes to 'nf4'"):
        load(tmp_path, quantize="nf4")
    with pytest.raises(TypeError, match="a scheme such as"):
        load(tmp_path, quantize=True)


def test_the_plan_command_predicts_what_is_loaded(tmp_path):
    saved("llama", tmp_path, **LLAMA)
    status, out, _ = here("plan", tmp_path, "-n", 3, "--quantize", "int4", "--json")
    model = load(tmp_path, quantize="int4")
    tensors = *model.parameters(), *model.buffers()
    held = sum(getattr(x, "local_tensor", x.detach)().nbytes for x in tensors)
    assert status == 0 and json.loads(out)["bytes_per_rank"][dist.get_rank()] == held
    text = here("plan", tmp_path, "-n", 3, "--quantize", "int4")[1]
    assert "down_proj.scales" in text and "with int4 weights" in text
    assert "no plugin quantizes" in here("plan", tmp_path, "-n", 3, "--quantize", "int5")[2]


@pytest.mark.parametrize("use_dora", [False, True])
def test_lora_trains_saves_and_loads(use_dora, tmp_path):
    import peft

    dense = saved("llama", tmp_path / "base", **LLAMA).from_pretrained(tmp_path / "base")
    models = load(tmp_path / "base", quantize="int4"), quantize(dense, "int4")
    batch, trained = zoo.batch_for(dense), []
    for base in models:
        torch.manual_seed(1)
        config = peft.LoraConfig(r=2, target_modules="all-linear", use_dora=use_dora)
        trained.append(model := peft.get_peft_model(base, config))
        optimizer = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], 0.05)
        for _ in range(2):
            optimizer.zero_grad()
            model(**batch).loss.backward()
            optimizer.step()
    assert all(x.any() for path, x in trained[1].named_parameters() if "lora_B" in path)
    zoo.assert_trains_alike(*trained)
    trained[0].save_pretrained(tmp_path / "adapter")
    again = load(tmp_path / "adapter", quantize="int4")
    assert_close(logits(again, batch["input_ids"]), logits(trained[1], batch["input_ids"]))
    with pytest.raises(RuntimeError, match="cannot be changed"):
        trained[0].merge_and_unload()


def test_adapters_are_not_quantized():
    import peft

    model = peft.get_peft_model(zoo.build("llama", **LLAMA), peft.LoraConfig(r=32))
    trainable = [path for path, x in model.named_parameters() if x.requires_grad]
    quantize(model, "int8")
    assert [path for path, x in model.named_parameters() if x.requires_grad] == trainable
    assert model.model.model.layers[0].self_attn.q_proj.base_layer.bits == 8
