"""examples/finetune.py and the manual's page, on a tiny model."""

import runpy
import sys
from pathlib import Path

import peft
import pytest
import transformers
from tests import test_manual
from tests.trainers import runs
from tests.trainers.runs import assert_alike

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(autouse=True)
def tiny_model(tmp_path, monkeypatch):
    """A folder with the model's name holds a tiny one, so the hub is not asked."""
    monkeypatch.chdir(tmp_path)
    runs.build(max_position_embeddings=64).save_pretrained(NAME)
    tokenizer = runs.tokenizer()
    # Every real word is unknown to this tokenizer, so a message becomes its words' lengths.
    tokenizer.chat_template = (
        "{% for each in messages %}{% for word in each.content.split() %}"
        "w{{ 3 + word|length }} {% endfor %}w2 {% endfor %}"
    )
    tokenizer.save_pretrained(NAME)


def finetune(*arguments, **replaced):
    """The lines that the example says."""
    main, said = runpy.run_path(str(test_manual.ROOT / "examples/finetune.py"))["main"], []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["finetune.py", "--steps", "5", *arguments])
        main.__globals__.update(replaced, say=said.append)
        main()
    return said


def losses(lines):
    return [float(line.split()[-1]) for line in lines if line.startswith("step ")]


def test_the_recipe_stops_on_two_ranks_and_resumes_on_three(on_ranks):
    load = transformers.AutoModelForCausalLM.from_pretrained
    stock = {"Trainer": transformers.Trainer, "from_pretrained": load}
    expected = finetune("--output", "dense", "--save", "dense-merged", **stock)
    first = on_ranks(2, finetune, "--stop-after", "3")[0]
    second = on_ranks(3, finetune, "--resume", "--save", "merged")[0]
    assert first[-1].startswith("stopped after step 3") and len(losses(expected)) == 5
    assert_alike(losses(first) + losses(second), losses(expected))

    adapters = [peft.PeftModel.from_pretrained(load(NAME), x) for x in ("trainer_output", "dense")]
    # Adam takes a whole step along a gradient that is little more than rounding.
    assert_alike(*map(runs.weights, adapters), 1e-3)
    assert_alike(runs.weights(load("merged")), runs.weights(load("dense-merged")), 1e-3)
    assert Path("merged/tokenizer.json").exists()


def test_the_manual(on_ranks):
    steps = on_ranks(2, lambda: test_manual.run("docs/trainer.md").trainer.state.global_step)
    assert steps == [2, 2]
    model = transformers.AutoModelForCausalLM.from_pretrained("out/final")
    assert not model.lm_head.weight.equal(runs.build().lm_head.weight)
    adapted = peft.PeftModel.from_pretrained(runs.build(), "sft/adapter")
    assert all(x.any() for name, x in adapted.named_parameters() if "lora_B" in name)
