"""PEFT's adapters on sharded models, beside the same steps on the dense model."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from tests.sharding.helpers import assert_close, sharded_names
from tests.transformers import zoo
from tests.transformers.test_commands import here
from tests.transformers.test_hub import NAME, NEW, OLD, mock_hub
from tests.transformers.test_loading import edit, load, on_one_rank, saved

import shardplug

pytestmark = [
    pytest.mark.ranks(2),
    pytest.mark.filterwarnings("ignore::UserWarning:peft"),
    pytest.mark.filterwarnings("ignore:merging has untied"),
]
WEIGHTS = "adapter_model.safetensors"
LAYERS = ["q_proj", "o_proj", "down_proj"]

#: By name: PEFT's class of config, and its settings.
ADAPTERS = {
    "lora": ("Lora", {"target_modules": LAYERS, "r": 3}),
    "dora": ("Lora", {"target_modules": LAYERS, "use_dora": True}),
    "embeddings": ("Lora", {"target_modules": ["embed_tokens", "lm_head"]}),
    "modules_to_save": (
        "Lora",
        {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "up_proj"]},
    ),
    "tied": (
        "Lora",
        {
            "target_modules": ["v_proj"],
            "modules_to_save": ["embed_tokens"],
            "ensure_weight_tying": True,
        },
    ),
    "tokens": ("Lora", {"target_modules": ["v_proj"], "trainable_token_indices": [3, 40]}),
    "ia3": ("IA3", {}),
    "prompt": ("PromptTuning", {"num_virtual_tokens": 3}),
    "prefix": ("PrefixTuning", {"num_virtual_tokens": 3}),
}
SPLITS = {
    "plan": lambda model: shardplug.shard_module(model, shardplug.auto_plan(model)),
    "mesh": lambda model: shardplug.parallelize(model, data=2, tensor=2),
    "data": lambda model: shardplug.parallelize(model, data=2),
    "fully": lambda model: shardplug.parallelize(model, data=2, fully_shard=True),
}


def config_of(kind, **changes):
    import peft

    name, settings = ADAPTERS[kind]
    return getattr(peft, f"{name}Config")(
        task_type="CAUSAL_LM", **copy.deepcopy(settings) | changes
    )


def adapted(model, kind, **changes):
    import peft

    torch.manual_seed(5)
    return peft.get_peft_model(model, config_of(kind, **changes))


def train(model):
    """Two steps, since the first leaves LoRA's first matrix as it was."""
    torch.manual_seed(6)
    optimizer = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], lr=0.1)
    for _ in range(2):
        model(**zoo.batch_for(model)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def assert_same_logits(model, dense):
    ids = torch.arange(3, 45, 3).view(2, 7)
    assert_close(model(input_ids=ids).logits, dense(input_ids=ids).logits)


def assert_same_files(folder, expected):
    torch.testing.assert_close(
        load_file(folder / WEIGHTS), load_file(expected / WEIGHTS), rtol=1e-4, atol=1e-5
    )
    ours, theirs = (json.loads((f / "adapter_config.json").read_text()) for f in (folder, expected))
    for settings in (ours, theirs):  # PEFT lists a set, whose order differs between processes
        settings.update({k: sorted(v) for k, v in settings.items() if isinstance(v, list)})
    assert ours == theirs


@pytest.mark.parametrize(
    ("kind", "when", "split"),
    [
        *((kind, when, "plan") for kind in ADAPTERS for when in ("before", "after")),
        *((kind, "before", "fully") for kind in ("dora", "embeddings", "prefix")),
        *((kind, "after", "fully") for kind in ("modules_to_save", "tokens")),
        ("lora", "after", "data"),
    ],
)
def test_an_adapter_trains_saves_loads_and_merges(kind, when, split, tmp_path):
    import peft

    base, shard = zoo.build("llama"), SPLITS[split]
    dense = train(adapted(copy.deepcopy(base), kind))
    model = copy.deepcopy(base)
    model = train(shard(adapted(model, kind)) if when == "before" else adapted(shard(model), kind))
    on_one_rank(lambda: dense.save_pretrained(tmp_path / "dense"))
    model.save_pretrained(tmp_path / "ours")
    assert_same_files(tmp_path / "ours", tmp_path / "dense")

    again = peft.PeftModel.from_pretrained(shard(base), tmp_path / "ours")
    assert_same_logits(again, dense)
    for each in (model, dense):
        each.load_adapter(tmp_path / "dense", "second")
        each.set_adapter("second")
    assert_same_logits(model, dense)
    if kind not in ("prompt", "prefix"):
        merged, expected = model.merge_and_unload(), dense.merge_and_unload()
        assert_same_logits(merged, expected)
        assert merged.config.tie_word_embeddings == expected.config.tie_word_embeddings
        assert split == "data" or zoo.share_of(merged) < 0.65


@pytest.mark.ranks(4)
@pytest.mark.parametrize(("kind", "when"), [("dora", "before"), ("modules_to_save", "after")])
def test_an_adapter_on_a_mesh(kind, when, tmp_path):
    test_an_adapter_trains_saves_loads_and_merges(kind, when, "mesh", tmp_path)


@pytest.mark.parametrize(
    ("kind", "split"),
    [
        ("dora", "plan"),
        ("embeddings", "plan"),
        ("modules_to_save", "plan"),
        ("modules_to_save", "fully"),
    ],
)
def test_the_adapters_of_transformers_itself(kind, split, tmp_path):
    base, shard = zoo.build("llama", tie_word_embeddings=False), SPLITS[split]
    dense, model = copy.deepcopy(base), shard(copy.deepcopy(base))
    for each, name in ((dense, "dense"), (model, "ours")):
        torch.manual_seed(5)
        each.add_adapter(config_of(kind))
        train(each).save_pretrained(tmp_path / name)
    assert_same_files(tmp_path / "ours", tmp_path / "dense")
    again = shard(copy.deepcopy(base))
    for each in (again, base):
        each.load_adapter(str(tmp_path / "ours"))
    assert_same_logits(again, base)
    assert sharded_names(again) == sharded_names(model)


def test_only_the_adapter_is_gathered_and_a_failure_reaches_every_rank(tmp_path):
    model = adapted(zoo.sharded_copy(zoo.build("llama")), "dora")
    with shardplug.count_collectives() as count:
        model.save_pretrained(tmp_path)
    assert 0 < count.bytes < (tmp_path / WEIGHTS).stat().st_size
    assert sorted(x.name for x in tmp_path.iterdir()) == [
        "README.md",
        "adapter_config.json",
        WEIGHTS,
    ]
    dist.barrier()
    rank = dist.get_rank()
    model.save_pretrained(tmp_path / f"default-{rank}")
    model.save_pretrained(tmp_path / f"picked-{rank}", is_main_process=rank == 1)
    assert sorted(x.parent.name for x in tmp_path.glob(f"*/{WEIGHTS}")) == ["default-0", "picked-1"]
    with pytest.raises(ValueError, match="which is a file"):
        model.save_pretrained(tmp_path / WEIGHTS)
    with pytest.raises(ValueError, match="invalid `selected_adapters`"):
        model.save_pretrained(tmp_path, selected_adapters=["absent"])


def test_an_adapter_with_no_shards_can_be_saved_on_one_rank(tmp_path):
    model = adapted(zoo.sharded_copy(zoo.build("llama")), "lora")
    model.add_adapter("other", config_of("lora", r=2))
    model.save_pretrained(tmp_path / "none", is_main_process=False)
    on_one_rank(lambda: model.save_pretrained(tmp_path / "one", safe_serialization=False))
    assert [x.name for x in tmp_path.iterdir()] == ["one"]
    assert (tmp_path / "one/other/adapter_model.bin").is_file()


@pytest.mark.filterwarnings("ignore::shardplug.errors.FallbackWarning")
def test_an_adapter_that_changes_the_base_is_converted(tmp_path):
    base, draws = zoo.build("llama"), []
    for model, name in (
        (copy.deepcopy(base), f"dense{dist.get_rank()}"),
        (zoo.sharded_copy(base), "ours"),
    ):
        model = adapted(model, "lora", init_lora_weights="olora", modules_to_save=["up_proj"])
        model.peft_config["default"].init_lora_weights = True
        model.save_pretrained(initial := tmp_path / f"{name}-initial")
        train(model).save_pretrained(
            tmp_path / name, path_initial_model_for_weight_conversion=str(initial)
        )
        draws.append(torch.rand(1))
    assert_same_files(tmp_path / "ours", tmp_path / f"dense{dist.get_rank()}")
    assert draws[0] == draws[1]


def saved_adapter(folder, kind, tokens=None):
    """A dense model with a trained adapter, which is saved beside its base."""
    base = type(saved("llama", folder / "base")).from_pretrained(folder / "base")
    base.resize_token_embeddings(tokens, mean_resizing=False)
    dense = train(adapted(base, kind)).eval()
    on_one_rank(lambda: dense.save_pretrained(folder / "adapter"))
    return dense


@pytest.mark.parametrize(
    ("kind", "tokens"),
    [("dora", 60), ("embeddings", 60), ("modules_to_save", None), ("tied", None), ("tokens", None)],
)
def test_from_pretrained_opens_an_adapter(kind, tokens, tmp_path):
    dense = saved_adapter(tmp_path, kind, tokens)
    options = {"data": 2, "fully_shard": True} if kind == "modules_to_save" else {}
    model = load(tmp_path / "adapter", **options)
    assert type(model) is type(dense.get_base_model())
    assert_same_logits(model, dense)
    assert zoo.share_of(model) < 0.7


def test_an_adapter_beside_its_base_and_bad_ones(tmp_path):
    dense, folder = saved_adapter(tmp_path, "lora"), tmp_path / str(dist.get_rank())
    assert (
        here("plan", tmp_path / "adapter", "-n", 2)[1]
        == here("plan", tmp_path / "base", "-n", 2)[1]
    )
    shutil.copytree(tmp_path / "adapter", folder)
    config = folder / "adapter_config.json"
    edit(config, base_model_name_or_path=None)
    with pytest.raises(ValueError, match="has None as its model"):
        load(folder)
    shutil.copytree(tmp_path / "base", folder, dirs_exist_ok=True)
    model = load(folder, adapter_name="mine")
    assert model.active_adapters() == ["mine"]
    assert_same_logits(model, dense)
    for damage, kind, message in (
        (lambda: edit(config, target_modules=[*LAYERS, "v_proj"]), ValueError, "lacks .*v_proj"),
        (lambda: edit(config, r=4), ValueError, "cannot load .*adapter_model"),
        (
            lambda: config_of("prompt").save_pretrained(folder),
            ValueError,
            "PeftModel.from_pretrained",
        ),
        ((folder / WEIGHTS).unlink, FileNotFoundError, f"cannot find {WEIGHTS}"),
        (lambda: edit(config, peft_type="lora"), ValueError, "peft_type is 'lora'"),
        (lambda: config.write_text("{}"), ValueError, "cannot use the adapter_config"),
    ):
        damage()
        with pytest.raises(kind, match=message):
            load(folder)


def test_the_command_generates_with_an_adapter(tmp_path, monkeypatch):
    import tokenizers
    import transformers

    from shardplug_transformers import _generate

    dense = saved_adapter(tmp_path, "embeddings")
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(zoo.VOCABULARY)}, "w0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    on_one_rank(lambda: tokenizer.save_pretrained(tmp_path / "adapter"))
    # These ranks stand in for new ones.
    monkeypatch.setattr("shardplug.cli.main", lambda words: _generate.main(Path(words[-1])) or 0)
    status, out, error = here(
        "generate", tmp_path / "adapter", "-n", 2, "--prompt", "w4", "--max-new-tokens", 4
    )
    expected = dense.generate(torch.tensor([[4]]), max_new_tokens=4)[0, 1:]
    assert status == 0, error
    assert out.split() == ([] if dist.get_rank() else tokenizer.decode(expected).split())


def test_an_adapter_on_the_hub_brings_its_own_head(tmp_path, monkeypatch):
    import peft
    import transformers

    with mock_hub(tmp_path, monkeypatch) as hub:
        hub.main = lambda: NEW
        base = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / OLD)
        config = peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False, revision=OLD)
        dense = peft.get_peft_model(base, config).eval()
        config.base_model_name_or_path = NAME
        on_one_rank(lambda: dense.save_pretrained(tmp_path / NEW, save_embedding_layers=False))
        assert_same_logits(load(NAME), dense)
