"""Pairs a state with a checkpoint's, and plans every change to it without making one."""

import copy
import difflib
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Mapping, MutableMapping
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor, nn

import shardplug
from shardplug_checkpoint import _blanks, _optimizers, _tensors, _values
from shardplug_checkpoint._manifest import Stored
from shardplug_checkpoint._values import Path, contains, is_stateful, leaves, name_of

#: Makes a new tensor to load a stored one into.
Maker = Callable[[Stored], Tensor]

_CONVERTIBLE = {torch.float16, torch.bfloat16, torch.float32, torch.float64}


@dataclass
class Fill:
    """A tensor to fill. `tied` has the other keys that lead to it, if they were saved apart."""

    name: str
    stored: Stored
    target: Tensor
    tied: dict[str, Stored] = field(default_factory=dict)


class Matching:
    """The plan of a load. The caller copies data into each of `fills`, and then calls `finish`.

    Throughout, `target` is a part of the user's state, `saved` is the checkpoint's value at the
    same `path`, and `owned` says that `target` came from an object's `state_dict()`.
    """

    def __init__(self, state: Any, saved: Any, group: shardplug.Group | None) -> None:
        self.fills: dict[Hashable, Fill] = {}
        self._spread: Maker = partial(_blanks.spread, group=group)
        self._edits: list[Callable[[], object]] = []
        # Optimizers are matched last, as their new state is laid out like the other tensors.
        self._optimizers: list[Callable[[_optimizers.Lookalikes], None]] = []
        self._outer: _values.Outer = {}  # the objects whose state is being matched
        _values.check_nesting(state, (), self._outer)
        self._match(state, saved, (), owned=False)
        lookalikes = _optimizers.Lookalikes([(x.stored, x.target) for x in self.fills.values()])
        for match in self._optimizers:
            match(lookalikes)

    def finish(self) -> None:
        """Put plain values and new tensors in their places, and hand objects their state."""
        with torch.no_grad():
            for edit in self._edits:
                edit()

    def _match(self, target: Any, saved: Any, path: Path, owned: bool) -> Any:
        """What will stand in `target`'s place."""
        if isinstance(target, Tensor):
            return self._tensor(target, saved, name_of(path))
        if is_stateful(target):
            return self._object(target, saved, path)
        if _optimizers.is_state(target) and _optimizers.is_state(saved):
            return self._optimizer(target, saved, path, optimizer=None)
        has_tensors = contains(target, Tensor)
        if isinstance(target, Mapping) and (isinstance(saved, dict) or has_tensors or not path):
            plain = bool(path) and not has_tensors and not contains(saved, Stored)
            if not (plain and owned):
                _require_keys(target, saved, path)
            return self._dict(target, saved, path, owned, everything=owned or plain or not target)
        if not has_tensors:
            return self._build(saved, path, self._spread, like=target)
        if not isinstance(saved, list | tuple) or len(saved) != len(target):
            raise _mismatch(name_of(path), f"a sequence of {len(target)}", saved)
        pairs = enumerate(zip(target, saved, strict=True))
        items = [self._match(*pair, (*path, index), owned) for index, pair in pairs]
        if isinstance(target, list):
            self._edits.append(partial(target.__setitem__, slice(None), items))
            return target
        return getattr(target, "_make", tuple)(items)

    def _dict(self, target: Any, saved: Any, path: Path, owned: bool, everything: bool) -> Any:
        """Match the keys that `target` has, or with `everything` all that were saved."""
        if not isinstance(target, MutableMapping):
            raise TypeError(f"cannot load {name_of(path)!r}: a {type(target).__name__} is frozen")
        keys = [key for key in target if key in saved]
        keys += [key for key in saved if everything and key not in target]
        items = {key: self._match(target.get(key), saved[key], (*path, key), owned) for key in keys}
        self._edits.append(partial(_refill, target, items))
        return target

    def _object(self, target: Any, saved: Any, path: Path) -> Any:
        """Match an object's `state_dict()`, and plan to hand that back to it."""
        options, module = {}, isinstance(target, nn.Module)
        if module and any(x.is_meta for x in (*target.parameters(), *target.buffers())):
            state, options = _values.state_of(target, path, keep_vars=True), {"assign": True}
        else:
            state = _values.state_of(target, path)
        outer, self._outer = self._outer, _values.inside(target, path, self._outer)
        _values.check_nesting(state, path, self._outer)
        if _optimizers.is_state(state) and _optimizers.is_state(saved):
            self._optimizer(state, saved, path, target)
        elif isinstance(state, Mapping):
            _require_keys(state, saved, path)
            if module and (extra := [key for key in saved if key not in state]):
                raise KeyError(
                    f"the checkpoint has {name_of((*path, extra[0]))!r}, which the module lacks. "
                    "To load only some keys, pass the module's state_dict() instead"
                )
            self._dict(state, saved, path, owned=True, everything=True)
        else:
            state = self._match(state, saved, path, owned=True)
        self._outer = outer
        self._edits.append(partial(target.load_state_dict, state, **options))
        return target

    def _optimizer(self, target: Any, saved: Any, path: Path, optimizer: Any) -> Any:
        """Its state comes from the checkpoint, as an optimizer has none before its first step."""
        slots = _optimizers.slots(target, saved, optimizer, path)
        pairs = enumerate(zip(target["param_groups"], saved["param_groups"], strict=True))
        groups = [
            self._dict(*pair, (*path, "param_groups", index), owned=True, everything=True)
            for index, pair in pairs
        ]
        states: dict[Any, Any] = {}
        items = {"state": states, "param_groups": groups}
        for key in [key for key in saved if key not in items]:
            items[key] = self._match(target.get(key), saved[key], (*path, key), owned=True)
        self._edits.append(partial(_refill, target, items))

        def match(lookalikes: _optimizers.Lookalikes) -> None:
            for key in dict.fromkeys([*slots, *saved["state"]]):
                if key not in saved["state"]:
                    continue
                own_key, parameter = slots.get(key, (key, None))
                old, new = target["state"].get(own_key), saved["state"][key]
                where = (*path, "state", key)
                stored = {name_of(p): x for p, x in leaves(new, Stored, where) if type(x) is Stored}
                if parameter is None:
                    parameter = lookalikes.take(list(stored.values()))
                else:
                    _optimizers.check_fit(optimizer, parameter, stored)
                make = self._spread
                if parameter is not None:
                    make = partial(_blanks.optimizer_state, parameter=parameter)
                states[key] = self._rebuild(old, new, where, make)

        self._optimizers.append(match)
        return target

    def _rebuild(self, old: Any, saved: Any, path: Path, make: Maker) -> Any:
        """One parameter's state, in the memory of the state that it has now where there is some."""
        if isinstance(saved, Stored) and isinstance(old, Tensor):
            return self._tensor(old, saved, name_of(path))
        if isinstance(saved, dict) and isinstance(old, dict):
            return {k: self._rebuild(old.get(k), v, (*path, k), make) for k, v in saved.items()}
        return self._build(saved, path, make)

    def _build(self, saved: Any, path: Path, make: Maker, like: Any = None) -> Any:
        """A new value from a saved one. Its containers get the classes of those in `like`.

        A checkpoint has only dicts, lists and tuples, but a scheduler needs its `Counter` back.
        """
        if isinstance(saved, Stored):
            fill = Fill(name_of(path), saved, make(saved))
            self.fills[object()] = fill
            return fill.target
        if isinstance(saved, dict):
            old = like if isinstance(like, dict) else {}
            new = copy.copy(old) if type(old) in (Counter, OrderedDict, defaultdict) else {}
            new.clear()
            for key, item in saved.items():
                new[key] = self._build(item, (*path, key), make, old.get(key))
            return new
        if isinstance(saved, list | tuple):
            olds = like if isinstance(like, list | tuple) else ()
            pairs = enumerate(zip(saved, chain(olds, repeat(None)), strict=False))
            items = [self._build(item, (*path, i), make, old) for i, (item, old) in pairs]
            named = type(saved) is tuple and hasattr(olds, "_make") and len(olds) == len(saved)
            return like._make(items) if named else type(saved)(items)
        if isinstance(like, Enum) and isinstance(saved, int | float | str | bytes):
            # Members are compared with `is`, which an equal number or string would fail.
            members: dict[object, Enum] = {member: member for member in type(like)}
            return members.get(saved, saved)
        return saved

    def _tensor(self, x: Tensor, saved: Any, name: str) -> Tensor:
        """Plan to fill `x`. Returns it, or its replacement if it is on the meta device."""
        _check_fillable(x, saved, name)
        # A guarded copy is loaded through a new tensor, as only an op writes through to its base.
        indirect = isinstance(x, shardplug.ShardedTensor) and x.is_guarded_copy
        identity = id(x) if indirect else _tensors.identity(x)
        if fill := self.fills.get(identity):
            if fill.stored is not saved:
                fill.tied[name] = saved
        else:
            target = _blanks.like(x, x.dtype) if x.is_meta or indirect else x
            if x.is_meta and isinstance(x, nn.Parameter):
                target = nn.Parameter(target, x.requires_grad)
            elif x.is_meta:
                target.requires_grad_(x.requires_grad)
            elif indirect:
                self._edits.append(partial(x.copy_, target))
            fill = self.fills[identity] = Fill(name, saved, target)
        return fill.target if x.is_meta else x


