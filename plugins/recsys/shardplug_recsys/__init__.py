"""Embedding tables for recommenders: sharded, with sparse updates fused into backward."""

from collections.abc import Iterator
from typing import Any

import shardplug
from shardplug_recsys import _kernels, _samples
from shardplug_recsys._collections import EmbeddingBagCollection, EmbeddingCollection
from shardplug_recsys._optimizer import FusedOptimizer
from shardplug_recsys._planner import TablePlan
from shardplug_recsys._sharder import EmbeddingBagSharder

__all__ = [
    "EmbeddingBagCollection",
    "EmbeddingBagSharder",
    "EmbeddingCollection",
    "FusedOptimizer",
    "TablePlan",
]

shardplug.require_api("1.0")


@shardplug.hookimpl
def shardplug_sharders() -> list[type[shardplug.Sharder]]:
    return [EmbeddingBagSharder]


@shardplug.hookimpl(optionalhook=True)
def shardplug_sample_modules() -> Iterator[Any]:
    return _samples.samples()


@shardplug.hookimpl
def shardplug_status() -> str:
    if _kernels.COMPILED:
        return "compiled kernels update float32 tables on the CPU"
    return "no compiled kernels, so updates are slower. Reinstall it with a C compiler"
