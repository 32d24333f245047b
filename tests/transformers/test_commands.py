"""`shardplug plan` and `shardplug generate`. Nothing here reaches the network."""

import contextlib
import io
import json
import os
import socket
import subprocess
import sys
import time

import pytest
import torch
from tests.transformers import zoo

from shardplug.cli import main
from shardplug_transformers import _files

LARGE = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 2,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "dtype": "bfloat16",
}


def here(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main(list(map(str, arguments)))
    return status, out.getvalue(), err.getvalue()


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    env = os.environ | {"HF_HUB_OFFLINE": "1"}
    return subprocess.run(command, capture_output=True, text=True, timeout=240, env=env)


@pytest.mark.ranks(2)
def test_plan(tmp_path):
    config = tmp_path / f"{torch.distributed.get_rank()}.json"
    config.write_text(json.dumps(LARGE))
    found = json.loads(here("plan", config, "-n", 8, "--json")[1])
    entries = {entry["name"]: entry for entry in found["parameters"]}
    down = entries["model.layers.1.mlp.down_proj.weight"]
    assert (down["dim"], down["sizes"]) == (1, [3584] * 8)
    assert entries["model.norm.weight"]["note"] == "a vector"
    assert max(found["bytes_per_rank"]) < 0.126 * found["bytes"]
    assert "rank 2: 2.5" in here("plan", config, "-n", 3)[1]

    status, out, err = here("plan", config, "-n", 2, "--memory-per-rank", "1GB")
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert "2.813 GB too much" in err
    assert "So would 8 ranks" in err


@pytest.mark.parametrize("command", [["plan"], ["generate", "--prompt", "a"]])
def test_an_unknown_model_is_one_line(command):
    done = python("-m", "shardplug", *command, "nobody/no-such-model", "-n", 2)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "'nobody/no-such-model'" in done.stderr


def test_a_hub_that_is_out_of_reach_is_not_waited_for(tmp_path, monkeypatch):
    from huggingface_hub import constants

    repository, commit = tmp_path / "models--some--model", "a" * 40
    snapshot = repository / "snapshots" / commit
    snapshot.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    (snapshot / _files.INDEX).write_text('{"weight_map": {"x": "1.safetensors"}}')
    (snapshot / "1.safetensors").touch()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # it never listens, so connections are refused
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        url = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("it waited to try again"))
        with pytest.raises(FileNotFoundError, match=r"the network \(.*refused"):
            _files.ModelFiles("some/model").config()
        assert _files.ModelFiles("some/model").weights() == {snapshot / "1.safetensors": {"x"}}


def test_discovery_does_not_import_transformers():
    code = (
        "import sys, shardplug, shardplug.cli as c;"
        "c.main(['list-ops']); c.main(['list-sharders']);"
        "import shardplug_transformers, torch; shardplug.parallelize(torch.nn.Linear(2, 2));"
        "heavy = {'transformers', 'huggingface_hub', 'accelerate', 'peft', 'trl'};"
        "sys.exit(bool(heavy & sys.modules.keys()))"
    )
    done = python("-c", code)
    assert done.returncode == 0
    assert "shardplug-transformers" in done.stdout or "Hugging Face" in done.stdout


@pytest.mark.ranks(2, timeout=300)
@pytest.mark.parametrize("flags", [[], ["--compile"]])
def test_generate_uses_the_chat_template(tmp_path, flags):
    import tokenizers
    import transformers

    if torch.distributed.get_rank():
        return
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(zoo.VOCABULARY)}, "w0")
    backend = tokenizers.Tokenizer(words)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    tokenizer.chat_template = "w7 {{ messages[0].content }} w8"
    tokenizer.save_pretrained(tmp_path)
    dense = zoo.build("llama", eos_token_id=None)
    dense.config.architectures = [type(dense).__name__]
    dense.config.save_pretrained(tmp_path)
    from safetensors.torch import save_model

    save_model(dense, tmp_path / "model.safetensors")
    expected = dense.generate(torch.tensor([[7, 4, 5, 8]]), max_new_tokens=5)[0, 4:]
    options = "--prompt", "w4 w5", "--max-new-tokens", 5
    done = python("-m", "shardplug", "generate", tmp_path, "-n", 2, *options, *flags)
    assert done.stdout.strip() == tokenizer.decode(expected), done.stderr
    assert (done.returncode, done.stderr[:9]) == (0, "5 tokens,")
