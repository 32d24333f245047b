"""Which parameter each part of an optimizer's saved state belongs to."""

import bisect
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from shardplug_checkpoint._manifest import Stored
from shardplug_checkpoint._values import Path, name_of


def is_state(value: Any) -> bool:
    """Whether it has the form of `Optimizer.state_dict()`."""
    if not (isinstance(value, dict) and isinstance(value.get("state"), Mapping)):
        return False
    groups = value.get("param_groups")
    return isinstance(groups, list) and all(isinstance(g, dict) and "params" in g for g in groups)


def slots(target: Any, saved: Any, optimizer: Any, path: Path) -> dict[Any, tuple[Any, Any]]:
    """For each saved parameter's key: its key in the target, and the parameter if it is known."""
    name = name_of((*path, "param_groups"))
    sizes = [[len(group["params"]) for group in each["param_groups"]] for each in (target, saved)]
    if sizes[0] != sizes[1]:
        raise ValueError(
            f"cannot load {name!r}: the groups have {sizes[0]} parameters, "
            f"but {sizes[1]} in the checkpoint"
        )
    for field in ("params", "param_names"):
        ours, theirs = (_joined(each["param_groups"], field) for each in (target, saved))
        if ours != theirs and set(ours) == set(theirs):
            raise ValueError(f"cannot load {name!r}: its parameters were saved in another order")
    own_keys, keys = (_joined(each["param_groups"], "params") for each in (target, saved))
    parameters = _joined(getattr(optimizer, "param_groups", []), "params")
    if len(parameters) != len(keys):
        parameters = [None] * len(keys)
    if any(x is not None and x.is_meta for x in parameters):
        raise ValueError(
            f"cannot load {name!r}: its parameters are on the meta device, and loading replaces "
            "those. Load the model first, and then build and load the optimizer"
        )
    return dict(zip(keys, zip(own_keys, parameters, strict=True), strict=True))


def check_fit(optimizer: Any, parameter: Tensor, state: dict[str, Stored]) -> None:
    """Refuse another parameter's state. Only torch's optimizers are known to keep its shape."""
    known = type(optimizer).__module__.startswith("torch.optim.")
    if not known or isinstance(optimizer, torch.optim.LBFGS):
        return
    factored = isinstance(optimizer, torch.optim.Adafactor)
    for name, stored in state.items():
        sizes = zip(stored.shape, parameter.shape, strict=False)
        fits = all(size == full or (factored and size == 1) for size, full in sizes)
        if stored.shape and not (fits and len(stored.shape) == parameter.ndim):
            raise ValueError(
                f"cannot load {name!r}: its parameter has the shape {list(parameter.shape)}, "
                f"but the checkpoint has {list(stored.shape)}"
            )


class Lookalikes:
    """Guesses parameters for an optimizer's `state_dict()`, which only numbers them.

    State is saved with the shape and cut of its parameter, and optimizers mostly keep the model's
    order. A wrong guess costs one move in `load_state_dict`, and changes no value.
    """

    def __init__(self, loaded: list[tuple[Stored, Tensor]]) -> None:
        self._by_cut: dict[Hashable, list[tuple[int, Tensor]]] = defaultdict(list)
        self._last = -1
        for index, (stored, target) in enumerate(loaded):
            if target.is_floating_point() or target.is_complex():
                self._by_cut[_cut(stored)].append((index, target))

    def take(self, state: list[Stored]) -> Tensor | None:
        """The next of the tensors being loaded that was saved as this state was."""
        largest = max(state, key=lambda each: len(each.shape) + each.shape.numel(), default=None)
        if largest is None or not (candidates := self._by_cut.get(_cut(largest))):
            return None
        later = bisect.bisect_right(candidates, self._last, key=lambda each: each[0])
        self._last, found = candidates[later % len(candidates)]
        return found


def _cut(stored: Stored) -> Hashable:
    return stored.shape, tuple(piece.box for piece in stored.pieces)


def _joined(groups: list[dict[str, Any]], field: str) -> list[Any]:
    return [item for group in groups for item in group.get(field, ())]
