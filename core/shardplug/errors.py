"""The exceptions and warnings that shardplug raises."""

from typing import Any, ClassVar

import pluggy


class ShardplugError(Exception):
    """The base of every exception class defined here."""


class UnsupportedOpError(ShardplugError, NotImplementedError):
    """No implementation served a call, and the fallback was absent or refused it."""


class MeshError(ShardplugError, NotImplementedError):
    """Something that has a meaning for one axis was asked of a tensor that several axes cut."""


class UnsupportedTorchError(ShardplugError, RuntimeError):
    """This release of torch failed shardplug's self-test, so nothing can be sharded on it."""


class MismatchError(ShardplugError, ValueError):
    """Ranks disagree on something that must be the same on all of them."""

    ranks: tuple[int, ...] | None = None
    """If a spot check found it, the global ranks that all raise it."""


class VerificationError(ShardplugError, AssertionError):
    """`verify` found a sharded call whose values or gradients are not the dense op's."""


class CollectiveError(ShardplugError, RuntimeError):
    """A rank failed, died or stayed away. The group cannot be used again."""


class AliasError(ShardplugError, RuntimeError):
    """A view had to be a copy, and a write has made it differ from its base."""


class PlanError(ShardplugError, ValueError):
    """No plan meets what was asked, such as a memory limit. The message says what would."""

    closest: Any = None
    """If `auto_plan` could not meet a memory limit, the `ShardingPlan` that came closest."""


class CheckpointError(ShardplugError, RuntimeError):
    """A checkpoint is damaged, or nothing installed can read or write it."""


class PluginError(ShardplugError, pluggy.PluginValidationError, TypeError):
    """A plugin is invalid, so none of it was registered. The message lists every problem."""

    def __reduce__(self) -> tuple[type, tuple[None, str]]:
        return type(self), (None, str(self))  # the plugin may be a module, which does not pickle


class PluginConflictError(ShardplugError, RuntimeError):
    """Two plugins have an equal claim to an op, a sharder's name or the fallback."""


class PluginWarning(UserWarning):
    """An installed plugin failed to import or validate, and was skipped."""


class FallbackWarning(UserWarning):
    """An op gathered its operands and ran whole on every rank."""

    issued: ClassVar[set[str]] = set()
    """The ops that have warned, as each does only once. Clear it to hear from them again."""


class TransportWarning(UserWarning):
    """A transport could not serve a group, so its process group carries the data."""


class LaunchWarning(UserWarning):
    """A process runs as a job of one rank, though there are signs that it is one of several."""


class WaitWarning(UserWarning):
    """A rank has waited some seconds for others to join a collective. It is never an error."""
