"""`Trainer` and `TrainerMixin`."""

import functools
import os
import warnings
from typing import Any
from unittest import mock

import torch
import transformers
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn
from transformers.trainer import SCHEDULER_NAME
from transformers.trainer_utils import _is_peft_model

import shardplug
from shardplug_transformers._trainer import accelerator, arguments, control, fused_head, resuming

# transformers' own Trainer takes a folder of this name for an optimizer's state. So it fails to
# resume from our checkpoints, where it would otherwise go on with a new optimizer.
_OPTIMIZER_FOLDER = "optimizer"

shardplug.when_imported("trl.kernels", fused_head.split_by_token)


class TrainerMixin(transformers.Trainer):  # type: ignore[misc]
    """Makes a subclass of transformers' `Trainer` serve sharded models.

    Write `class MyTrainer(TrainerMixin, trl.SFTTrainer): pass`. Every rank makes the same calls
    with the same arguments, and gets the results of the one-process run. So a batch size is that
    of the whole batch. The first rank logs and writes.
    """

    serves_sharded_models = True

    def create_accelerator_and_postprocess(self) -> None:
        arguments.check(self.args)
        accelerator.become_one_process(self.args)
        super().create_accelerator_and_postprocess()
        self.accelerator.__class__ = accelerator.Accelerator  # Trainer has no way to ask for one
        self.gather_function = functools.partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )

    def _wrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        accelerator.check_one_process()
        if shardplug.group_of().size > 1 and not shardplug.module_groups(model):
            warnings.warn(
                "the model is not sharded, so every rank does all of the work. Give it to "
                "shardplug.parallelize first",
                stacklevel=1,
            )
        return super()._wrap_model(model, *args, **kwargs)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As in transformers. `resume_from_checkpoint=True` skips a save that was interrupted."""
        with shardplug.group_of().agreeing("Trainer.train") as facts:
            if resume_from_checkpoint is True:
                resume_from_checkpoint = resuming.last_whole_checkpoint(self.args.output_dir)
            facts["the checkpoint to resume from"] = resume_from_checkpoint or None
        self.callback_handler.__class__ = control.CallbackHandler
        if on_signal := self.pop_callback(control.JITCheckpointCallback):
            self.add_callback(control.SaveOnSignal(on_signal))
        result = super().train(resume_from_checkpoint, *args, **kwargs)
        self.accelerator.wait_for_everyone()  # the first rank may still be deleting checkpoints
        return result

    def hyperparameter_search(self, *args: Any, **kwargs: Any) -> Any:
        if shardplug.group_of().size > 1:
            raise NotImplementedError(
                "hyperparameter_search cannot run on several ranks, as each would draw trials of "
                "its own. Start a job for each trial"
            )
        return super().hyperparameter_search(*args, **kwargs)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        flags = self.control
        calls_back = flags.should_log or flags.should_evaluate or flags.should_save
        super()._maybe_log_save_evaluate(*args, **kwargs)
        if calls_back:
            control.agree(self.control)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        # All take the first rank's metrics, so that they pick the same best model.
        output = super().evaluation_loop(*args, **kwargs)
        numbers = {key: x for key, x in output.metrics.items() if isinstance(x, int | float)}
        output.metrics.update(shardplug.group_of().exchange(numbers)[0])
        return output

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        group = shardplug.group_of()
        output_dir = self.args.output_dir if output_dir is None else output_dir
        with group.agreeing("saving the model"):  # before the other ranks start to gather
            if self.args.should_save:
                os.makedirs(output_dir, exist_ok=True)
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        if not (isinstance(model, transformers.PreTrainedModel) or _is_peft_model(model)):
            state = model.state_dict() if state_dict is None else state_dict
            state_dict = shardplug.gather_state(state, keep=self.args.should_save)
        # With this flag the other ranks call `save_pretrained` too, which gathers the weights.
        all_save = mock.patch.object(self, "is_distributed_loading_by_transformers", True)
        with all_save, shardplug.collectives.agreeing([group], "saving the model", slow=True):
            super()._save(output_dir, state_dict)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with shardplug.group_of().reporting():  # only the first rank may fail
            super()._save_checkpoint(*args, **kwargs)
        self.accelerator.wait_for_everyone()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        folder = os.path.join(output_dir, _OPTIMIZER_FOLDER)
        shardplug.save({"optimizer": self._own_optimizer}, folder)
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), os.path.join(output_dir, SCHEDULER_NAME))

    def _save_rng_state(self, output_dir: str) -> None:
        if self.args.should_save:  # the ranks' generators are alike, so any number can resume
            super()._save_rng_state(output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        model = self.model if model is None else model
        if resuming.can_load_in_slices(model, resume_from_checkpoint):
            resuming.load_weights(model, resume_from_checkpoint)
        else:
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        if resuming.can_load_in_slices(self.model, best := self.state.best_model_checkpoint):
            resuming.load_weights(self.model, best)
        else:
            super()._load_best_model()

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        if os.path.isdir(folder := os.path.join(checkpoint, _OPTIMIZER_FOLDER)):
            shardplug.load({"optimizer": self._own_optimizer}, folder)
            scheduler = torch.load(os.path.join(checkpoint, SCHEDULER_NAME), weights_only=True)
            self.lr_scheduler.load_state_dict(scheduler)
        else:  # transformers' own Trainer wrote it, and `load_state_dict` cuts its whole state
            super()._load_optimizer_and_scheduler(checkpoint)

    @property
    def _own_optimizer(self) -> Any:
        """The optimizer inside accelerate's wrappers, of which each `train` may add one."""
        optimizer = self.optimizer
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        return optimizer


class Trainer(TrainerMixin):
    """Transformers' `Trainer` for a model from `shard_module` or `parallelize`.

    It takes the same arguments. Every rank makes the same calls, and gets the results of the
    one-process run. So a batch size is that of the whole batch. The first rank logs and writes.
    """
