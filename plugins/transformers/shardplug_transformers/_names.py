"""Matches the tensors in the files with a model's, by transformers' own renamings and merges."""

import copy
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import conversion_mapping, core_model_loading
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from shardplug_transformers._stored import Stored, copy_box, read_header, read_pickle

#: The tensors that a conversion reads, each with its key and the pattern that it matched.
_Sources = list[tuple[str, str, Stored]]


def stored_tensors(files: dict[Path, set[str]], weights_only: bool = True) -> dict[str, Stored]:
    """The tensors in all the files. Of two with one name the later counts, as in transformers."""
    found: dict[str, Stored] = {}
    for path, listed in files.items():
        header = read_pickle(path, weights_only) if path.suffix == ".bin" else read_header(path)
        if absent := listed - header.keys():
            raise ValueError(f"{path} lacks {min(absent)!r}, which the index says it holds")
        found |= sorted(header.items())
    return found


def match(
    model: Any,
    stored: dict[str, Stored],
    key_mapping: dict[str, str] | None = None,
    check_shapes: bool = True,
) -> tuple[dict[str, Stored], list[str]]:
    """What to load for each key of the state dict, and the stored keys that have no place."""
    state, prefix = model.state_dict(), model.base_model_prefix
    rules = conversion_mapping.get_model_conversion_mapping(model, key_mapping)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    found, unused, merges = {}, [], dict[str, _Sources]()
    for key in sorted(stored, key=core_model_loading.dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        if name not in state:
            unused.append(key)
        elif pattern is None:
            found[name] = stored[key]
        else:
            merges.setdefault(name, []).append((key, pattern, stored[key]))
    for name, sources in merges.items():
        found |= _converted(model, name, by_pattern[sources[0][1]], sources)
    if check_shapes and (wrong := mismatches(model, found)):
        raise ValueError(next(iter(wrong.values())))
    return found, unused


def mismatches(model: Any, sources: dict[str, Stored]) -> dict[str, str]:
    """Each key whose source has another shape than the model's tensor, with a text that says so."""
    state = model.state_dict()
    return {
        name: f"{x.where} gives {name!r} the shape {list(x.shape)}, but the config asks for "
        f"{list(state[name].shape)}"
        for name, x in sources.items()
        if name in state and x.shape != state[name].shape
    }


def _converted(model: Any, name: str, rule: Any, sources: _Sources) -> dict[str, Stored]:
    """What one of transformers' conversions makes of its sources, still unread."""

    def convert(form: Callable[[Stored], Any]) -> dict[str, Any]:
        converter = copy.deepcopy(rule)
        for key, pattern, x in sources:
            converter.add_tensor(name, key, pattern, functools.partial(form, x))
        results = converter.convert(name, model=model, config=model.config)
        return {key: x[0] if isinstance(x, list) else x for key, x in results.items()}

    first = sources[0][2]
    try:
        return convert(lambda x: x)
    except (TypeError, AttributeError):
        pass  # it does more than join, cut or transpose, so these tensors must be read whole
    try:
        outline = convert(lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"))
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"cannot make {name!r} from {first.where}: {error}") from error

    def fill(key: str, out: Tensor, at: Sequence[int]) -> None:
        copy_box(convert(Stored.read)[key], out, at)

    return {
        key: Stored(x.shape, x.dtype, first.where, functools.partial(fill, key))
        for key, x in outline.items()
    }
