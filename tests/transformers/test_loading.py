"""from_pretrained, on folders that the tests write."""

import json
import os
import shutil
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from tests.sharding.helpers import assert_close, assert_same_state
from tests.transformers import zoo

import shardplug
import shardplug_transformers
from shardplug.errors import MismatchError, WaitWarning

pytestmark = pytest.mark.ranks(2)


def on_one_rank(action):
    dist.barrier()
    if dist.get_rank() == 0:
        action()
    dist.barrier()


def saved(name, folder, shard_size="1GB", **options):
    dense = zoo.build(name, **options)
    dense.save_pretrained(folder, max_shard_size=shard_size, is_main_process=dist.get_rank() == 0)
    dist.barrier()
    return dense


def load(*args, **options):
    return shardplug_transformers.from_pretrained(*args, progress=False, **options)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5", "bert", "vit", "mixtral"])
def test_it_equals_the_saved_model(name, tmp_path):
    dense = saved(name, tmp_path, "20KB" if name in ("llama", "mixtral") else "1GB")
    model = load(tmp_path)
    assert type(model) is type(dense)
    assert len(list(model.parameters())) == len(list(dense.parameters()))  # ties hold
    assert zoo.share_of(model) <= 0.6
    assert_same_state(model, dense)
    zoo.assert_trains_alike(model, dense)


@pytest.mark.parametrize("name", ["phi3", "mixtral"])
def test_a_rank_reads_only_what_it_keeps(name, tmp_path, monkeypatch):
    saved(name, tmp_path)
    sizes, read = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: sizes.append(read(*args)) or sizes[-1])
    monkeypatch.setattr("shardplug_transformers._stored._BUFFER_BYTES", 300)
    model = load(tmp_path)
    assert sum(sizes) == sum(
        getattr(x, "local_tensor", x.detach)().nbytes for x in model.parameters()
    )
    assert_same_state(model, type(model).from_pretrained(tmp_path))


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_save_pretrained_writes_whole_tensors(name, tmp_path):
    dense = zoo.build(name)
    zoo.sharded_copy(dense).save_pretrained(tmp_path)
    again = type(dense).from_pretrained(tmp_path)
    assert_same_state(again, dense)
    assert len(list(again.parameters())) == len(list(dense.parameters()))


@pytest.mark.parametrize("adapter", [False, True])
def test_waiting_for_the_rank_that_writes_is_no_mistake(adapter, tmp_path, monkeypatch):
    import peft

    model = zoo.sharded_copy(zoo.build("llama"))
    if adapter:  # its copy of that layer is sharded
        model = peft.get_peft_model(model, peft.LoraConfig(modules_to_save=["up_proj"]))
    config = type(model.active_peft_config if adapter else model.config)
    write, waits = config.save_pretrained, shardplug.group_of().health
    agreeing = shardplug.Group.agreeing

    def impatient(*args, **kwargs):  # from here on, any wait is a long one
        monkeypatch.setattr("shardplug._collectives.health._LONG_WAIT", 0)
        return agreeing(*args, **kwargs)

    monkeypatch.setattr(shardplug.Group, "agreeing", impatient)
    monkeypatch.setattr(config, "save_pretrained", lambda *a, **k: (time.sleep(1), write(*a, **k)))
    with warnings.catch_warnings(record=True, action="always") as seen:
        model.save_pretrained(tmp_path)
    assert not [each for each in seen if each.category is WaitWarning]
    assert dist.get_rank() == 0 or waits._warned == waits.turn  # it did wait long


def test_a_conversion_that_needs_whole_tensors(tmp_path, monkeypatch):
    from transformers.core_model_loading import Concatenate

    dense, convert = saved("mixtral", tmp_path), Concatenate.convert

    def with_arithmetic(*args, **kwargs):
        return {key: x * 1 for key, x in convert(*args, **kwargs).items()}

    monkeypatch.setattr(Concatenate, "convert", with_arithmetic)
    assert_same_state(load(tmp_path), dense)


def test_another_dtype_class_and_head(tmp_path):
    import transformers

    dense = saved("bert", tmp_path)
    with pytest.warns(UserWarning, match="lacks 'bert.pooler.dense.weight' and 3 more"):
        model = load(
            tmp_path, transformers.AutoModelForSequenceClassification, dtype="float64", num_labels=3
        )
    assert model.classifier.weight.shape == (3, 24)
    assert model.classifier.weight.std() > 0.05
    ids = torch.tensor([[4, 5, 6]])
    assert_close(model.bert(ids)[0], dense.double().bert(ids)[0])
    with pytest.raises(TypeError, match="has no setting 'num_lables'"):
        load(tmp_path, num_lables=3)


def test_different_weights_in_the_file_are_not_tied(tmp_path):
    dense = saved("llama", tmp_path, tie_word_embeddings=False)
    on_one_rank(lambda: edit(tmp_path / "config.json", tie_word_embeddings=True))
    assert_same_state(load(tmp_path), dense)


@pytest.mark.parametrize("differ", [False, True])
def test_stored_twins_are_compared_to_the_last_value(differ, tmp_path, monkeypatch):
    monkeypatch.setattr("shardplug_transformers._stored._BUFFER_BYTES", 1000)
    dense = zoo.build("llama", tie_word_embeddings=False)
    dense.lm_head.weight.data.copy_(dense.model.embed_tokens.weight)[-1, -1] += differ
    dense.save_pretrained(tmp_path)
    on_one_rank(lambda: edit(tmp_path / "config.json", tie_word_embeddings=True))
    model = load(tmp_path)
    assert (model.lm_head.weight is not model.model.embed_tokens.weight) == differ
    assert_same_state(model, dense)


