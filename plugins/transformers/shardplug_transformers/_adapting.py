"""Wraps methods of transformers and PEFT when a module is sharded, without importing either."""

import functools

from torch import nn

import shardplug
from shardplug_transformers._experts import serve_traced_experts
from shardplug_transformers._sharder import TransformersSharder
from shardplug_transformers._trainer.stock import guard_stock_trainer


def adapt_libraries(root: nn.Module) -> None:
    """Adapt the libraries that a module which has just been sharded uses, or may come to use."""
    _adapt_peft()  # adapters go on any module, and often after it is sharded
    guard_stock_trainer()  # it trains any module too
    if models := list(filter(TransformersSharder.accepts, root.modules())):
        from shardplug_transformers._mixtures import sum_mixtures_once
        from shardplug_transformers._stopping import note_root

        _adapt_transformers()
        note_root(root, models)
        sum_mixtures_once(root)


def adapt_to_compiling(module: nn.Module) -> None:
    """Adapt transformers to a module that has just been compiled."""
    serve_traced_experts(module)
    if TransformersSharder.accepts(module) and hasattr(module, "generate"):
        from shardplug_transformers._decoding import compile_only_decoding

        compile_only_decoding(module)


@functools.cache
def _adapt_peft() -> None:
    def adapt(_: object) -> None:
        from shardplug_transformers._peft import adapt_peft

        adapt_peft()

    shardplug.when_imported("peft", adapt)


@functools.cache
def _adapt_transformers() -> None:
    from shardplug_transformers import _cache, _replacing, _saving, _stopping

    _cache.split_static_caches()
    _stopping.stop_together()
    _saving.gather_when_saving()
    _replacing.keep_resized_heads_split()
    _replacing.keep_loaded_tensors_split()
