"""Hooks that make a module's state of the sharded tensors that it holds as plain attributes."""

from collections.abc import Iterator, MutableMapping
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

import shardplug
from shardplug import ShardedTensor
from shardplug_modules import paths

# The latest `load_state_dict` call, known by its list of missing keys, and the keys seen in it.
_latest = ContextVar[tuple[list[str], set[str]] | None]("latest load", default=None)


def state_dict_hook(
    module: nn.Module, destination: MutableMapping[str, Any], prefix: str, local_metadata: Any
) -> None:
    """Add the sharded tensors that a module and its submodules hold as plain attributes.

    Pass it to `module.register_state_dict_post_hook`.
    """
    for key, _, _, value in _attributes(module, prefix):
        if isinstance(value, ShardedTensor):
            destination[key] = value


def pre_load_state_dict_hook(
    module: nn.Module,
    state_dict: MutableMapping[str, Any],
    prefix: str,
    local_metadata: dict[str, Any],
    strict: bool,
    missing_keys: list[str],
    unexpected_keys: list[str],
    error_msgs: list[str],
) -> None:
    """Load what `state_dict_hook` saves. Pass it to `module.register_load_state_dict_pre_hook`.

    A sharded attribute is loaded as a buffer would be, and keeps its layout. Any other attribute,
    such as one that is still None, is set to the sharded tensor that was saved under its name.
    """
    assign, seen = local_metadata.get("assign_to_params_buffers", False), _seen_in(missing_keys)
    for key, owner, name, own in _attributes(module, prefix):
        # Keys are taken out of the dict, which is torch's copy, so that they are not "unexpected".
        if not isinstance(own, ShardedTensor):
            if isinstance(state_dict.get(key), ShardedTensor):
                setattr(owner, name, state_dict.pop(key))
                seen.add(key)
            continue
        if key in state_dict:
            try:
                setattr(owner, name, _loaded(own, state_dict.pop(key), assign))
            except (TypeError, ValueError, RuntimeError) as error:
                error_msgs.append(f"cannot load {key!r}: {error}")
        elif strict and key not in seen:
            missing_keys.append(key)
        seen.add(key)


def _attributes(root: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module, str, Any]]:
    """Yield the key, module, name and value of each attribute that torch has not registered."""
    for path, module in paths.modules_of(root).items():
        for name, value in list(vars(module).items()):
            yield prefix + paths.join(path, name), module, name, value


def _seen_in(missing_keys: list[str]) -> set[str]:
    """The keys that hooks have dealt with in this call.

    A submodule may have the hook too, and must not report the keys that its parent took as missing.
    """
    latest = _latest.get()
    if latest is None or latest[0] is not missing_keys:
        _latest.set(latest := (missing_keys, set()))
    return latest[1]


def _loaded(own: ShardedTensor, saved: Any, assign: bool) -> Tensor:
    """`own` with the saved values, or the sharded tensor that is to take its place."""
    if not isinstance(saved, Tensor):
        raise TypeError(f"it is a tensor, but a {type(saved).__name__} in the state dict")
    if saved.shape != own.shape:
        raise ValueError(
            f"its shape is {list(own.shape)}, but {list(saved.shape)} in the state dict"
        )
    with torch.no_grad():
        if not assign and not own.is_meta:
            return own if saved is own else own.copy_(saved)
        if isinstance(saved, ShardedTensor):
            return saved
        # As a plain tensor, it would be left out of the next state dict.
        layout = shardplug.layout_of(own)
        assert layout is not None
        return shardplug.reshard(saved, layout).requires_grad_(own.requires_grad)
