"""The bundled ops: torch's functions by family, and the fallback for the rest."""

from collections.abc import Callable, Iterator
from typing import Any

from shardplug import hookimpl
from shardplug_ops import (
    conversions,
    elementwise,
    fallback,
)

FAMILIES = [
    conversions.family,
    elementwise.family,
]


@hookimpl
def shardplug_ops() -> Iterator[Callable[..., Any]]:
    for family in FAMILIES:
        yield from family.implementations


@hookimpl
def shardplug_fallback() -> Callable[..., Any]:
    return fallback.gather_and_run
