"""The sharder that plans from a trace. A plugin subclasses it to give inputs and hints."""

import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

import shardplug
from shardplug import Budget, ShardingPlan
from shardplug_planner.balance import plan_for
from shardplug_planner.survey import Survey, survey
from shardplug_planner.trace import Inputs, quietly


class TracingSharder(shardplug.Sharder):
    """Splits a module by the structure that a trace of it shows."""

    name = "traced"
    # Before the bundled sharders, which see only layers, and after any made for a certain module.
    priority = -50

    # One `auto_plan` may ask about several budgets, and tracing takes most of the time.
    _last: tuple[nn.Module, Survey] | None = None

    def examples(self, module: nn.Module) -> Iterator[Inputs]:
        """Calls to try, as `(args, kwargs)`, for the model or for a part of it that has not run.

        By default it guesses that the module takes hidden states.
        """
        widths = (x.in_features for x in module.modules() if isinstance(x, nn.Linear))
        if (width := next(widths, None)) and type(module).forward is not nn.Module.forward:
            # What a layer needs beside its input, such as a mask, is often allowed to be None.
            accepted = inspect.signature(type(module).forward).parameters.values()
            count = sum(
                x.kind is x.POSITIONAL_OR_KEYWORD and x.default is x.empty for x in accepted
            )
            yield (torch.zeros(1, 4, width), *[None] * (count - 2)), {}

    def prepare(self, copy: nn.Module) -> None:
        """Change the copy that is about to be traced, so that it runs on the CPU."""

    def vocabularies(self, model: nn.Module) -> Iterable[str]:
        """The paths of the token embeddings and output heads, which are split by token."""
        return ()

    def hints(self, model: nn.Module) -> Iterable[tuple[int, dict[str, tuple[int, int]]]]:
        """Blocks to use where the trace does not get through, as `(units, members)`.

        For each parameter's path, `members` has the dim to cut and the number of projections that
        lie end to end in it. A block is used if its last member never ran, and none is in another.
        """
        return ()

    def propose(self, module: nn.Module, budget: Budget) -> ShardingPlan:
        with quietly():
            if self._last is None or self._last[0] is not module:
                self._last = module, survey(module, self, budget.example_inputs)
            return plan_for(self._last[1], budget)

    def shard(self, module: Any) -> nn.Module:
        if not self.accepts(module):
            raise ValueError(
                f"the sharder {self.name!r} is not for a {type(module).__name__}. "
                "`shardplug list-sharders` says what each one is for"
            )
        ranks = tuple(shardplug.group_of(self.process_group).ranks)
        plan = self.propose(module, Budget(ranks, [0] * len(ranks)))
        self._last = None
        return shardplug.shard_module(module, plan, self.src_rank, self.process_group)
