"""The sharder that `auto_plan` finds. It gives the planner inputs and hints."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

import shardplug
from shardplug import Budget, ShardingPlan
from shardplug_transformers import _hints


class TransformersSharder(shardplug.TracingSharder):
    """Splits a Hugging Face model by the structure that a trace of it shows."""

    name = "transformers"
    module_types = ("transformers.modeling_utils.PreTrainedModel",)

    def examples(self, module: nn.Module) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
        if self.accepts(module):
            yield from (((), keywords) for keywords in _hints.calls(module))
        yield from super().examples(module)

    def prepare(self, copy: nn.Module) -> None:
        _hints.use_plain_kernels(copy)

    def vocabularies(self, model: nn.Module) -> Iterable[str]:
        return _hints.vocabularies(model)

    def hints(self, model: nn.Module) -> Iterable[tuple[int, dict[str, tuple[int, int]]]]:
        return _hints.blocks(model)

    def propose(self, module: nn.Module, budget: Budget) -> ShardingPlan:
        import transformers

        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()
        try:
            return super().propose(module, budget)
        finally:
            transformers.logging.set_verbosity(verbosity)
