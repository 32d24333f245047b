"""`shardplug plan --batch --length`. The oracle is what torch's allocator does on real ranks."""

import gc
import itertools
import json

import pytest
import torch
from tests.transformers.test_commands import LARGE, here

import shardplug

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 96,
    "intermediate_size": 256,
    "num_hidden_layers": 7,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "vocab_size": 501,
}
WINDOWED = LLAMA | {
    "architectures": ["MistralForCausalLM"],
    "model_type": "mistral",
    "sliding_window": 8,
}
MIXTURE = LLAMA | {
    "architectures": ["MixtralForCausalLM"],
    "model_type": "mixtral",
    "num_hidden_layers": 4,
    "num_local_experts": 4,
}
CASES = {
    "uneven heads": (LLAMA, "--batch 4 --train"),
    "uneven batch": (LLAMA, "--batch 3 --train --data 2 --tensor 2 --fully-shard"),
    "buckets": (LLAMA, "--batch 4 --train --data 4"),
    "tokens": (LLAMA, "--batch 4 --train --context 2 --sequence-parallel"),
    "experts": (MIXTURE, "--batch 8 --train --data 4 --expert-parallel"),
    "checkpoints": (LLAMA, "--batch 4 --train --data 2 --fully-shard --activation-checkpointing"),
    "autocast": (
        LLAMA,
        "--batch 4 --train --data 4 --autocast bfloat16 --activation-checkpointing",
    ),
    "generation": (LLAMA, "--batch 8 --data 2"),
    "an idle rank": (LLAMA, "--batch 3 --data 4"),
    "a sliding window": (WINDOWED, "--batch 8 --data 4"),
}


@pytest.fixture
def plan(tmp_path, no_world):
    def run(config, options):
        (path := tmp_path / "config.json").write_text(json.dumps(config))
        status, out, err = here("plan", path, *options.split())
        return json.loads(out) if "--json" in options else (status, out, err)

    return run


@pytest.fixture(params=CASES)
def predicted(request, tmp_path):
    config, options = CASES[request.param]
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    options = f"-n 4 --length 64 --device cuda --json {options}"  # which counts only tensors
    return json.loads(here("plan", path, *options.split())[1])


class Traffic(shardplug.Observer):
    sent = 0

    def collective(self, group, kind, nbytes):
        peers = group.size - 1
        shares = {"all_reduce": 2 * peers / group.size, "reduce_scatter": peers / group.size}
        self.sent += nbytes * (shares | {"all_gather": peers}).get(kind, 1)


@pytest.mark.ranks(4, timeout=300)
def test_each_rank_uses_what_was_predicted(predicted):
    import transformers

    config = transformers.AutoConfig.from_pretrained(predicted["model"])
    model = transformers.AutoModelForCausalLM.from_config(config)
    shardplug.parallelize(model, **predicted["parallelize"])
    ids = torch.randint(3, 501, (predicted["batch"], predicted["length"]))
    if predicted["activation_checkpointing"]:
        model.activation_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    gc.collect()  # or the profile may count the freeing of an earlier test's tensors
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        for _ in range(2 if predicted["train"] else 0):
            with Traffic() as traffic:
                with torch.autocast("cpu", torch.bfloat16, enabled=bool(predicted["autocast"])):
                    loss = model(ids, labels=ids, use_cache=False).loss
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        if not predicted["train"]:
            model.eval().generate(ids[:, 1:], max_new_tokens=2, pad_token_id=0)
    events = [x for x in profile.profiler.kineto_results.events() if x.name() == "[memory]"]
    changes = (x.nbytes() for x in sorted(events, key=lambda x: x.start_ns()))
    weights = sum(getattr(x, "local_tensor", x.detach)().nbytes for x in model.parameters())
    peak, rank = weights + max(itertools.accumulate(changes)), torch.distributed.get_rank()

    assert predicted["peak_bytes_per_rank"][rank] == pytest.approx(peak, rel=0.1)
    assert predicted["bytes_per_rank"][rank] == pytest.approx(weights, rel=0.05)
    if predicted["train"]:
        assert predicted["sent_bytes_per_rank"][rank] == pytest.approx(traffic.sent, rel=0.1)


