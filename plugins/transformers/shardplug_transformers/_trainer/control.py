"""Makes the ranks stop, log, evaluate and save together, whichever rank's callback asked."""

import dataclasses
from typing import Any

import transformers
from transformers.trainer_jit_checkpoint import JITCheckpointCallback

import shardplug

# Not `on_log`, since a program may call `Trainer.log` on one rank alone.
_SHARED_EVENTS = ("on_substep_end", "on_step_end", "on_epoch_end", "on_evaluate")


def agree(control: Any) -> Any:
    """Set each flag of a `TrainerControl` that is set on any rank, and return it."""
    asked = [field.name for field in dataclasses.fields(control) if getattr(control, field.name)]
    for names in shardplug.group_of().exchange(asked):
        for name in names:
            setattr(control, name, True)
    return control


class CallbackHandler(transformers.trainer_callback.CallbackHandler):  # type: ignore[misc]
    """Agrees on the flags after the events at which the training loop acts on them."""

    def call_event(self, event: str, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        control = super().call_event(event, args, state, control, **kwargs)
        return agree(control) if event in _SHARED_EVENTS else control


class SaveOnSignal(transformers.TrainerCallback):  # type: ignore[misc]
    """Takes the place of the callback of `enable_jit_checkpoint`.

    That one saves at whichever event follows SIGTERM on its own rank. This one only asks for a
    checkpoint at the end of a step, where the ranks agree.
    """

    def __init__(self, original: JITCheckpointCallback) -> None:
        self.original = original

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        manager = self.original.jit_manager
        if manager.is_checkpoint_requested:
            manager.is_checkpoint_requested = False
            control.should_save = control.should_training_stop = True

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self.original.on_train_end(*args, **kwargs)  # it puts the signal's handler back