def test_an_old_model_keeps_its_generation_settings_in_its_config(tmp_path):
    dense = saved("llama", tmp_path)
    on_one_rank((tmp_path / "generation_config.json").unlink)
    on_one_rank(lambda: edit(tmp_path / "config.json", num_beams=3))
    expected = type(dense).from_pretrained(tmp_path).generation_config
    assert expected.num_beams == 3
    assert load(tmp_path).generation_config == expected


def test_a_subfolder_has_its_own_weights_and_settings(tmp_path):
    saved("gpt2", tmp_path)
    dense = saved("llama", tmp_path / "runs/best", "20KB")
    on_one_rank(lambda: edit(tmp_path / "runs/best/generation_config.json", num_beams=3))
    model = load(tmp_path, subfolder="runs/best")
    assert_same_state(model, dense)
    assert model.generation_config.num_beams == 3
    with pytest.raises(FileNotFoundError, match=r"has no worst/config\.json"):
        load(tmp_path, subfolder="worst")


@pytest.mark.filterwarnings("error")
def test_the_hubs_options_are_passed_on(tmp_path, monkeypatch):
    import huggingface_hub as hub

    cached, commit = tmp_path / "models--some--model", "a" * 40
    dense = saved("llama", cached / "snapshots" / commit / "best", "20KB")
    on_one_rank((cached / "refs").mkdir)
    on_one_rank(lambda: (cached / "refs/v2").write_text(commit))
    download, downloads, probes = hub.hf_hub_download, [], []

    def from_the_cache(*args, **options):
        downloads.append(options)
        return download(*args, **options | {"force_download": False, "local_files_only": True})

    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(hub, "hf_hub_download", from_the_cache)
    monkeypatch.setattr(hub, "get_hf_file_metadata", lambda url, token: probes.append(token))
    common = {"cache_dir": tmp_path, "revision": "v2", "token": "made-up"}
    for options in common | {"local_files_only": True}, common | {"force_download": True}, common:
        assert not probes
        downloads.clear()
        assert_same_state(load("some/model", subfolder="best", proxies={}, **options), dense)
        assert all(each.items() >= options.items() for each in downloads)
    assert set(probes) == {"made-up"}
    with pytest.raises(FileNotFoundError, match="not in the cache, and local_files_only is set"):
        load("some/model", cache_dir=tmp_path, local_files_only=True)


def test_other_keywords_of_transformers(tmp_path):
    dense = saved("llama", tmp_path)
    usual = {"trust_remote_code": True, "use_safetensors": True, "low_cpu_mem_usage": True}
    assert_same_state(load(tmp_path, torch_dtype="auto", **usual), dense)
    assert load(tmp_path, torch_dtype="float64").dtype is torch.float64
    on_one_rank(lambda: edit(tmp_path / "config.json", auto_map={"AutoModel": "own.Model"}))
    assert_same_state(load(tmp_path, trust_remote_code=False), dense)
    with pytest.raises(ValueError, match="has code of its own"):
        load(tmp_path, trust_remote_code=True)


def test_ranks_may_have_their_own_folders_but_not_their_own_settings(tmp_path):
    dense, rank = saved("llama", tmp_path / "saved"), dist.get_rank()
    own = shutil.copytree(tmp_path / "saved", tmp_path / str(rank))
    assert_same_state(load(own), dense)
    with pytest.raises(MismatchError, match="'rms_norm_eps' in the config"):
        load(own, rms_norm_eps=0.5 + rank)
    edit(own / "generation_config.json", num_beams=1 + rank)
    with pytest.raises(MismatchError, match="'num_beams' in the generation config"):
        load(own)


def test_a_bad_file_is_named(tmp_path):
    saved("llama", tmp_path, "20KB")
    first, second, *_ = sorted(tmp_path.glob("*.safetensors"))
    config, content = tmp_path / "config.json", second.read_bytes()
    for damage, kind, message in (
        (lambda: edit(config, num_hidden_layers=3), ValueError, "index.json lacks 'model.layers.2"),
        (lambda: edit(config, intermediate_size=9), ValueError, r"\.safetensors gives .* asks for"),
        (lambda: second.write_bytes(first.read_bytes()), ValueError, f"{second.name} lacks"),
        (lambda: second.write_bytes(content[:-1]), OSError, f"{second.name}, which may be cut"),
        (second.unlink, FileNotFoundError, f"cannot find {second.name}"),
        (lambda: config.write_text("{"), ValueError, "cannot use .*config.json"),
    ):
        on_one_rank(damage)
        with pytest.raises(kind, match=message):
            load(tmp_path)


def test_a_file_that_one_rank_lacks_raises_on_all(tmp_path):
    saved("llama", tmp_path)
    with pytest.raises((OSError, RuntimeError), match=r"no folder or hub model named .*absent"):
        load(tmp_path / "absent" if dist.get_rank() else tmp_path)


@pytest.mark.parametrize("name", ["llama", "bert"])
@pytest.mark.parametrize("options", [{}, {"data": 2, "fully_shard": True}])
def test_a_model_from_the_meta_device_needs_only_a_checkpoint(tmp_path, name, options):
    dense = zoo.build(name)
    shardplug.save(dense.state_dict(), tmp_path / "saved")
    with torch.device("meta"):
        model = zoo.build(name)
    shardplug.parallelize(model, **options)
    shardplug.load(model.state_dict(), tmp_path / "saved")
    zoo.assert_trains_alike(model, dense)