def test_the_parts_of_a_large_model(plan):
    config, options = LARGE | {"num_hidden_layers": 12}, "-n 8 --batch 4 --length 1024 --json"
    serving = plan(config, options)
    assert serving["call"] == "shardplug.parallelize(model, tensor=8)"
    parts, share = serving["parts_per_rank"][7], serving["bytes_per_rank"][7]
    assert parts["weights"] == share
    assert parts["gradients"] == parts["optimizer"] == 0
    # Keys and values, in each layer, for one head of 128 features in bfloat16.
    assert parts["kv_cache"] == pytest.approx(2 * 12 * 4 * 1024 * 128 * 2, rel=0.05)

    parts = plan(config, f"{options} --train --data 4 --fully-shard")["parts_per_rank"][7]
    assert parts["weights"] == pytest.approx(share, rel=0.01)
    assert parts["gradients"] == pytest.approx(share, rel=0.01)
    assert parts["optimizer"] == pytest.approx(2 * share, rel=0.01)
    assert parts["kv_cache"] == 0


def test_more_tokens_and_ranks_than_are_computed(plan):
    def cache(batch):
        found = plan(LLAMA, f"-n 3 --batch {batch} --length 2048 --json")
        return found["parts_per_rank"][0]["kv_cache"]

    assert cache(4096) == pytest.approx(1024 * cache(4), rel=0.01)
    found = plan(LLAMA, "-n 5000 --batch 5000 --length 8 --data 5000 --json")
    assert found["bytes_per_rank"] == [found["bytes"]] * 5000


@pytest.mark.parametrize("train", [False, True])
def test_the_search_finds_what_trying_everything_does(train, tmp_path, no_world):
    from shardplug_transformers import _build, _files
    from shardplug_transformers._memory.search import Search, Trials
    from shardplug_transformers._memory.trial import Workload

    (path := tmp_path / "config.json").write_text(json.dumps(LLAMA | {"num_key_value_heads": 2}))
    model = _build.build(_build.read_config(_files.ModelFiles(str(path))), None, torch.float32)
    trials, work = Trials(model), Workload(2, 32, train)
    search, results = Search(trials, work, [1] * 4, {}), {}
    for candidate in search.candidates():
        for each in {candidate, candidate._replace(sequence_parallel=False)}:
            usages = trials.all_ranks(work, each)
            results[each] = max(x.peak for x in usages), usages[0].sent
            assert search.least_peak(each) <= results[each][0], each
            assert search.least_sent(each) <= results[each][1], each
    for limit, _ in results.values():
        peak, sent = results[Search(trials, work, [limit] * 4, {}).best()]
        assert peak <= limit
        assert sent <= 1.02 * min(sent for peak, sent in results.values() if peak <= limit)


def test_what_it_says_would_fit_does(plan):
    options = "-n 2 --batch 8 --length 64 --train --device cuda"
    roomy = plan(LLAMA, f"{options} --memory-per-rank 1GB")[1]
    assert roomy.endswith("\nshardplug.parallelize(model, data=2)\n")

    found = plan(LLAMA, f"{options} --memory-per-rank 16MB --json")
    peak = max(found["peak_bytes_per_rank"])
    assert found["shortfall_bytes"] == peak - 16_000_000 > 0
    assert f"A limit of {peak} bytes would fit" in found["error"]
    assert plan(LLAMA, f"{options} --memory-per-rank {peak} --json")["call"] == found["call"]
    assert "So would --batch 4 --length 64" in found["error"]
    assert "So would 4 ranks of 16 MB" in found["error"]
    for change in ("--batch 4", "-n 4"):
        assert plan(LLAMA, f"{options} --memory-per-rank 16MB {change}")[0] == 0


