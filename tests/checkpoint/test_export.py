"""`shardplug export`, progress, and the examples in the docs."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from tests.checkpoint.helpers import flip, on_first_rank, same, shard_files
from tests.checkpoint.test_format import VERSION_1, WEIGHT
from tests.sharding.helpers import chunks

import shardplug
from shardplug.cli import main
from shardplug_checkpoint import _export, _team


def export(*arguments):
    return main(["export", *map(str, arguments)])


def test_the_model_is_exported_whole_with_no_ranks(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(_export, "_STEP", 8)
    assert export(VERSION_1, tmp_path / "out.safetensors") == 0
    assert "6 tensors from 'model'" in capsys.readouterr().out
    exported = load_file(tmp_path / "out.safetensors")
    torch.testing.assert_close(exported, shardplug.load({}, VERSION_1)["model"], rtol=0, atol=0)
    assert same(exported["tied"], WEIGHT)
    assert not dist.is_initialized()


@pytest.mark.parametrize(
    ("options", "names"),
    [([], ["a.b.w", "ab.0"]), (["--key", "a"], ["b.w"]), (["--key", "a.b"], ["w"])],
)
def test_choosing_what_to_export(options, names, tmp_path):
    shardplug.save({"a": {"b": {"w": WEIGHT}}, "ab": [WEIGHT + 1], "step": 1}, tmp_path)
    assert export(tmp_path, tmp_path / "new" / "folder", *options) == 0
    assert sorted(load_file(tmp_path / "new/folder/model.safetensors")) == names


def test_every_dtype_that_safetensors_has_is_exported(tmp_path):
    data = torch.arange(48, dtype=torch.uint8).view(3, 16) % 2
    tensors = {str(dtype): data.clone().view(dtype) for dtype in safetensors.torch._SIZE}
    shardplug.save(tensors, tmp_path)
    assert export(tmp_path, tmp_path) == 0
    exported = load_file(tmp_path / "model.safetensors")
    for name, x in tensors.items():
        assert (exported[name].dtype, exported[name].shape) == (x.dtype, x.shape)
        assert torch.equal(exported[name].view(torch.uint8), data)


def test_a_failed_export_says_why_and_leaves_the_old_file(tmp_path, capsys):
    damaged = shutil.copytree(VERSION_1, tmp_path / "damaged")
    own = shard_files(damaged)[0]
    flip(own, -1)
    out = tmp_path / "out.safetensors"
    out.write_text("old")
    for arguments, message in [
        ([damaged, out], f"{own.name} is damaged"),
        ([damaged, own], "own file"),
        ([tmp_path, out], "no checkpoint"),
        ([VERSION_1, out, "--key", "modle"], "some under ['model', 'wide']"),
        ([VERSION_1, out, "--key", ""], "'wide' is torch.complex128"),
    ]:
        assert export(*arguments) == 1
        assert message in capsys.readouterr().err
    assert sorted(os.listdir(tmp_path)) == ["damaged", "out.safetensors"]
    assert out.read_text() == "old"


def test_a_save_need_not_wait_for_an_export(tmp_path, monkeypatch):
    def steps_after_a_save(*arguments):
        shardplug.save({"x": WEIGHT + 1}, tmp_path)
        return steps(*arguments)

    steps = _export._steps
    shardplug.save({"x": WEIGHT}, tmp_path)
    monkeypatch.setenv("SHARDPLUG_TIMEOUT", "1")
    monkeypatch.setattr(_export, "_steps", steps_after_a_save)
    assert export(tmp_path, tmp_path) == 0
    assert same(load_file(tmp_path / "model.safetensors")["x"], WEIGHT)


@pytest.mark.ranks(1)
def test_from_pretrained_reads_an_export(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 11, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    model, ids = transformers.LlamaForCausalLM(config), torch.tensor([[1, 2, 3]])
    expected = model(ids).logits
    shardplug.shard_module(model, shardplug.ShardingPlan({"lm_head.weight": chunks()}))
    shardplug.save({"model": model, "step": 1}, tmp_path / "checkpoint")
    config.save_pretrained(tmp_path / "out")
    on_first_rank(lambda: export(tmp_path / "checkpoint", tmp_path / "out"))
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(again(ids).logits, expected)
    assert again.lm_head.weight is again.model.embed_tokens.weight


@pytest.mark.parametrize("terminal", [False, True])
def test_only_long_work_shows_progress(terminal, tmp_path, monkeypatch, capsys):
    def work():
        shardplug.save({"a": torch.ones(1), "b": torch.ones(3)}, tmp_path)
        shardplug.load({}, tmp_path)
        export(tmp_path, tmp_path)
        return capsys.readouterr().err

    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    assert work() == ""
    monkeypatch.setattr(_team, "_ROUND", 0)
    monkeypatch.setattr(_team, "_QUIET", 0)
    shown = work()
    for verb in ("saving", "checking", "loading", "exporting"):
        shares = re.findall(rf"{verb} {tmp_path}: (\d+)%", shown)
        assert (shares[0], shares[-1]) == ("25", "100")


@pytest.mark.ranks(2)
def test_the_examples_in_the_docs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, names = (Path(__file__).parents[2] / "docs" / "checkpoints.md").read_text(), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert names["state"]["step"] == 1
    assert same(names["model"].weight, names["dense"].weight)
