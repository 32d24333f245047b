"""The hooks that a plugin may implement. Mark each with `@shardplug.hookimpl`.

None of them runs while tensors compute: their answers are kept in tables.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from shardplug._collectives.group import Group
    from shardplug._collectives.transport import Transport
    from shardplug._sharder import Sharder

hookimpl = pluggy.HookimplMarker("shardplug")
_hookspec = pluggy.HookspecMarker("shardplug")


@_hookspec
def shardplug_ops() -> Iterable[Callable[..., Any]] | None:
    """Functions marked by `sharded_op`, beyond those that are attributes of the plugin."""


@_hookspec
def shardplug_sharders() -> Iterable[type[Sharder]] | None:
    """`Sharder` subclasses, each with a `name`, and `module_types` if it can be picked unasked."""


@_hookspec
def shardplug_transport(group: Group) -> Transport | None:
    """A transport for a group that is being set up, or None. All ranks must answer alike."""


@_hookspec
def shardplug_fallback() -> Callable[..., Any] | None:
    """The `(func, args, kwargs, process_group)` to call for an op that nothing implements."""


@_hookspec
def shardplug_status() -> str | None:
    """A note for `shardplug list-plugins`, such as why a feature is off."""
