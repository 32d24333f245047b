"""Finds the dicts and lists that hold a module's shards, and those among its arguments."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardplug import Group, PartialTensor, ShardedTensor, layout_of
from shardplug.rules import tensors_in
from shardplug_compile.borders import summed

_OURS = (ShardedTensor, PartialTensor)
_SIMPLE = {int, float, bool, str, type(None), torch.dtype, torch.device, Tensor, nn.Parameter}
_CLOSED = (Tensor, nn.Module, Group, type, FunctionType, ModuleType)
_DEEPEST = 8  # containers and objects within each other; a cache's tensors are 5 deep
version_of = torch._C._dynamo.guards.dict_version  # it changes with any write to a dict


class Places(NamedTuple):
    """What a search found. Shard `i` is `holders[i][keys[i]]`."""

    holders: list[Any]
    keys: list[Any]
    shards: list[Tensor]
    tuples: list[tuple[Any, Any, tuple[Any, ...]]]
    """The holder, the key and the value of each tuple that has a shard in it."""
    searched: list[Any]


def search(holders: list[Any]) -> Places:
    """Search dicts and lists, and the containers and objects in them. It takes any pending sum."""
    found, seen = Places([], [], [], [], []), set[int]()
    for _ in range(_DEEPEST):
        inner: list[Any] = []
        for holder in holders:
            for key, x in holder.items() if isinstance(holder, dict) else enumerate(holder):
                if (kind := type(x)) in _SIMPLE:
                    continue
                if kind is ShardedTensor or (isinstance(x, _OURS) and layout_of(summed(x))):
                    found.holders.append(holder)
                    found.keys.append(key)
                    found.shards.append(x)
                elif isinstance(x, tuple):
                    if any([layout_of(summed(each)) for each in tensors_in(x)]):  # noqa: C419
                        found.tuples.append((holder, key, x))
                    inner.append([item for item in x if not isinstance(item, Tensor)])
                elif not isinstance(x, _CLOSED) and id(x) not in seen:
                    seen.add(id(x))
                    inner += [x] * isinstance(x, dict | list)
                    inner += [vars(x)] if type(getattr(x, "__dict__", None)) is dict else []
        found.searched.extend(holders)
        holders = inner
    return found


class Tree:
    """A module's parameters and buffers. They are searched again only if something has changed."""

    def __init__(self, root: nn.Module) -> None:
        self._root, self._places = root, search([])
        self._frame: list[dict[str, Any]] = []  # each module's attributes, and its children
        self._state: Any = None

    @property
    def is_served(self) -> bool:
        """Whether the last call got parameters that lived only for it."""
        return self._state is None

    @contextmanager
    def places(self) -> Iterator[Places]:
        """Where the shards are. The block may swap them, and must then put them back."""
        served = [] if self._state == self._now() else self._search()
        try:
            yield self._places
        finally:
            for attributes, parameters in served:
                attributes["_parameters"] = parameters
            if served:  # what they served must not outlive the call
                self._places, self._state = search([]), None

    def _now(self) -> Any:
        """What a search depends on. The tables have no steady version, as the swaps write them."""
        tables = self._places.searched
        values = chain.from_iterable(map(dict.values, tables))
        return list(map(version_of, self._frame)), list(chain(*tables)), list(map(id, values))

    def _search(self) -> list[tuple[dict[str, Any], Any]]:
        """Returns the modules whose `_parameters` were set aside, with those.

        A fully sharded layer has a dict that serves other tensors than it holds. Torch's compiler
        would not ask it, so it gives way to a plain dict of what it serves.
        """
        modules, served = list(map(vars, self._root.modules())), []
        for attributes in modules:
            if type(own := attributes["_parameters"]).__getitem__ is not dict.__getitem__:
                served.append((attributes, own))
                attributes["_parameters"] = {name: own[name] for name in own}
        tables = [each[name] for each in modules for name in ("_parameters", "_buffers")]
        self._places = search(tables)._replace(searched=tables)
        self._frame = [*modules, *(each["_modules"] for each in modules)]
        self._state = self._now()
        return served
