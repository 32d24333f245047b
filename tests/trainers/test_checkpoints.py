"""The Trainer's checkpoints, and the model that it saves."""

import os
import shutil
import signal

import pytest
import safetensors.torch
import torch
import transformers
from tests.trainers import runs
from tests.trainers.runs import DENSE, PLAN, StopAt, assert_alike, files_in, make_trainer

import shardplug
import shardplug_transformers
from shardplug.errors import CollectiveError

SAVING = {"save_strategy": "steps", "save_steps": 1, "max_steps": 6, "warmup_steps": 2}


def stop_at(step):
    return {"given": {"callbacks": [StopAt(step)]}, **SAVING}


def resume(folder, how, model=None):
    """The outcome, and whether the optimizer's state is cut as the parameters are."""
    trainer = make_trainer(folder, how, model, **SAVING)
    trainer.train(resume_from_checkpoint=True)
    state = trainer.optimizer.state.items()
    assert state and all(
        shardplug.layout_of(x) is shardplug.layout_of(own["exp_avg"]) for x, own in state
    )
    return runs.outcome(trainer)


def assert_continues(found, expected):
    """The last log has the mean loss of the steps since the run resumed."""
    assert_alike(found["logs"][:-1], expected["logs"][:-1])
    assert_alike(found["weights"], expected["weights"])


@pytest.mark.parametrize(
    ("first", "step", "second"),
    [
        ((2, PLAN), 2, (3, PLAN)),
        ((3, {"data": 3, "fully_shard": True}), 4, (1, {})),  # at the end of an epoch
        ((4, {"data": 2, "tensor": 2, "fully_shard": True}), 5, (2, {"context": 2})),
    ],
    ids=str,
)
def test_resuming_on_other_ranks(on_ranks, tmp_path, first, step, second):
    expected = runs.train(tmp_path / "dense", DENSE, **SAVING)
    on_ranks(first[0], runs.train, tmp_path / "run", first[1], **stop_at(step))
    assert files_in(tmp_path / "run")[-1] == f"checkpoint-{step}"
    for found in on_ranks(second[0], resume, tmp_path / "run", second[1]):
        assert_continues(found, expected)


def test_resuming_what_the_stock_trainer_saved(on_ranks, tmp_path):
    expected = runs.train(tmp_path / "dense", DENSE, **SAVING)
    runs.train(tmp_path / "run", DENSE, **stop_at(2))
    for found in on_ranks(2, resume, tmp_path / "run", PLAN):
        assert_continues(found, expected)
    with pytest.raises(FileNotFoundError, match=r"optimizer\.pt"):  # and does not go on without it
        runs.train(tmp_path / "run", DENSE, resume=True, **SAVING)


def test_resuming_a_model_whose_files_have_other_names(on_ranks, tmp_path):
    """`save_pretrained` writes each of Mixtral's stacked experts as a tensor of its own."""
    expected = runs.train(tmp_path / "dense", DENSE, runs.build("mixtral"), **SAVING)
    how = {"expert_parallel": True}
    on_ranks(2, runs.train, tmp_path / "run", how, runs.build("mixtral"), **stop_at(2))
    for found in on_ranks(3, resume, tmp_path / "run", PLAN, runs.build("mixtral")):
        assert_continues(found, expected)


def test_an_interrupted_save_is_skipped_and_bad_checkpoints_raise(on_ranks, tmp_path):
    expected = runs.train(tmp_path / "dense", DENSE, **SAVING)
    on_ranks(2, runs.train, folder := tmp_path / "run", PLAN, **stop_at(3))
    (folder / "checkpoint-3/trainer_state.json").unlink()
    shutil.rmtree(folder / "checkpoint-3/optimizer")
    os.truncate(folder / "checkpoint-1/model.safetensors", 5000)

    def fail():
        with pytest.raises(ValueError, match="no checkpoint that was saved to its end"):
            make_trainer(tmp_path / "empty", PLAN).train(True)
        with pytest.raises(OSError, match="cut short"):
            make_trainer(folder, PLAN).train(str(folder / "checkpoint-1"))
        trainer = make_trainer(folder, PLAN, runs.build(num_hidden_layers=2))
        before = runs.weights(trainer.model)
        with pytest.raises(ValueError, match=r"lacks 'model\.layers\.1"):
            trainer.train(True)
        assert_alike(runs.weights(trainer.model), before, tolerance=0)
        with pytest.raises(ValueError, match=r"has 'model\.layers\.0.*another model"):
            make_trainer(folder, PLAN, runs.build(num_hidden_layers=0)).train(True)

    on_ranks(2, fail)
    for found in on_ranks(2, resume, folder, PLAN):
        assert_continues(found, expected)


