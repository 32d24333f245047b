"""A model's files come from one commit. The hub is a mock on this machine."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch.distributed as dist
from tests.sharding.helpers import assert_same_state
from tests.transformers import zoo
from tests.transformers.test_commands import here
from tests.transformers.test_loading import edit, load, on_one_rank

from shardplug.errors import MismatchError

pytestmark = pytest.mark.ranks(2)
NAME, OLD, NEW = "some/model", "a" * 40, "b" * 40


class Handler(BaseHTTPRequestHandler):
    """Serves a folder for each commit. `main` is whatever the server's `main()` says just then."""

    def do_GET(self):
        hub, parts = self.server, self.path.partition("?")[0].strip("/").split("/")
        hub.asked.append("/".join(parts))
        if parts[0] == "api":
            if not hub.has_api or parts[1] != "models":
                return self.answer(404)
            found = [] if "tree" in parts else {"id": NAME, "sha": self.commit(parts[5:6])}
            return self.answer(200, json.dumps(found).encode())
        commit, file = self.commit(parts[3:4]), "/".join(parts[4:])
        headers = {"X-Repo-Commit": commit}
        if file in hub.broken:
            return self.answer(hub.status)
        if not (path := hub.folder / commit / file).is_file():
            return self.answer(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
        data = path.read_bytes()
        return self.answer(200, data, headers | {"ETag": hashlib.sha1(data).hexdigest()})

    do_HEAD = do_GET

    def commit(self, revision):
        return self.server.main() if revision in ([], ["main"]) else revision[0]

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def mock_hub(tmp_path, monkeypatch):
    """A hub for this rank alone, with two commits that differ in every file, and an empty cache."""
    import tokenizers
    import transformers
    from huggingface_hub import constants, hf_api

    hub = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    hub.folder, hub.models, hub.broken, hub.has_api = tmp_path, {}, set(), True
    hub.asked, hub.status = [], 403
    for number, commit in enumerate((OLD, NEW), 2):
        model = hub.models[commit] = zoo.build("llama", rms_norm_eps=10.0**-number)
        model.generation_config.num_beams = number
        model.save_pretrained(tmp_path / commit, max_shard_size="20KB")
        words = tokenizers.models.WordLevel({"unknown": 0, "word": number}, "unknown")
        backend = tokenizers.Tokenizer(words)
        if dist.get_rank() == 0:
            tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
            tokenizer.save_pretrained(tmp_path / commit)
    dist.barrier()
    endpoint = f"http://127.0.0.1:{hub.server_port}"
    url = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    for client in (hf_api.api, transformers.utils.hub.hf_api()):
        monkeypatch.setattr(client, "endpoint", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setenv("no_proxy", "*")
    with hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


def moving(after):
    """A `main` that is the old commit for that many requests, and then the new one."""
    commits = iter([OLD] * after)
    return lambda: next(commits, NEW)


def assert_is_commit(model, hub, commit):
    dense = hub.models[commit]
    assert model.config.rms_norm_eps == dense.config.rms_norm_eps
    assert model.generation_config.num_beams == dense.generation_config.num_beams
    assert_same_state(model, dense)


def test_all_files_on_all_ranks_are_of_one_commit(tmp_path, monkeypatch):
    from huggingface_hub import constants

    with mock_hub(tmp_path, monkeypatch) as hub:
        # The first rank sees `main` move just after its look-up. The other is too late.
        hub.main = moving(0 if dist.get_rank() else 1)
        assert_is_commit(load(NAME), hub, OLD)
        with monkeypatch.context() as offline:
            offline.setattr(constants, "HF_HUB_OFFLINE", True)
            assert_is_commit(load(NAME), hub, OLD)
        assert_is_commit(load(NAME), hub, NEW)
        hub.broken = {"adapter_config.json", "model.safetensors", "generation_config.json"}
        assert_is_commit(load(NAME), hub, NEW)  # the cache knows which files there are


def test_ranks_that_ask_for_different_commits_are_refused(tmp_path, monkeypatch):
    with mock_hub(tmp_path, monkeypatch):
        on_one_rank(lambda: edit(tmp_path / NEW / "generation_config.json", num_beams=2))
        with pytest.raises(MismatchError, match="different commits"):
            load(NAME, revision=[OLD, NEW][dist.get_rank()], rms_norm_eps=0.1)


def test_a_mirror_that_serves_only_files(tmp_path, monkeypatch):
    with mock_hub(tmp_path, monkeypatch) as hub:
        hub.has_api, hub.main = False, moving(0 if dist.get_rank() else 3)
        assert_is_commit(load(NAME), hub, OLD)


def test_a_file_that_may_exist_is_not_done_without(tmp_path, monkeypatch):
    with mock_hub(tmp_path, monkeypatch) as hub:
        hub.main = lambda: OLD
        for file in ("adapter_config.json", "generation_config.json"):
            hub.broken = {file}
            with pytest.raises(OSError, match=f"cannot get {file}.*403.*HF_HUB_OFFLINE"):
                load(NAME)


@pytest.mark.parametrize("has_api", [True, False])
def test_the_hub_is_asked_for_the_commit_once(has_api, tmp_path, monkeypatch):
    with mock_hub(tmp_path, monkeypatch) as hub:
        hub.main, hub.has_api = lambda: OLD, has_api
        load(NAME)
        assert sum(path.startswith("api") for path in hub.asked) == (dist.get_rank() == 0)
        hub.asked.clear()
        load(NAME)
        assert [path for path in hub.asked if OLD in path] == []  # the cache has all of that
        assert len(hub.asked) == (0 if dist.get_rank() else 1 if has_api else 3)


@pytest.mark.parametrize(
    ("status", "kind"), [(401, PermissionError), (403, PermissionError), (400, OSError)]
)
def test_a_refusal_is_not_a_missing_file(status, kind, tmp_path, monkeypatch):
    with mock_hub(tmp_path, monkeypatch) as hub:
        hub.main, hub.status = lambda: OLD, status
        for file in ("config.json", "model.safetensors"):
            hub.broken = {file}
            with pytest.raises(kind, match=f"cannot get {file}.*answered {status}") as caught:
                load(NAME)
            assert not isinstance(caught.value, FileNotFoundError)


def test_generate_takes_the_tokenizer_from_the_commit_of_the_weights(tmp_path, monkeypatch):
    from shardplug_transformers import _generate

    def run(arguments):
        job = Path(arguments[-1])
        _generate.main(job)
        return 0

    prompts, encode = [], _generate._encode
    monkeypatch.setattr(_generate, "_encode", lambda *a: prompts.append(encode(*a)) or prompts[-1])
    monkeypatch.setattr("shardplug.cli.main", run)  # these ranks stand in for new ones
    with mock_hub(tmp_path, monkeypatch) as hub:
        hub.main = moving(1)
        status, _, error = here(
            "generate", NAME, "-n", 2, "--prompt", "word", "--max-new-tokens", 1
        )
    assert status == 0, error
    assert prompts[0][1]["input_ids"].tolist() == [[2]]
    assert [path.name for path in tmp_path.glob("cache/*/snapshots/*")] == [OLD]
