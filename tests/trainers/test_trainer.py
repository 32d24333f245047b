"""`shardplug_transformers.Trainer` on ranks equals transformers' Trainer in one process."""

import random

import numpy
import pytest
import torch
import transformers
from tests.trainers import runs
from tests.trainers.runs import DENSE, PLAN, make_trainer

import shardplug
import shardplug_transformers
from shardplug.errors import MismatchError

pytestmark = pytest.mark.filterwarnings("error::shardplug.errors.FallbackWarning")


def accuracy(prediction):
    guesses, labels = prediction.predictions.argmax(-1)[:, :-1], prediction.label_ids[:, 1:]
    return {
        "accuracy": (guesses == labels)[labels != -100].mean(),
        "samples": len(labels),
        "inputs": prediction.inputs.sum(),
        "losses": prediction.losses.sum(),
    }


def train_and_predict(folder, how, **arguments):
    """Two epochs. The last batch of each has one sample, and its last step has one batch."""
    trainer = make_trainer(
        folder,
        how,
        given={"compute_metrics": accuracy},
        gradient_accumulation_steps=3,
        eval_strategy="epoch",
        include_for_metrics=["inputs", "loss"],
        include_num_input_tokens_seen="non_padding",
        **arguments,
    )
    before = runs.untimed(trainer.evaluate())
    trainer.train()
    predictions, labels, metrics = trainer.predict(runs.samples(6, seed=2))
    return before, runs.outcome(trainer), predictions, labels, runs.untimed(metrics)


@pytest.mark.parametrize(
    ("size", "how"),
    [
        (2, PLAN),
        (3, {"data": 3}),
        (2, {"data": 2, "fully_shard": True}),
        (2, {"context": 2}),
        (2, {"sequence_parallel": True}),
        (4, {"data": 2, "tensor": 2, "fully_shard": True}),
    ],
    ids=str,
)
def test_training_evaluation_and_prediction(compare, size, how):
    before, after, predictions, *_ = compare(train_and_predict, size, how)
    assert before["eval_samples"] == 5 and len(predictions) == 6
    assert [log["step"] for log in after["logs"] if "eval_loss" in log] == [2, 4]


def test_experts(compare):
    def run(folder, how):
        return runs.train(folder, how, runs.build("mixtral", output_router_logits=True))

    compare(run, 2, {"data": 2, "expert_parallel": True})


@pytest.mark.parametrize(
    ("how", "arguments"),
    [
        (PLAN, {"activation_checkpointing": True, "neftune_noise_alpha": 5}),
        (
            {"data": 2, "fully_shard": True},
            {"activation_checkpointing": True, "optim": "adafactor"},
        ),
        (
            {"data": 2},
            {
                "activation_checkpointing": True,
                "activation_checkpointing_kwargs": {"use_reentrant": True},
            },
        ),
        (PLAN, {"label_smoothing_factor": 0.1, "train_sampling_strategy": "group_by_length"}),
        ({"data": 2}, {"lr_scheduler_type": "reduce_lr_on_plateau", "max_grad_norm": 0.0}),
        (PLAN, {"use_cpu": False, "dataloader_pin_memory": False, "eval_use_gather_object": True}),
    ],
    ids=str,
)
def test_arguments(compare, how, arguments):
    if not arguments.get("use_cpu", True) and torch.accelerator.is_available():
        pytest.skip("the model would move to the accelerator")
    compare(train_and_predict, 2, how, **arguments)


def test_autocast(compare):
    compare(runs.train, 2, {"data": 2, "fully_shard": True}, tolerance=3e-2, bf16=True)


def test_accumulation_sums_the_gradients_once(on_ranks, tmp_path):
    def sent(folder, **arguments):
        trainer = make_trainer(folder, {"data": 2}, max_steps=1, **arguments)
        with shardplug.count_collectives() as count:
            trainer.train()
        return count.bytes, sum(x.nbytes for x in trainer.model.parameters())

    for total, weights in on_ranks(2, sent, tmp_path, gradient_accumulation_steps=3):
        assert weights <= total < 1.5 * weights


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(runs.samples(self.count))


