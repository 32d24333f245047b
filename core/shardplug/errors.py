"""The exceptions and warnings that shardplug raises."""


class ShardplugError(Exception):
    """The base of every exception class defined here."""


class UnsupportedOpError(ShardplugError, NotImplementedError):
    """No implementation served a call, and the fallback was absent or refused it."""


class MismatchError(ShardplugError, ValueError):
    """Ranks disagree on something that must be the same on all of them."""


class CollectiveError(ShardplugError, RuntimeError):
    """A rank failed, died or stayed away. The group cannot be used again."""


class AliasError(ShardplugError, RuntimeError):
    """A view had to be a copy, and a write has made it differ from its base."""


class FallbackWarning(UserWarning):
    """An op gathered its operands and ran whole on every rank."""


class TransportWarning(UserWarning):
    """A transport could not serve a group, so its process group carries the data."""
