"""The hooks that a plugin may implement. Mark each with `@shardplug.hookimpl`.

None of them runs while tensors compute: their answers are kept in tables.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import pluggy

from shardplug.errors import PluginError

if TYPE_CHECKING:
    from functools import partial

    from torch import nn

    from shardplug._collectives.group import Group
    from shardplug._collectives.transport import Transport
    from shardplug._layout.specs import ShardingSpec
    from shardplug._plan import Sharder

hookimpl = pluggy.HookimplMarker("shardplug")
_hookspec = pluggy.HookspecMarker("shardplug")

#: The minor number rises when plugins gain something, and the major one when they must change.
API_VERSION = "1.0"


def require_api(version: str) -> None:
    """Refuse to go on unless this shardplug serves plugins written for `version` of the API.

    Call it first in a plugin's module, before any line that another version would trip over.
    """
    if not (isinstance(version, str) and re.fullmatch(r"\d+(\.\d+)?", version)):
        raise ValueError(f"an API version is a string such as {API_VERSION!r}, not {version!r}")
    needed, ours = (tuple(map(int, text.split("."))) for text in (version, API_VERSION))
    if needed[0] != ours[0] or needed > ours:
        raise PluginError(
            None,
            f"it needs version {version} of the plugin API, and this shardplug has {API_VERSION}. "
            f"Upgrade {'shardplug' if needed > ours else 'the plugin'}",
        )


@_hookspec
def shardplug_ops() -> Iterable[Callable[..., Any]] | None:
    """Functions marked by `sharded_op`, beyond those that are attributes of the plugin."""


@_hookspec
def shardplug_sharders() -> Iterable[type[Sharder]] | None:
    """`Sharder` subclasses, each with a `name`, and `module_types` if it can be picked unasked."""


@_hookspec
def shardplug_module_sharded(module: nn.Module) -> None:
    """Hear, on every rank, that `shard_module` has sharded this module, whoever wrote the plan."""


@_hookspec
def shardplug_transport(group: Group) -> Transport | None:
    """A transport for a group that is being set up, or None. All ranks must answer alike."""


@_hookspec
def shardplug_fallback() -> Callable[..., Any] | None:
    """The `(func, args, kwargs, process_group)` to call for an op that nothing implements."""


@_hookspec
def shardplug_save(state: Any, path: str, process_group: Any) -> bool | None:
    """Serve `shardplug.save` and return True, or leave this path to the next plugin."""


@_hookspec
def shardplug_load(state: Any, path: str, process_group: Any) -> bool | None:
    """Serve `shardplug.load` and return True, or leave this path to the next plugin."""


@_hookspec
def shardplug_samples() -> Iterable[partial[Any]] | None:
    """Calls for `shardplug check` to try, each as `functools.partial(op, *args, **kwargs)`."""


@_hookspec
def shardplug_sample_specs(
    shape: tuple[int, ...], ranks: tuple[int, ...]
) -> Iterable[ShardingSpec] | None:
    """Specs of the plugin's own classes for this shape, for `shardplug check` to try."""


@_hookspec
def shardplug_commands(commands: Any) -> None:
    """Add subcommands: `commands.add_parser(name).set_defaults(command=function)`."""


@_hookspec
def shardplug_status() -> str | None:
    """A note for `shardplug list-plugins`, such as why a feature is off."""