def test_iterable_datasets(compare):
    data = {"train_dataset": Stream(7), "eval_dataset": Stream(5)}
    options = {"gradient_accumulation_steps": 2, "eval_strategy": "steps"}
    compare(runs.train, 2, {"data": 2}, given=data, **options)


def augmented(features):
    """A collator that draws from each of the generators that Trainer seeds."""
    shift = random.randrange(9) + numpy.random.randint(9) + torch.randint(9, ()).item()
    return runs.collate([{"input_ids": 3 + (each["input_ids"] + shift) % 50} for each in features])


@pytest.mark.parametrize("workers", [0, 1])
def test_every_rank_draws_the_same_augmentations(compare, workers):
    compare(runs.train, 2, PLAN, given={"data_collator": augmented}, dataloader_num_workers=workers)


def test_metrics_by_batch_on_preprocessed_logits(compare):
    def evaluate(folder, how):
        seen = []

        def metrics(prediction, compute_result):
            seen.append(prediction.predictions.numpy())
            return {"batches": len(seen)}

        given = {
            "compute_metrics": metrics,
            "preprocess_logits_for_metrics": lambda x, _: x.argmax(-1),
        }
        trainer = make_trainer(folder, how, given=given, batch_eval_metrics=True)
        return runs.untimed(trainer.evaluate()), seen

    assert compare(evaluate, 2, PLAN)[0]["eval_batches"] == 2


class Seq2SeqTrainer(shardplug_transformers.TrainerMixin, transformers.Seq2SeqTrainer):
    pass


class MixinLast(transformers.Seq2SeqTrainer, shardplug_transformers.TrainerMixin):
    pass


@pytest.mark.parametrize(("how", "ours"), [(PLAN, Seq2SeqTrainer), ({"data": 2}, MixinLast)])
def test_seq2seq_with_generation(compare, how, ours):
    def run(folder, how):
        kind = transformers.Seq2SeqTrainer if how is DENSE else ours
        options = {"predict_with_generate": True, "generation_max_length": 6, "max_steps": 2}
        trainer = make_trainer(folder, how, runs.build("bart"), kind=kind, **options)
        trainer.train()
        tokens, labels, metrics = trainer.predict(runs.samples(5, seed=2), num_beams=2)
        return runs.outcome(trainer), tokens, labels, runs.untimed(metrics)

    assert compare(run, 2, how)[1].dtype == numpy.int64


def test_model_init_and_a_second_run(compare):
    def run(folder, how):
        kind = (transformers if how is DENSE else shardplug_transformers).Trainer
        args = transformers.TrainingArguments(str(folder), **runs.ARGUMENTS)
        trainer = kind(
            None,
            args,
            runs.collate,
            runs.samples(7),
            model_init=lambda: runs.spread(runs.build(), how),
        )
        trainer.train()
        trainer.train()
        return runs.outcome(trainer)

    compare(run, 2, PLAN)


class OnLastRank(transformers.TrainerCallback):
    """Sets a flag on one rank alone, as a callback that goes by the clock does."""

    def __init__(self, event, flag):
        def set_flag(args, state, control, **kwargs):
            is_last = not torch.distributed.is_initialized() or args.process_index == 1
            if is_last and state.global_step == 1:
                setattr(control, flag, True)

        setattr(self, event, set_flag)


@pytest.mark.parametrize(
    ("event", "flag"),
    [
        ("on_step_end", "should_training_stop"),
        ("on_step_end", "should_evaluate"),
        ("on_substep_end", "should_epoch_stop"),
        ("on_log", "should_training_stop"),
    ],
)
def test_what_one_ranks_callback_asks_all_do(compare, event, flag):
    def run(folder, how):
        given = {"callbacks": [OnLastRank(event, flag)]}
        return runs.train(folder, how, given=given, gradient_accumulation_steps=2, max_steps=3)

    compare(run, 2, PLAN)