def test_a_cpu_ranks_limit_covers_what_malloc_keeps(plan, monkeypatch):
    monkeypatch.delenv("MALLOC_MMAP_THRESHOLD_", raising=False)
    options = "-n 1 --batch 8 --length 64 --train"
    (tensors,) = plan(LLAMA, f"{options} --device cuda --json")["peak_bytes_per_rank"]
    found = plan(LLAMA, f"{options} --json")
    kept = found["parts_per_rank"][0]["allocator"]
    assert found["peak_bytes_per_rank"] == [tensors + kept]
    assert plan(LLAMA, f"{options} --memory {tensors} --json")["shortfall_bytes"] == kept > 0
    assert "MALLOC_MMAP_THRESHOLD_=65536" in plan(LLAMA, options)[1]

    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "0")  # every block is mapped by itself
    assert plan(LLAMA, f"{options} --json")["peak_bytes_per_rank"] == [tensors]


@pytest.mark.parametrize("options", ["", "--train"])
def test_a_length_beyond_a_table_of_positions_is_refused(plan, options):
    config = {"model_type": "gpt2", "n_layer": 1, "n_positions": 32}
    assert plan(config, f"-n 2 --batch 2 --length 32 {options}")[0] == 0
    assert "has 32 positions" in plan(config, f"-n 2 --batch 2 --length 33 {options}")[2]


def test_each_rank_has_its_own_limit(plan):
    options = "-n 2 --batch 3 --length 64 --data 2 --no-fully-shard --json"
    first, second = plan(LLAMA, options)["peak_bytes_per_rank"]
    assert "error" not in plan(LLAMA, f"{options} --memory-per-rank {first},{second}")
    found = plan(LLAMA, f"{options} --memory-per-rank {second},{first}")
    assert found["shortfall_bytes"] == first - second > 0
    assert f"--memory-per-rank {first},{first} would fit" in found["error"]
    assert "rank 1 needs" in plan(LLAMA, f"{options} --memory {first},{second - 1}")["error"]


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ("--train", "also needs --batch and --length"),
        ("--batch 2", "also needs --length"),
        ("--data 2", "--data is for predicting"),
        ("--memory-per-rank 1GB,1GB", "has 2 sizes, but -n is 4"),
        ("--batch 2 --length 8 --data 3", "--data 3 does not suit -n 4"),
        ("--batch 2 --length 8 --tensor 8 --memory 1GB", "--tensor 8 does not suit -n 4"),
        ("--batch 2 --length 8 --expert-parallel", "found no experts"),
        ("--batch 2 --length 8 --expert-parallel --memory 1GB", "found no experts"),
        ("--batch 1000000 --length 1000000", "The most is"),
        ("--batch 2 --length 8 --autocast bfloat16", "--autocast is for a training step"),
        ("--batch 2 --length 8 --train --quantize int8", "cannot be trained"),
    ],
)
def test_a_mistake_is_one_line(plan, options, text):
    plugins = set(shardplug.op_table().plugins)
    status, out, err = plan(LLAMA, f"-n 4 {options}")
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert text in err
    assert not torch.distributed.is_initialized()
    assert set(shardplug.op_table().plugins) == plugins


@pytest.mark.parametrize("sizes", ["24,16GB", "1,500MB"])
def test_a_list_with_a_unit_on_only_some_sizes_is_refused(sizes, capsys):
    with pytest.raises(SystemExit):
        shardplug.cli.main(["plan", "any", "-n", "2", "--memory-per-rank", sizes])
    assert "each needs a unit" in capsys.readouterr().err


def test_a_model_that_takes_no_tokens_is_refused(plan):
    config = {"architectures": ["ViTModel"], "model_type": "vit", "num_hidden_layers": 1}
    assert "takes pixel_values" in plan(config, "-n 2 --batch 2 --length 8")[2]


@pytest.mark.ranks(1, timeout=120)
def test_it_works_inside_a_job_and_on_quantized_weights(tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps(LARGE))
    options = "--batch", 1, "--length", 16, "--quantize", "int4", "--json"
    found = json.loads(here("plan", path, "-n", 2, *options)[1])
    assert found["bytes"] / 2 < found["peak_bytes_per_rank"][0] < 0.51 * found["bytes"]
