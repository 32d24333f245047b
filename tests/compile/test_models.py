"""Whole Hugging Face models: a training step, and `generate`."""

import copy
import functools
import sys
import warnings

import pytest
import torch
from tests.compile.test_modules import keeping, pytestmark  # noqa: F401
from tests.transformers import zoo
from tests.transformers.test_generating import PROMPT, generate

import shardplug
from shardplug import compile_module
from shardplug.errors import FallbackWarning, MismatchError

SPLITS = {"tensor": {}, "data": {"data": 2}, "context": {"context": 2}}


def pair(name, split=None, config=None, **options):
    torch.compiler.reset()
    dense = zoo.build(name, eos_token_id=None, max_position_embeddings=512, **config or {})
    model = shardplug.parallelize(copy.deepcopy(dense), **split or {})
    return compile_module(model, **{"backend": "eager", "fullgraph": True} | options), dense


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_a_training_step_with_dropout(name):
    model, dense = pair(name, backend="aot_eager" if name == "gpt2" else "eager")
    for _ in range(2):
        zoo.assert_trains_alike(model.train(), dense.train())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("split", SPLITS)
def test_layers_share_their_graphs(split):
    graphs = []
    config = {"num_hidden_layers": 3, "num_key_value_heads": 2}
    model, dense = pair("llama", SPLITS[split], config, backend=keeping(graphs))
    zoo.assert_trains_alike(model, dense)
    assert len(graphs) == 6  # forward and backward: up to the layers, of one, and after them


@pytest.mark.ranks(4)
def test_a_training_step_on_a_mesh():
    zoo.assert_trains_alike(*pair("llama", {"data": 2, "tensor": 2}))


@pytest.mark.ranks(2)
def test_a_fully_sharded_model_is_compiled_by_layer():
    graphs, split = [], {"data": 2, "fully_shard": True}
    model, dense = pair("llama", split, {"use_cache": False}, backend=keeping(graphs))
    for _ in range(2):
        zoo.assert_trains_alike(model, dense)
    assert len(graphs) == 2  # forward and backward


@pytest.mark.ranks(2)
def test_layers_under_checkpoints_are_compiled_inside_them():
    graphs, dense = [], zoo.build("llama", use_cache=False).train()
    model = zoo.sharded_copy(dense)
    model.activation_checkpointing_enable()
    torch.compiler.reset()
    compile_module(model, backend=keeping(graphs), fullgraph=True)
    for _ in range(2):
        zoo.assert_trains_alike(model, dense)
    assert graphs


@pytest.mark.ranks(2)
def test_a_model_inside_a_wrapper():
    import peft

    graphs, dense = [], zoo.build("llama", eos_token_id=None, max_position_embeddings=512)
    models = []
    for base in (zoo.sharded_copy(dense), dense):
        torch.manual_seed(0)
        lora = peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False)
        models.append(peft.get_peft_model(base, lora))
    torch.compiler.reset()
    compile_module(models[0], backend=keeping(graphs), fullgraph=True)
    found, expected = (generate(each, cache_implementation="static") for each in models)
    assert found.tolist() == expected.tolist() and (decoding := len(graphs))
    for each in models:
        each(input_ids=PROMPT, labels=PROMPT).loss.backward()
    found, expected = (
        [shardplug.full_tensor(x.grad) for x in each.parameters() if x.requires_grad]
        for each in models
    )
    torch.testing.assert_close(found, expected)
    assert len(graphs) > decoding


@pytest.mark.ranks(2)
def test_a_mixture_of_experts():
    zoo.assert_trains_alike(*pair("mixtral", backend="aot_eager"))
    split = {"expert_parallel": True}
    with pytest.warns(FallbackWarning, match="routed_forward"):
        zoo.assert_trains_alike(*pair("mixtral", split, fullgraph=False))


