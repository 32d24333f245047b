"""Makes transformers' own Trainer raise where it would go wrong with a sharded model."""

import functools
from typing import Any

from torch import nn

import shardplug

_USE_OURS = (
    "Use shardplug_transformers.Trainer, which takes the same arguments. For a subclass, write "
    "`class MyTrainer(shardplug_transformers.TrainerMixin, {name})`"
)


@functools.cache
def guard_stock_trainer() -> None:
    """Wrap the method that sees the model before each run, once Trainer has been imported."""
    shardplug.when_imported("transformers.trainer", _guard)


def _guard(module: Any) -> None:
    wrap_model = module.Trainer._wrap_model

    @functools.wraps(wrap_model)
    def _wrap_model(
        self: Any, model: nn.Module, training: bool = True, *args: Any, **kwargs: Any
    ) -> Any:
        if not getattr(self, "serves_sharded_models", False) and shardplug.module_groups(model):
            _check(self, training)
        return wrap_model(self, model, training, *args, **kwargs)

    module.Trainer._wrap_model = _wrap_model


def _check(trainer: Any, training: bool) -> None:
    """Raise unless it saves no checkpoints and sees one process, as on CPUs without `use_cpu`."""
    args, name = trainer.args, type(trainer).__name__
    if args.world_size > 1:
        why = "it would give each rank a batch of its own, and the ranks must all get the same"
    elif training and args.save_strategy != "no" and not args.save_only_model:
        why = "it cannot save a checkpoint of one"
    else:
        return
    raise RuntimeError(f"{name} cannot run a sharded model: {why}. {_USE_OURS.format(name=name)}")
