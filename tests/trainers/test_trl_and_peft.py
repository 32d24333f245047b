"""TRL's trainers through `TrainerMixin`, and PEFT's adapters in the Trainer."""

import functools

import datasets
import peft
import pytest
import torch
import trl
from tests.sharding.helpers import chunks
from tests.trainers import runs
from tests.trainers.runs import DENSE, PLAN, StopAt, assert_alike
from trl.kernels import ChunkedLogProbFunction

import shardplug
import shardplug_transformers
from shardplug.testing import assert_equals_dense

pytestmark = pytest.mark.filterwarnings("error::shardplug.errors.FallbackWarning")


class SFTTrainer(shardplug_transformers.TrainerMixin, trl.SFTTrainer):
    pass


class DPOTrainer(shardplug_transformers.TrainerMixin, trl.DPOTrainer):
    pass


class GRPOTrainer(shardplug_transformers.TrainerMixin, trl.GRPOTrainer):
    pass


def texts(count, seed=0):
    return [" ".join(f"w{i}" for i in each["input_ids"]) for each in runs.samples(count, seed)]


def lora(**options):
    return peft.LoraConfig(r=2, target_modules="all-linear", lora_dropout=0.1, **options)


def fine_tune(folder, how, adapter=None, callbacks=None, resume=None, **arguments):
    data = [datasets.Dataset.from_dict({"text": texts(count, count)}) for count in (10, 5)]
    options = {**runs.ARGUMENTS, "bf16": False, "eval_strategy": "steps", "eval_steps": 2}
    trainer = (trl.SFTTrainer if how is DENSE else SFTTrainer)(
        runs.spread(runs.build(attention_dropout=0.1), how),
        trl.SFTConfig(str(folder), gradient_accumulation_steps=2, **{**options, **arguments}),
        train_dataset=data[0],
        eval_dataset=data[1],
        processing_class=runs.tokenizer(),
        peft_config=adapter,
        callbacks=callbacks,
    )
    trainer.train(resume)
    return runs.outcome(trainer)


@pytest.mark.parametrize(
    ("size", "how"),
    [
        (3, PLAN),
        (4, {"data": 2, "context": 2, "fully_shard": True}),
    ],
    ids=str,
)
def test_sft(compare, size, how):
    logs = compare(fine_tune, size, how)["logs"]
    assert {"entropy", "num_tokens", "mean_token_accuracy"} < logs[0].keys()


def test_the_fused_head_shares_out_the_tokens(on_ranks):
    def log_probabilities(hidden, weight, bias, targets):
        results = ChunkedLogProbFunction.apply(hidden, weight, bias, targets, 0.7, 4)
        return [x for x in results if x is not None]

    def run(mesh):
        for tokens in (5, 1):
            inputs = (
                torch.randn(tokens, 3),
                torch.randn(7, 3),
                torch.randn(7),
                torch.randint(7, (tokens,)),
            )
            assert_equals_dense(log_probabilities, *inputs, limit=6, mesh=mesh)
        hidden, targets = shardplug.randn(chunks(0), 100, 2), torch.randint(50, (100,))
        with shardplug.count_collectives() as count:
            log_probabilities(hidden, torch.randn(50, 2), None, targets)
        assert count.bytes < 100 * 4 * 5  # a few numbers for each token, and no logits

    on_ranks(2, run, None)
    on_ranks(4, run, (2, 2))


def test_sft_with_lora_resumes_on_other_ranks(on_ranks, tmp_path):
    options = {"adapter": lora(task_type="CAUSAL_LM"), "save_strategy": "steps", "save_steps": 2}
    how = {"data": 3, "fully_shard": True}
    fine_tune(tmp_path / "dense", DENSE, callbacks=[StopAt(2)], **options)
    expected = fine_tune(tmp_path / "dense", DENSE, resume=True, **options)
    on_ranks(2, fine_tune, tmp_path / "run", PLAN, callbacks=[StopAt(2)], **options)
    for found in on_ranks(3, fine_tune, tmp_path / "run", how, resume=True, **options):
        assert_alike(found, expected)
    loaded = peft.PeftModel.from_pretrained(runs.build(), tmp_path / "run/checkpoint-4")
    assert_alike(runs.weights(loaded), expected["weights"])


def test_dpo(compare):
    def run(folder, how):
        columns = {
            name: texts(7, seed) for seed, name in enumerate(["prompt", "chosen", "rejected"])
        }
        columns["prompt"] = [f"{text} " for text in columns["prompt"]]
        trainer = (trl.DPOTrainer if how is DENSE else DPOTrainer)(
            runs.spread(runs.build(), how),
            runs.spread(runs.build(), how),
            trl.DPOConfig(str(folder), bf16=False, **runs.ARGUMENTS),
            train_dataset=datasets.Dataset.from_dict(columns),
            processing_class=runs.tokenizer(),
        )
        trainer.train()
        return runs.outcome(trainer)

    compare(run, 2, {"data": 2}, tolerance=1e-3)


def test_grpo_which_samples_its_own_data(compare):
    def length(completions, **_):
        return [float(len(text)) for text in completions]

    def run(folder, how):
        options = {**runs.ARGUMENTS, "bf16": False, "max_steps": 2, "max_completion_length": 4}
        config = trl.GRPOConfig(str(folder), num_generations=3, **options)
        make = functools.partial(
            trl.GRPOTrainer if how is DENSE else GRPOTrainer,
            reward_funcs=length,
            args=config,
            train_dataset=datasets.Dataset.from_dict({"prompt": texts(6)}),
            processing_class=runs.tokenizer(),
        )
        if how is not DENSE:
            with pytest.raises(ValueError, match=r"generation_batch_size is 6.*\(3\)"):
                make(runs.build())
            config.generation_batch_size = 3
        trainer = make(runs.spread(runs.build(), how))
        trainer.train()
        return runs.outcome(trainer)

    compare(run, 2, PLAN, tolerance=1e-3)


@pytest.mark.parametrize("how", [PLAN, {"data": 2, "fully_shard": True}], ids=str)
def test_the_best_adapter_of_a_model_that_was_sharded_with_it(compare, tmp_path, how):
    def run(folder, how):
        model = peft.get_peft_model(
            runs.build(), lora(task_type="CAUSAL_LM", modules_to_save=["norm"])
        )
        options = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1}
        best = {"load_best_model_at_end": True, "greater_is_better": True}
        trainer = runs.make_trainer(folder, how, model, **options, **best)
        trainer.train()
        trainer.save_model()
        assert how is DENSE or any(shardplug.layout_of(x) for x in model.parameters())
        return runs.outcome(trainer), trainer.state.best_global_step

    outcome, best = compare(run, 2, how)
    assert best < 4
    loaded = peft.PeftModel.from_pretrained(runs.build(), tmp_path / "sharded")
    assert_alike(runs.weights(loaded), outcome["weights"])
