"""Shards unmodified Hugging Face models: `shard_module(model, auto_plan(model))`.

Importing this package imports neither transformers nor torch.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

import shardplug

if TYPE_CHECKING:
    from collections.abc import Iterator

    from shardplug_transformers._load import from_pretrained
    from shardplug_transformers._trainer.trainer import Trainer, TrainerMixin

__all__ = ["Trainer", "TrainerMixin", "from_pretrained"]


@shardplug.hookimpl
def shardplug_sharders() -> list[type[shardplug.Sharder]]:
    from shardplug_transformers._sharder import TransformersSharder

    return [TransformersSharder]


@shardplug.hookimpl
def shardplug_module_sharded(module: Any) -> None:
    from shardplug_transformers._adapting import adapt_libraries

    adapt_libraries(module)


@shardplug.hookimpl
def shardplug_module_compiled(module: Any) -> None:
    from shardplug_transformers._adapting import adapt_to_compiling

    adapt_to_compiling(module)


@shardplug.hookimpl(optionalhook=True)
def shardplug_sample_modules() -> Iterator[Any]:
    from shardplug_transformers._samples import samples

    return samples()


@shardplug.hookimpl
def shardplug_commands(commands: Any) -> None:
    from shardplug_transformers._cli import add_commands

    add_commands(commands)


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'shardplug_transformers' has no attribute {name!r}")
        module = "_load" if name == "from_pretrained" else "_trainer.trainer"
        return getattr(import_module(f"{__name__}.{module}"), name)
