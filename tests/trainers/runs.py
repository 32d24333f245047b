"""Runs that are made twice: by transformers' Trainer on a dense model, and by ours on ranks."""

from pathlib import Path

import numpy
import pytest
import tokenizers
import torch
import transformers
from tests.transformers import zoo

import shardplug
import shardplug_transformers

DENSE, PLAN = None, "shard_module"
ARGUMENTS = {
    "use_cpu": True,
    "disable_tqdm": True,
    "per_device_train_batch_size": 3,
    "per_device_eval_batch_size": 4,
    "max_steps": 4,
    "learning_rate": 3e-3,
    "weight_decay": 0.1,
    # Adam turns a gradient that is only rounding, as a key's bias has, into a whole step.
    "adam_epsilon": 1e-4,
    "logging_steps": 1,
    "save_strategy": "no",
}


def spread(model, how):
    """`how` is DENSE, PLAN or the options of `parallelize`."""
    if how == PLAN:
        return shardplug.shard_module(model, shardplug.auto_plan(model))
    return model if how is DENSE else shardplug.parallelize(model, **how)


def build(name="llama", **options):
    torch.manual_seed(0)
    return zoo.build(name, **{"num_hidden_layers": 1, **options})


def tokenizer():
    """Its words are w0, w1 and so on."""
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(zoo.VOCABULARY)}, "w3")
    inner = tokenizers.Tokenizer(words)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "w0", "bos_token": "w1", "eos_token": "w2"}
    tokens = {name: tokenizers.AddedToken(x, single_word=True) for name, x in special.items()}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **tokens)


def samples(count, seed=0):
    """Sequences of unequal lengths, so that the batches have unequal numbers of labels."""
    random = numpy.random.default_rng(seed)
    return [
        {"input_ids": random.integers(3, zoo.VOCABULARY, random.integers(3, 8))}
        for _ in range(count)
    ]


def collate(features):
    rows = [torch.as_tensor(each["input_ids"]) for each in features]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {
        "input_ids": ids,
        "attention_mask": (ids != 0).long(),
        "labels": ids.masked_fill(ids == 0, -100),
    }


def make_trainer(folder, how, model=None, *, kind=None, given=None, **arguments):
    """By default of a tiny Llama with dropout. `given` goes to it, and the rest to its `args`."""
    model = spread(build(attention_dropout=0.1) if model is None else model, how)
    kind = kind or (transformers if how is DENSE else shardplug_transformers).Trainer
    data = {
        "data_collator": collate,
        "train_dataset": samples(10),
        "eval_dataset": samples(5, seed=1),
    }
    args = transformers.Seq2SeqTrainingArguments(str(folder), **{**ARGUMENTS, **arguments})
    return kind(model, args, **{**data, **(given or {})})


def untimed(metrics):
    return {key: x for key, x in metrics.items() if not key.endswith(("time", "_per_second"))}


def weights(model):
    return {key: shardplug.full_tensor(x).clone() for key, x in model.state_dict().items()}


def outcome(trainer):
    return {
        "logs": list(map(untimed, trainer.state.log_history)),
        "weights": weights(trainer.model),
    }


def train(folder, how, model=None, resume=None, **options):
    trainer = make_trainer(folder, how, model, **options)
    trainer.train(resume)
    return outcome(trainer)


def assert_alike(found, expected, tolerance=1e-4):
    """Nested containers of numbers, tensors, arrays and strings."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected:
            try:
                assert_alike(found[key], expected[key], tolerance)
            except AssertionError as error:
                error.add_note(f"under {key!r}")
                raise
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_alike(*pair, tolerance)
    elif isinstance(expected, torch.Tensor | numpy.ndarray):
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=tolerance, abs=tolerance / 10)
    else:
        assert found == expected


def files_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


class StopAt(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop |= state.global_step == self.step