def test_only_the_first_rank_logs(on_ranks, tmp_path):
    def run(folder):
        import contextlib
        import io

        with contextlib.redirect_stdout(io.StringIO()) as printed:
            trainer = make_trainer(folder, PLAN)
            trainer.train()
            trainer.accelerator.print("done")
        firsts = trainer.is_world_process_zero(), trainer.accelerator.is_main_process
        return printed.getvalue(), {*firsts, trainer.args.should_save}

    first, second = on_ranks(2, run, tmp_path)
    assert first[0].count("'loss'") == 4 and first[0].endswith("done\n") and first[1] == {True}
    assert second == ("", {False})


@pytest.mark.parametrize(
    ("name", "value", "remedy"),
    [
        ("fsdp", True, "fully_shard=True"),
        ("deepspeed", "zero.json", "fully_shard=True"),
        ("parallelism_config", object, "parallelize"),
        ("auto_find_batch_size", True, "gradient_accumulation_steps"),
        ("save_on_each_node", True, "all hosts"),
        ("use_liger_kernel", True, "kernels"),
        ("dataloader_in_order", False, "same order"),
    ],
)
def test_arguments_that_cannot_be_served(on_ranks, tmp_path, name, value, remedy):
    def run(folder):
        args = transformers.TrainingArguments(str(folder), use_cpu=True, dataloader_num_workers=2)
        if args.process_index == 1:  # the other rank must hear of it
            setattr(args, name, value)
        with pytest.raises(ValueError, match=f"cannot be trained with {name}.*{remedy}"):
            shardplug_transformers.Trainer(torch.nn.Linear(1, 1), args)

    on_ranks(2, run, tmp_path)


def test_other_mistakes(on_ranks, tmp_path):
    def run(folder):
        import os

        with pytest.raises(MismatchError, match="the argument learning_rate"):
            make_trainer(folder, PLAN, learning_rate=1 + torch.distributed.get_rank())

        trainer = make_trainer(folder, PLAN)
        with pytest.raises(NotImplementedError, match="a job for each trial"):
            trainer.hyperparameter_search()
        args = transformers.TrainingArguments(str(folder), use_cpu=True)
        transformers.Trainer(torch.nn.Linear(1, 1), args)
        for method in (trainer.train, trainer.evaluate):
            with pytest.raises(RuntimeError, match="Make the trainer again"):
                method()

        with pytest.warns(UserWarning, match="every rank does all of the work"):
            make_trainer(folder, DENSE, kind=shardplug_transformers.Trainer).evaluate()

        os.environ["ACCELERATE_USE_FSDP"] = "true"
        with pytest.raises(ValueError, match=r"ACCELERATE_USE_FSDP.*fully_shard"):
            shardplug_transformers.Trainer(torch.nn.Linear(1, 1), args)

    on_ranks(2, run, tmp_path)


@pytest.mark.parametrize("how", [PLAN, {"data": 2}], ids=str)
def test_the_stock_trainer_is_right_or_points_to_ours(compare, on_ranks, tmp_path, how):
    """On CPU ranks without `use_cpu`, accelerate sees one process."""
    if torch.accelerator.is_available():
        pytest.skip("the model would move to the accelerator")
    alone = {"kind": transformers.Trainer, "use_cpu": False, "dataloader_pin_memory": False}
    compare(train_and_predict, 2, how, **alone)

    def run(folder):
        trainer = make_trainer(folder, how, kind=transformers.Seq2SeqTrainer)
        for method in (trainer.train, trainer.evaluate):
            with pytest.raises(
                RuntimeError, match=r"batch of its own.*TrainerMixin, Seq2SeqTrainer"
            ):
                method()
        with pytest.raises(RuntimeError, match=r"cannot save.*shardplug_transformers\.Trainer"):
            make_trainer(folder, how, save_strategy="epoch", **alone).train()

    on_ranks(2, run, tmp_path)
