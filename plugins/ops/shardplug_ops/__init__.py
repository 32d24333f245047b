"""The bundled ops: torch's functions by family, and the fallback for the rest."""

from collections.abc import Callable, Iterator
from typing import Any

from shardplug import hookimpl
from shardplug_ops import (
    attention,
    contractions,
    conversions,
    elementwise,
    embeddings,
    extremes,
    fallback,
    indexing,
    joining,
    optimizers,
    random,
    reductions,
    reshapes,
    scans,
    slicing,
    views,
)

FAMILIES = [
    attention.family,
    contractions.family,
    conversions.family,
    elementwise.family,
    embeddings.family,
    extremes.family,
    indexing.family,
    joining.family,
    optimizers.family,
    random.family,
    reductions.family,
    reshapes.family,
    scans.family,
    slicing.family,
    views.family,
]


@hookimpl
def shardplug_ops() -> Iterator[Callable[..., Any]]:
    for family in FAMILIES:
        yield from family.implementations


@hookimpl
def shardplug_fallback() -> Callable[..., Any]:
    return fallback.gather_and_run
