"""One limit on the memory of all caches that hold layouts.

A program whose shapes keep changing makes new layouts for ever, and one layout may have thousands
of runs. So new layouts and cache entries are charged their rough size, and all caches are emptied
when the charges pass the limit. A program that repeats itself makes nothing new, and keeps them.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from shardplug._layout.ranks import Ranks

_F = TypeVar("_F", bound=Callable[..., Any])

LIMIT = 16 * 2**20  # bytes
_ENTRY = 2048  # the bytes of a cached decision, without its layouts

_charged = 0
_filled: set[Callable[[], None]] = set()  # for each cache in use, the function that empties it


def charge(nbytes: int, group: Ranks | None = None) -> None:
    """Count new memory. A large group's layouts have a run for each rank, so it gets more room."""
    global _charged
    _charged += nbytes if group is None else nbytes * 16 // max(group.size, 16)
    if _charged > LIMIT:
        clear()


def clear() -> None:
    """Empty every cache."""
    global _charged
    _charged = 0
    for empty in list(_filled):
        _filled.discard(empty)
        empty()


def remember(cache: dict[Any, Any], key: Any, value: Any) -> Any:
    """Put `value` in a dict that may be emptied at any time, and return it."""
    charge(_ENTRY)
    _filled.add(cache.clear)
    cache[key] = value
    return value


def cached(function: _F) -> _F:
    """Like `functools.cache`, for a function that takes or returns layouts.

    Its results count towards shardplug's limit on caches. They are dropped when that is reached,
    and when a process group is destroyed.
    """

    @functools.lru_cache(maxsize=None, typed=True)
    @functools.wraps(function)
    def remembering(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        charge(_ENTRY)
        _filled.add(remembering.cache_clear)
        return result

    return cast(_F, remembering)
