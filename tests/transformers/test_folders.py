"""Whatever else is in a folder or its config, the model is transformers' own, or it is refused."""

import json
import shutil

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from tests.sharding.helpers import assert_close, assert_same_state
from tests.transformers import zoo
from tests.transformers.test_commands import LARGE, here
from tests.transformers.test_loading import edit, load, saved

pytestmark = pytest.mark.ranks(2)
NORM = "model.norm.weight"


def own_copy(tmp_path, name="llama", shard_size="1GB", **options):
    """A saved model's folder, which this rank can change without waiting for the other."""
    saved(name, tmp_path / "saved", shard_size, **options)
    return shutil.copytree(tmp_path / "saved", tmp_path / str(dist.get_rank()))


def assert_as_in_transformers(folder, model_class=None):
    import transformers

    model = load(folder, model_class)
    dense = (model_class or transformers.AutoModelForCausalLM).from_pretrained(folder)
    assert type(model) is type(dense)
    assert model.dtype == dense.dtype
    assert_same_state(model, dense)
    if dense.dtype is torch.float32:
        ids = torch.arange(3, 10)[None]
        assert_close(model(ids)[0], dense(ids)[0])
    return model


def test_what_is_not_read_is_refused_with_a_remedy(tmp_path):
    folder = own_copy(tmp_path)
    (folder / "custom_generate").mkdir()
    for file, message in (
        ("custom_generate/generate.py", "code of its own.*shard_module"),
        ("shard-00001-model-00001-of-00001.safetensors", "distributed checkpoint.*shard_module"),
    ):
        if dist.get_rank():
            (folder / file).write_text("{}")
        with pytest.raises(ValueError, match=message):
            load(folder, trust_remote_code=True)
        (folder / file).unlink(missing_ok=True)


def test_a_class_that_loads_in_its_own_way_is_refused(tmp_path):
    class Own(type(saved("llama", tmp_path))):
        @classmethod
        def from_pretrained(cls, *args, **kwargs):
            return super().from_pretrained(*args, **kwargs).half()

    with pytest.raises(ValueError, match="Own has a from_pretrained of its own"):
        load(tmp_path, Own)


def test_a_quantized_part_is_refused(tmp_path):
    config = tmp_path / f"{dist.get_rank()}.json"
    text = LARGE | {"quantization_config": {"quant_method": "fp8"}}
    config.write_text(json.dumps({"model_type": "llava", "text_config": text}))
    assert "is quantized" in here("plan", config, "-n", 2)[2]


def test_a_config_can_name_other_weights_and_another_config(tmp_path):
    folder = own_copy(tmp_path)
    config, weights = folder / "config.json", load_file(folder / "model.safetensors")
    save_file({key: -x for key, x in weights.items()}, folder / "other.safetensors")
    edit(
        shutil.copy(config, folder / "config.4.0.0.json"), transformers_weights="other.safetensors"
    )
    edit(config, configuration_files=["config.4.0.0.json"])
    assert torch.equal(assert_as_in_transformers(folder).model.norm.weight, -weights[NORM])
    for named, kind, message in (
        ("absent.safetensors", FileNotFoundError, "cannot find absent.safetensors"),
        ("../saved/model.safetensors", ValueError, "inside the model's folder"),
        ("adapter_model.bin", ValueError, "must be a safetensors file"),
    ):
        edit(config, configuration_files=[], transformers_weights=named)
        with pytest.raises(kind, match=message):
            load(folder)


def test_later_and_extra_files_overrule_earlier_ones(tmp_path, monkeypatch):
    import transformers

    folder = own_copy(tmp_path, shard_size="20KB")
    embedding, last = "model.embed_tokens.weight", max(folder.glob("model-*.safetensors"))
    save_file(load_file(last) | {embedding: torch.full((zoo.VOCABULARY, 24), 0.5)}, last)
    save_file({NORM: torch.full((24,), 3.0)}, folder / "head.safetensors")
    monkeypatch.setattr(transformers.LlamaConfig, "extra_files", ("head.safetensors", "absent"))
    assert assert_as_in_transformers(folder).model.norm.weight[0] == 3


def test_the_dtype_of_a_config_that_has_none(tmp_path):
    folder = own_copy(tmp_path, shard_size="20KB")
    edit(folder / "config.json", dtype=None)
    first = min(folder.glob("model-*.safetensors"))
    weights = load_file(first)
    save_file(weights | {min(weights): weights[min(weights)].bfloat16()}, first)
    assert assert_as_in_transformers(folder).dtype is torch.bfloat16
    edit(folder / "model.safetensors.index.json", metadata={"dtype": "float16"})
    assert assert_as_in_transformers(folder).dtype is torch.float16


def test_a_class_and_a_config_of_different_families(tmp_path):
    import transformers

    folder = own_copy(tmp_path, "mistral")
    edit(folder / "config.json", layer_types=["full_attention", "sliding_attention"])
    assert type(assert_as_in_transformers(folder)) is transformers.MinistralForCausalLM
    model = assert_as_in_transformers(folder, transformers.LlamaForCausalLM)
    assert type(model.config) is transformers.LlamaConfig


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    dense = saved("llama", tmp_path / "model")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert_same_state(load("~/model"), dense)
    assert here("plan", "~/model/config.json", "-n", 2)[0] == 0


def test_a_bad_config_is_refused_with_the_whole_reason(tmp_path):
    config = tmp_path / f"{dist.get_rank()}.json"
    for text, reason in (
        (LARGE | {"hidden_size": 100}, "hidden size (100) is not a multiple"),
        (LARGE | {"hidden_size": "big"}, "expected int, got str"),
        (LARGE | {"hidden_size": 0}, "In the config, hidden_size is 0"),
        (LARGE | {"num_attention_heads": 0}, "num_attention_heads is 0"),
        (LARGE | {"dtype": "bf16"}, "self.dtype"),
        (LARGE | {"architectures": "LlamaModel"}, "architectures must be a list"),
        (LARGE | {"hidden_act": "siluu"}, "KeyError: 'siluu'"),
        (LARGE | {"hidden_act": "SILU"}, "hidden_act is 'SILU'"),
        (LARGE | {"model_type": "lama"}, "pip install --upgrade transformers"),
        ({"hidden_size": 8}, f"Unrecognized model in {config}"),
        ([], "a config is a JSON object"),
        ('{"a": 1,\n}', "line 2 column 1"),
    ):
        config.write_text(text if isinstance(text, str) else json.dumps(text))
        status, _, error = here("plan", config, "-n", 2)
        assert (status, error.count("\n")) == (1, 1)
        assert reason in error


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_an_empty_table_is_planned(tmp_path):
    config = tmp_path / f"{dist.get_rank()}.json"
    config.write_text(json.dumps(LARGE | {"vocab_size": 0, "num_hidden_layers": 1}))
    status, out, _ = here("plan", config, "-n", 2)
    assert status == 0
    assert "0 x 8192" in out


def test_a_config_from_a_windows_editor_is_read(tmp_path):
    config, plans = tmp_path / f"{dist.get_rank()}.json", []
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        config.write_text(json.dumps(LARGE | {"num_hidden_layers": 1}), encoding)
        plans.append(here("plan", config, "-n", 2)[:2])
    assert plans == [(0, plans[0][1])] * 3
