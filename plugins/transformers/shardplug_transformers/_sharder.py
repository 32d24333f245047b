"""The sharder that `auto_plan` finds. What it needs is imported only when it has a model."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

import shardplug
from shardplug import Budget, ShardingPlan


class TransformersSharder(shardplug.Sharder):
    """Splits a Hugging Face model by the structure that a trace of it shows."""

    name = "transformers"
    module_types = ("transformers.modeling_utils.PreTrainedModel",)
    # Before the bundled sharders, which see only layers, and after any made for a certain module.
    priority = -50

    # One `auto_plan` may ask about several budgets, and tracing takes most of the time.
    _last: tuple[nn.Module, Any] | None = None

    def propose(self, module: nn.Module, budget: Budget) -> ShardingPlan:
        from shardplug_transformers._balance import plan_for
        from shardplug_transformers._survey import survey

        with _one_cpu_thread():
            if self._last is None or self._last[0] is not module:
                self._last = module, survey(module)
            return plan_for(self._last[1], budget)

    def shard(self, module: nn.Module) -> nn.Module:
        if not self.accepts(module):
            raise ValueError(
                f"the sharder {self.name!r} needs a PreTrainedModel, not a {type(module).__name__}"
            )
        ranks = tuple(shardplug.group_of(self.process_group).ranks)
        plan = self.propose(module, Budget(ranks, [0] * len(ranks)))
        self._last = None
        return shardplug.shard_module(module, plan, self.src_rank, self.process_group)


@contextlib.contextmanager
def _one_cpu_thread() -> Iterator[None]:
    """Use one CPU thread. Planning is thousands of ops that cost less than waking another."""
    threads = torch.get_num_threads()
    elsewhere = torch.get_default_device().type != "cpu"
    torch.set_num_threads(1)
    try:
        with torch.device("cpu") if elsewhere else contextlib.nullcontext():
            yield
    finally:
        torch.set_num_threads(threads)