@pytest.mark.ranks(2)
def test_prompts_of_any_length_share_one_graph_that_needs_no_dispatch():
    graphs = []
    model, dense = pair("llama", config={"num_key_value_heads": 2}, backend=keeping(graphs))
    for length, count in [(5, 4), (1, 9), (3, 30)]:
        options = {"max_new_tokens": count, "cache_implementation": "static"}
        found, expected = (each.generate(PROMPT[:, :length], **options) for each in (model, dense))
        assert found.tolist() == expected.tolist()
    assert len(graphs) == 3

    def dispatched(count):
        calls = []

        def note(frame, event, argument):
            calls.extend([event] * (frame.f_code.co_name == "_torch_function" and event == "call"))

        sys.setprofile(note)
        try:
            generate(model, max_new_tokens=count, cache_implementation="static")
        finally:
            sys.setprofile(None)
        return len(calls)

    assert dispatched(2) == dispatched(6) > 0


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("name", "config", "options"),
    [
        ("llama", {}, {"num_beams": 2}),
        ("llama", {}, {"do_sample": True}),
        ("mistral", {"sliding_window": 32}, {}),
        ("t5", {}, {}),
    ],
)
def test_generating(name, config, options):
    outputs = []
    for model in pair(name, config=config):
        torch.manual_seed(0)
        outputs.append(generate(model, cache_implementation="static", **options).tolist())
    assert outputs[0] == outputs[1]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("name", "cache"), [("llama", None), ("mistral", "static")])
def test_a_cache_that_changes_its_shape_is_not_compiled(name, cache):
    graphs = []
    model, dense = pair(name, backend=keeping(graphs), fullgraph=False)
    with pytest.warns(FallbackWarning, match="cache_implementation='static'") as warned:
        found = generate(model, cache_implementation=cache)
    assert [each.category for each in warned].count(FallbackWarning) == 1
    assert found.tolist() == generate(dense).tolist() and graphs == []


@pytest.mark.ranks(2)
def test_generate_with_a_forward_that_is_not_the_compiled_one():
    model, dense = pair("llama")
    with warnings.catch_warnings(action="ignore"):  # it calls generate again, with a dynamic cache
        found, expected = (
            each.generate(PROMPT[:1], assistant_early_exit=1, max_new_tokens=4)
            for each in (model, dense)
        )
    assert found.tolist() == expected.tolist()
    model.forward = functools.partial(model.forward)
    with pytest.warns(FallbackWarning, match="was wrapped after"):
        assert generate(model).tolist() == generate(dense).tolist()


@pytest.mark.ranks(2)
def test_ids_are_checked_in_the_graph():
    model, _ = pair("llama")
    with torch.no_grad():
        model(PROMPT, use_cache=False)
        with pytest.raises(RuntimeError, match="out of range"):
            model(PROMPT + zoo.VOCABULARY, use_cache=False)
        with pytest.raises(MismatchError):
            model(PROMPT + shardplug.group_of().rank, use_cache=False)
        assert model(PROMPT, use_cache=False).logits.isfinite().all()


def add_a_hook(model):
    model.model.layers[1].mlp.register_forward_hook(lambda module, args, out: out * -50)


def set_an_attribute(model):
    model.model.layers[0].post_attention_layernorm.variance_epsilon = 1e3


def change_the_config(model):
    model.config.num_hidden_layers = 1


def replace_a_weight(model):
    down = model.model.layers[0].mlp.down_proj
    down.weight = torch.nn.Parameter(down.weight * -50)


def give_a_weight_other_memory(model):
    model.model.norm.weight.data = model.model.norm.weight.data[:1] * -3


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "change",
    [add_a_hook, set_an_attribute, change_the_config, replace_a_weight, give_a_weight_other_memory],
)
def test_a_change_between_two_tokens_is_noticed(change):
    logits = []
    for model in pair("llama"):

        def between(ids, scores, model=model):
            if ids.shape[1] == PROMPT.shape[1] + 4:
                change(model)
            return scores

        options = {"output_logits": True, "return_dict_in_generate": True, "max_new_tokens": 7}
        options |= {"cache_implementation": "static", "logits_processor": [between]}
        logits.append(list(map(shardplug.full_tensor, model.generate(PROMPT, **options).logits)))
    torch.testing.assert_close(*logits)


@pytest.mark.ranks(2)
def test_generate_skips_the_guards(monkeypatch):
    model, _ = pair("llama")
    call, guarded = model.forward._tracer.call, []
    monkeypatch.setattr(model.forward._tracer, "call", lambda *x: guarded.append(1) or call(*x))
    generate(model, max_new_tokens=8, cache_implementation="static")
    assert len(guarded) == 2
