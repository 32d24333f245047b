"""The platform, and the SHARDPLUG_* environment variables. Each is read when it is needed."""

import os
import re
import sys
from collections.abc import Iterable


def check_platform() -> None:
    """Raise NotImplementedError on an operating system that shardplug does not run on."""
    if sys.platform in ("win32", "cygwin"):
        raise NotImplementedError(
            "Windows is not supported: shardplug needs fork and POSIX signals, and NCCL does not "
            "run there. Use Linux, which WSL 2 provides on Windows"
        )


def fallback() -> str:
    """What an op with no implementation does: "warn" or "error"."""
    return _choice("SHARDPLUG_FALLBACK", "warn", "error")


def check() -> bool:
    """Whether all plain operands, and the order of collectives, are compared across ranks."""
    return _choice("SHARDPLUG_CHECK", "0", "1") == "1"


def spot_checks() -> bool:
    """Whether a few plain tensors, and the number of steps, are compared across ranks."""
    return _choice("SHARDPLUG_CHECK", "1", "0") == "1"


def float32_sums() -> bool:
    """Whether an accelerator's backend sums half precision in float32, as the CPU always does."""
    return _choice("SHARDPLUG_FLOAT32_SUMS", "0", "1") == "1"


def disabled() -> frozenset[str]:
    """The entry points that are not imported."""
    names = os.environ.get("SHARDPLUG_DISABLE", "").split(",")
    return frozenset(name.strip() for name in names if name.strip())


def is_disabled(plugin: str) -> bool:
    """Whether SHARDPLUG_DISABLE turns off the plugin with this name."""
    return any(_means(word, plugin) for word in _disabling_words())


def unknown_disabled(plugins: Iterable[str]) -> list[str]:
    """The names in SHARDPLUG_DISABLE that turn off none of these plugins."""
    names = list(plugins)
    return [word for word in _disabling_words() if not any(_means(word, name) for name in names)]


def timeout() -> float:
    """The longest wait for another rank, in seconds."""
    return _positive("SHARDPLUG_TIMEOUT", 600, "seconds")


def gather_limit() -> float:
    """The most bytes that an op may gather because it cannot run on shards."""
    return _positive("SHARDPLUG_GATHER_LIMIT", 2**30, "bytes")


def _disabling_words() -> list[str]:
    """The names in SHARDPLUG_DISABLE, which spaces, semicolons and quotes also separate."""
    return sorted(set(re.findall(r"[^\s;'\"\[\]]+", " ".join(disabled()))))


def _means(word: str, plugin: str) -> bool:
    """As with pip, case and the choice of `-` or `_` do not matter. `shardplug-` may come first."""

    def plain(name: str) -> str:
        return name.casefold().replace("_", "-").removeprefix("shardplug-")

    # A plugin that is named "distribution:name" also answers to its entry point's own name.
    return plain(word) in (plain(plugin), plain(plugin.split(":", 1)[-1]))


def _choice(name: str, default: str, other: str) -> str:
    text = os.environ.get(name, "").strip().lower() or default
    if text not in (default, other):
        raise ValueError(f"{name} must be {default!r} or {other!r}, not {text!r}")
    return text


def _positive(name: str, default: float, unit: str) -> float:
    text = os.environ.get(name, "").strip()
    try:
        value = float(text or default)
    except ValueError:
        value = 0
    if not 0 < value < float("inf"):
        raise ValueError(f"{name} must be a positive number of {unit}, not {text!r}")
    return value
