"""`from_pretrained` takes what users of transformers pass, or says why not."""

import argparse

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from tests.sharding.helpers import assert_same_state
from tests.transformers import zoo
from tests.transformers.test_folders import NORM, assert_as_in_transformers, own_copy
from tests.transformers.test_loading import edit, load, saved

pytestmark = pytest.mark.ranks(2)


def test_a_config_as_an_object_or_a_path(tmp_path):
    dense = saved("llama", tmp_path / "saved")
    bare = tmp_path / str(dist.get_rank())  # as `shardplug export` leaves it
    bare.mkdir()
    (bare / "model.safetensors").symlink_to(tmp_path / "saved/model.safetensors")
    for config in (dense.config, tmp_path / "saved", str(tmp_path / "saved/config.json")):
        model = load(bare, config=config, rms_norm_eps=0.5, attn_implementation="eager")
        assert_same_state(model, dense)
        assert (model.config.rms_norm_eps, model.config._attn_implementation) == (0.5, "eager")
        assert model.generation_config.eos_token_id == 2
    assert dense.config.rms_norm_eps != 0.5
    with pytest.raises(TypeError, match=r"no setting 'rms_norm_esp'.*mean 'rms_norm_eps'"):
        load(bare, config=dense.config, rms_norm_esp=0.5)
    with pytest.raises(TypeError, match="config must be"):
        load(bare, config={"hidden_size": 24})


@pytest.mark.parametrize("shard_size", ["1GB", "20KB"])
def test_a_variant(shard_size, tmp_path):
    saved("llama", tmp_path)
    other = zoo.build("llama")
    other.save_pretrained(tmp_path, variant="ema", max_shard_size=shard_size)
    dist.barrier()
    assert_same_state(load(tmp_path, variant="ema"), other)
    with pytest.raises(FileNotFoundError, match=r"find model\.fp16\.safetensors .* variant='fp16'"):
        load(tmp_path, variant="fp16")


def test_sizes_that_do_not_match(tmp_path):
    dense = saved("llama", tmp_path)
    with pytest.raises(ValueError, match=r"asks for \[60, 24\].*ignore_mismatched_sizes=True"):
        load(tmp_path, vocab_size=60)
    options = {"vocab_size": 60, "ignore_mismatched_sizes": True, "output_loading_info": True}
    torch.manual_seed(0)
    with pytest.warns(UserWarning, match="embed_tokens.*random values"):
        model, info = load(tmp_path, **options)
    torch.manual_seed(0)
    expected, expected_info = type(dense).from_pretrained(tmp_path, **options)
    assert info == expected_info
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert 0.15 < model.lm_head.weight.std() < 0.25
    assert_same_state(model.model.layers, expected.model.layers)
    assert zoo.share_of(model) <= 0.6


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_bin_files(name, tmp_path):
    folder = own_copy(tmp_path, name, "20KB")
    index, weights = folder / "model.safetensors.index.json", {}
    files = {}
    for number, file in enumerate(sorted(folder.glob("*.safetensors"))):
        # Unlike safetensors, a pickle keeps strides.
        part = {key: -x.t().contiguous().t() for key, x in load_file(file).items()}
        torch.save(part, folder / f"{number}.bin")
        weights |= part
        files |= dict.fromkeys(part, f"{number}.bin")
    single = folder / "pytorch_model.bin"
    torch.save(weights, single, _use_new_zipfile_serialization=False)
    assert torch.equal(load(folder).model.norm.weight, -weights[NORM])
    assert torch.equal(load(folder, use_safetensors=False).model.norm.weight, weights[NORM])
    single.unlink()
    edit(index.rename(folder / "pytorch_model.bin.index.json"), weight_map=files)
    assert zoo.share_of(assert_as_in_transformers(folder)) <= 0.6
    with pytest.raises(FileNotFoundError, match="use_safetensors=True"):
        load(folder, use_safetensors=True)


def test_a_bin_file_that_is_not_just_weights(tmp_path):
    folder = own_copy(tmp_path)
    weights, file = load_file(folder / "model.safetensors"), folder / "pytorch_model.bin"
    torch.save(weights | {"arguments": argparse.Namespace()}, file)
    with pytest.raises(ValueError, match=r"more than tensors.*weights_only=False"):
        load(folder, use_safetensors=False)
    model = load(folder, use_safetensors=False, weights_only=False)
    assert torch.equal(model.model.norm.weight, weights[NORM])
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(OSError, match=r"pytorch_model\.bin, which may be cut short"):
        load(folder, use_safetensors=False)


def test_any_type_may_be_in_the_file(tmp_path):
    folder = own_copy(tmp_path)
    file, kinds = folder / "model.safetensors", "float8_e8m0fnu float4_e2m1fn_x2 uint16 complex64"
    edit(folder / "config.json", dtype=None)
    weights = load_file(file)
    for kind in kinds.split():
        weights[f"a.{kind}"] = torch.zeros(8, dtype=torch.uint8).view(getattr(torch, kind))
    weights[NORM] = weights[NORM].to(torch.float8_e4m3fn)
    save_file(weights, file)
    model, info = load(folder, output_loading_info=True)
    assert torch.equal(model.model.norm.weight, weights[NORM].float())
    assert info["unexpected_keys"] == {f"a.{kind}" for kind in kinds.split()}
    packed = torch.zeros(12, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    save_file(weights | {NORM: packed}, file)
    with pytest.raises(ValueError, match=f"'{NORM}'.* its type is F4"):
        load(folder)


def test_renamed_keys_and_settings_for_generate(tmp_path):
    import transformers

    folder = own_copy(tmp_path)
    weights = load_file(file := folder / "model.safetensors")
    save_file({f"old.{key}": x.clone() for key, x in weights.items()}, file)
    settings = transformers.GenerationConfig(num_beams=3)
    model = load(folder, key_mapping={r"^old\.": ""}, generation_config=settings)
    assert torch.equal(model.model.norm.weight, weights[NORM])
    assert model.generation_config == settings


def test_what_cannot_be_served_is_refused_with_the_way_round(tmp_path):
    folder = own_copy(tmp_path)
    for options, message in (
        ({"device_map": "auto"}, "device_map=: .*Pass device="),
        ({"gguf_file": "model.gguf"}, "gguf_file=: .*shard_module"),
        ({"load_in_4bit": True}, "load_in_4bit=: only unquantized"),
        ({"tp_plan": "auto"}, "tp_plan=: .*tensor="),
    ):
        with pytest.raises(ValueError, match=message):
            load(folder, **options if dist.get_rank() else {})
    load(folder, device_map=None, quantization_config=None, low_cpu_mem_usage=False)
    (folder / "model.safetensors").rename(file := folder / "model.Q4.gguf")
    for name in (folder, file):
        with pytest.raises(ValueError, match=r"model\.Q4\.gguf.*GGUF.*shard_module"):
            load(name)