def overfit(folder, how, limit):
    """The loss on other random tokens soon rises, so the best model is not the last."""
    given = {"callbacks": [transformers.EarlyStoppingCallback(2)]}
    options = {**SAVING, "max_steps": 30, "learning_rate": 0.03, "save_total_limit": limit}
    trainer = make_trainer(
        folder, how, given=given, eval_strategy="steps", load_best_model_at_end=True, **options
    )
    trainer.train()
    kept = [name for name in files_in(folder) if name.startswith("checkpoint")]
    trainer.save_model(folder / "final")
    assert "model.safetensors" in files_in(folder / "final")  # on every rank, once the call returns
    return runs.outcome(trainer), kept, trainer.state.best_global_step, trainer.state.global_step


@pytest.mark.parametrize(
    ("how", "limit"), [({"data": 2}, 1), ({"data": 2, "fully_shard": True}, 2)], ids=str
)
def test_early_stopping_and_the_best_model(on_ranks, tmp_path, how, limit):
    expected = outcome, kept, best, last = overfit(tmp_path / "dense", DENSE, limit)
    assert best + 2 == last < 30 and len(kept) == limit
    for found in on_ranks(2, overfit, tmp_path / "run", how, limit):
        assert_alike(found, expected, 1e-3)
    assert files_in(tmp_path / "run/final") == files_in(tmp_path / "dense/final")
    for name in ("final", f"checkpoint-{best}"):
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run" / name)
        assert_alike(runs.weights(model), outcome["weights"], 1e-3)


def test_ranks_whose_metrics_differ_pick_the_same_best_model(on_ranks, tmp_path):
    def run():
        scores = iter([[1, 3, 2], [3, 2, 1]][torch.distributed.get_rank()])
        given = {"compute_metrics": lambda _: {"score": next(scores)}}
        options = {
            "eval_strategy": "steps",
            "save_strategy": "best",
            "metric_for_best_model": "score",
        }
        trainer = make_trainer(tmp_path, PLAN, given=given, max_steps=3, **options)
        trainer.train()
        return trainer.state.best_global_step

    assert on_ranks(2, run) == [2, 2]
    assert files_in(tmp_path) == ["checkpoint-1", "checkpoint-2"]


class Regression(torch.nn.Module):
    _keys_to_ignore_on_save = None

    def __init__(self):
        super().__init__()
        self.table, self.up, self.down = (
            torch.nn.Embedding(53, 4),
            torch.nn.Linear(4, 7),
            torch.nn.Linear(7, 1),
        )

    def forward(self, input_ids, attention_mask, labels):
        return {
            "loss": (self.down(self.up(self.table(input_ids)).relu())[..., 0] - attention_mask)
            .square()
            .mean()
        }


def test_a_module_that_is_not_from_transformers(on_ranks, tmp_path):
    model, other = Regression(), Regression()
    on_ranks(2, runs.train, tmp_path / "run", PLAN, model, **stop_at(2))
    expected = runs.train(tmp_path / "dense", DENSE, model, **SAVING)
    for found in on_ranks(3, resume, tmp_path / "run", PLAN, other):
        assert_continues(found, expected)
    saved = safetensors.torch.load_file(tmp_path / "run/checkpoint-6/model.safetensors")
    assert_alike({key: saved[key] for key in expected["weights"]}, expected["weights"])


def test_sigterm_to_one_rank_saves_and_stops_all(on_ranks, tmp_path):
    class Preempt(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step == 1 and args.process_index == 1:
                signal.raise_signal(signal.SIGTERM)
                while not self.manager.is_checkpoint_requested:  # a timer's thread sets it
                    os.sched_yield()

    def run():
        trainer = make_trainer(tmp_path, PLAN, enable_jit_checkpoint=True)
        trainer.add_callback(preempt := Preempt())
        callbacks = trainer.callback_handler.callbacks
        (preempt.manager,) = (x.jit_manager for x in callbacks if hasattr(x, "jit_manager"))
        preempt.manager.kill_wait = 0
        return trainer.train().global_step

    assert on_ranks(2, run) == [2, 2]
    assert files_in(tmp_path) == ["checkpoint-2"]
    assert {"optimizer", "trainer_state.json"} < set(files_in(tmp_path / "checkpoint-2"))


def test_a_failure_to_write_raises_on_every_rank(on_ranks, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "checkpoint-1/trainer_state.json").mkdir(parents=True)

    def run():
        trainer = make_trainer(tmp_path, PLAN, kind=shardplug_transformers.Trainer, **SAVING)
        with pytest.raises(FileExistsError):
            trainer.save_model(tmp_path / "file")
        with pytest.raises((IsADirectoryError, CollectiveError), match=r"trainer_state\.json"):
            trainer.train()

    on_ranks(2, run)
