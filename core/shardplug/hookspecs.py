"""The hooks that a plugin may implement. Mark each with `@shardplug.hookimpl`.

Each docstring says when its hook runs. Dispatch calls none of them to find an op, as it reads the
op table instead.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import pluggy

from shardplug.errors import PluginError

if TYPE_CHECKING:
    from functools import partial

    from torch import Tensor, nn

    from shardplug._collectives.group import Group
    from shardplug._collectives.transport import Transport
    from shardplug._layout.specs import ShardingSpec
    from shardplug._plan import Sharder, ShardingPlan

hookimpl = pluggy.HookimplMarker("shardplug")
_hookspec = pluggy.HookspecMarker("shardplug")

#: The minor number rises when plugins gain something, and the major one when they must change.
API_VERSION = "1.1"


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
    """At registration, give any `sharded_op` functions that are not attributes of the plugin."""


@_hookspec
def shardplug_sharders() -> Iterable[type[Sharder]] | None:
    """At registration, give the `Sharder` subclasses that plans can name and `auto_plan` asks."""


@_hookspec
def shardplug_rewrite_plan(
    module: nn.Module, plan: ShardingPlan, group: Group
) -> ShardingPlan | None:
    """Before `shard_module` reads its plan, give one to use in its place. Change nothing."""


@_hookspec
def shardplug_quantize(
    module: nn.Module, scheme: str
) -> Mapping[str, tuple[str, Callable[[Tensor], Tensor]]] | None:
    """Before a model is loaded, quantize it on the meta device. Give None for an unknown scheme.

    For the path of each new matrix, give the path of the weight that it is made from, and a
    function from a box of that weight to the box in the same place of the new matrix.
    """


@_hookspec
def shardplug_module_sharded(module: nn.Module) -> None:
    """After each call of `shard_module`, hear on every rank of the module that it sharded."""


@_hookspec
def shardplug_module_compiled(module: nn.Module) -> None:
    """Hear of each module whose `forward` `compile_module` has just replaced."""


@_hookspec
def shardplug_transport(group: Group) -> Transport | None:
    """At a group's first use, offer a transport for it, or None. All ranks must answer alike."""


@_hookspec
def shardplug_fallback() -> Callable[..., Any] | None:
    """At registration, give a function `(func, args, kwargs, process_group)` for unserved ops."""


@_hookspec
def shardplug_save(state: Any, path: str, process_group: Any) -> bool | None:
    """At each `shardplug.save`, serve it and return True, or leave it to the next plugin."""


@_hookspec
def shardplug_load(state: Any, path: str, process_group: Any) -> bool | None:
    """At each `shardplug.load`, serve it and return True, or leave it to the next plugin."""


@_hookspec
def shardplug_samples() -> Iterable[partial[Any]] | None:
    """In `shardplug check`, give calls to try, each as `functools.partial(op, *args, **kwargs)`."""


@_hookspec
def shardplug_sample_specs(
    shape: tuple[int, ...], ranks: tuple[int, ...]
) -> Iterable[ShardingSpec] | None:
    """In `shardplug check`, give specs of the plugin's own classes to try on this shape."""


@_hookspec
def shardplug_sample_modules() -> Iterable[partial[Any] | tuple[Sharder, partial[Any]]] | None:
    """In `shardplug check`, give modules to shard, each as `functools.partial(module, *inputs)`.

    Each goes to the plugin's sharders that accept it, or as `(sharder, partial)` to that instance.
    """


@_hookspec
def shardplug_commands(commands: Any) -> None:
    """At registration, and before an announced command runs, add the plugin's subcommands.

    Add each with `commands.add_parser(name).set_defaults(command=function)`.
    """


@_hookspec
def shardplug_status() -> str | None:
    """In `shardplug list-plugins` and `doctor`, give a note, such as why a feature is off."""
