"""Makes `generate` stop on all ranks together.

Each rank has its own clock, and a user's criterion may watch anything, such as a request that was
cancelled on one rank. So a sequence is finished as soon as any rank says that it is.
"""

import functools
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
import transformers
from torch import Tensor, nn
from transformers.generation import stopping_criteria as stock

import shardplug
from shardplug import Group

# These read only the tokens and scores, which are the same on every rank.
_SAME_ON_ALL_RANKS = (
    stock.MaxLengthCriteria,
    stock.EosTokenCriteria,
    stock.StopStringCriteria,
    stock.ConfidenceCriteria,
)
_outer_groups: WeakKeyDictionary[nn.Module, Sequence[Group]] = WeakKeyDictionary()


def note_root(root: nn.Module, models: Sequence[nn.Module]) -> None:
    """Remember the groups of a wrapper such as PEFT's, whose `generate` is its model's."""
    _outer_groups.update(dict.fromkeys(models, shardplug.module_groups(root)))


def _groups_of(model: Any) -> list[Group]:
    own = shardplug.module_groups(model) if isinstance(model, nn.Module) else ()
    groups = dict.fromkeys([*own, *_outer_groups.get(model, ())])
    return [group for group in groups if group.size > 1]


def stop_together() -> None:
    """Wrap the methods of `generate` that make its criteria and its assistant."""
    mixin = transformers.GenerationMixin
    make_criteria, make_assistant = mixin._get_stopping_criteria, mixin._get_candidate_generator

    @functools.wraps(make_criteria)
    def criteria(self: Any, *args: Any, **kwargs: Any) -> Any:
        made = make_criteria(self, *args, **kwargs)
        if any(type(each) not in _SAME_ON_ALL_RANKS for each in made) and (
            groups := _groups_of(self)
        ):
            made = _AgreedCriteria(made)
            made.groups = groups
        return made

    @functools.wraps(make_assistant)
    def assistant(self: Any, *args: Any, **kwargs: Any) -> Any:
        made = make_assistant(self, *args, **kwargs)
        # An assistant that is whole on each rank would cut its drafts short by that rank's clock.
        if (
            hasattr(made, "assistant_model")
            and hasattr(made, "generation_config")
            and _groups_of(self)
        ):
            made.generation_config.max_time = None
        return made

    mixin._get_stopping_criteria, mixin._get_candidate_generator = criteria, assistant


class _AgreedCriteria(stock.StoppingCriteriaList):  # type: ignore[misc]
    """Criteria of which some may answer differently on each rank."""

    groups: Sequence[Group]

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        alike = stock.StoppingCriteriaList(x for x in self if type(x) in _SAME_ON_ALL_RANKS)
        own = stock.StoppingCriteriaList(x for x in self if type(x) not in _SAME_ON_ALL_RANKS)
        # With plain tokens, a criterion can read them on one rank alone.
        verdict = own(shardplug.full_tensor(input_ids), scores, **kwargs)
        votes = shardplug.full_tensor(verdict).to(torch.int32)
        for group in self.groups:
            group.all_reduce(votes)
        return alike(input_ids, scores, **kwargs) | (votes > 0)
