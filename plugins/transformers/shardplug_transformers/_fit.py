"""Checks how well the tensors in the files fit a model."""

import itertools
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from shardplug_transformers import _names
from shardplug_transformers._stored import Stored

_LAYER_NUMBER = re.compile(r"\.\d+\.")


def take_mismatched(
    model: Any, sources: dict[str, Stored], allowed: bool
) -> dict[str, tuple[torch.Size, torch.Size]]:
    """Remove the sources that do not fit, and return their shapes beside the model's."""
    if wrong := _names.mismatches(model, sources):
        text = next(iter(wrong.values()))
        if not allowed:
            raise ValueError(
                f"{text}. To start it from random values, pass ignore_mismatched_sizes=True"
            )
        others = f", like {len(wrong) - 1} more," if len(wrong) > 1 else ""
        warnings.warn(f"{text}. It{others} starts from random values, so train it", stacklevel=3)
    state = model.state_dict()
    return {key: (sources.pop(key).shape, state[key].shape) for key in wrong}


def missing(model: Any, *found: Iterable[str]) -> list[str]:
    """The parameters that none of these keys name, though a file of this model should have them."""
    state = model.state_dict(keep_vars=True)
    stored = {id(state[key]) for key in itertools.chain(*found) if key in state}
    return [
        path
        for path, x in model.named_parameters()
        if id(x) not in stored and not _matches(path, model._keys_to_ignore_on_load_missing)
    ]


def check_missing(model: Any, missing: list[str], sources: dict[str, Stored], where: Path) -> None:
    """Warn if the files lack a head that the saved model did not have. Raise if they lack more."""
    if not missing:
        return
    more = f" and {len(missing) - 1} more" if missing[1:] else ""
    text, kind = f"{where} lacks {missing[0]!r}{more}", type(model).__name__
    same_class = kind in (model.config.architectures or [kind])
    if same_class or not sources or any(map(_LAYER_NUMBER.search, missing)):
        raise ValueError(f"{text}, which {kind} needs")
    warnings.warn(f"{text}. They start from random values, so train them", stacklevel=3)


def check_unused(model: Any, unused: list[str], where: Path) -> None:
    """Warn of a stored tensor that differs from one of the model's only in its layer's number."""
    unnumbered = {_LAYER_NUMBER.sub(".*.", key) for key in model.state_dict()}
    for key in unexpected(model, unused):
        if _LAYER_NUMBER.sub(".*.", key) in unnumbered:
            text = f"{where} has more layers than the config: {key!r} is unused"
            warnings.warn(text, stacklevel=3)
            return


def unexpected(model: Any, unused: list[str]) -> list[str]:
    """The unused keys, less those that the model's class knows to be in older files."""
    return [key for key in unused if not _matches(key, model._keys_to_ignore_on_load_unexpected)]


def _matches(key: str, patterns: Iterable[str] | None) -> bool:
    return any(re.search(pattern, key) for pattern in patterns or ())