def _check_fillable(x: Tensor, saved: Any, name: str) -> None:
    _tensors.check_storable(x, name)
    if isinstance(x, shardplug.PartialTensor):
        raise TypeError(f"cannot load into {name!r}, a PartialTensor: pass its full_tensor()")
    if pending := shardplug.pending_groups(x):
        raise TypeError(
            f"cannot load into {name!r}, whose sum over ranks {list(pending[0].ranks)} is still "
            "pending: pass unshard(x, *pending_groups(x))"
        )
    if not isinstance(saved, Stored) or saved.shape != x.shape:
        raise _mismatch(name, f"a tensor of shape {list(x.shape)}", saved)
    if saved.dtype != x.dtype and not {saved.dtype, x.dtype} <= _CONVERTIBLE:
        raise ValueError(
            f"cannot load {name!r}: it is {x.dtype}, but {saved.dtype} in the checkpoint. "
            "Only floating-point types are converted"
        )
    local = _tensors.local(x)
    if any(size > 1 and not local.stride(dim) for dim, size in enumerate(local.shape)):
        raise ValueError(f"cannot load into {name!r}: it is expanded, so its elements overlap")


def _refill(target: MutableMapping[Any, Any], items: dict[Any, Any]) -> None:
    """Make `target` hold exactly these items."""
    for key in [key for key in target if key not in items]:
        del target[key]
    for key, item in items.items():  # a Counter's `update` would add
        target[key] = item


def _require_keys(target: Mapping[Any, Any], saved: Any, path: Path) -> None:
    """Raise unless the checkpoint has every key of `target`."""
    if not isinstance(saved, dict):
        raise _mismatch(name_of(path), "a dict", saved)
    if missing := [key for key in target if key not in saved]:
        nearest = difflib.get_close_matches(str(missing[0]), list(map(str, saved)), 1)
        more = f", nor {len(missing) - 1} more of the keys beside it" * (len(missing) > 1)
        hint = f"Did you mean {nearest[0]!r}?" if nearest else f"It has {list(saved)[:5]} there"
        raise KeyError(f"the checkpoint has no {name_of((*path, missing[0]))!r}{more}. {hint}")


def _mismatch(name: str, expected: str, saved: Any) -> ValueError:
    found = f"a {type(saved).__name__}"
    if isinstance(saved, Stored):
        found = f"a tensor of shape {list(saved.shape)}"
    elif isinstance(saved, list | tuple):
        found += f" of {len(saved)}"
    return ValueError(f"cannot load {name!r}: it is {expected}, but {found} in the checkpoint")
