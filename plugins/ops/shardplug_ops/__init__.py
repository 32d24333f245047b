"""The bundled ops: torch's functions by family, and the fallback for the rest."""

from collections.abc import Callable, Iterator
from typing import Any

from shardplug import hookimpl
from shardplug_ops import (
    attention,
    contractions,
    conversions,
    convolution,
    elementwise,
    embeddings,
    extremes,
    fallback,
    flex,
    grouped,
    indexing,
    joining,
    linalg,
    losses,
    masking,
    normalisation,
    numerics,
    optimizers,
    random,
    rearranging,
    reductions,
    reshapes,
    samples,
    scans,
    scattering,
    slicing,
    sorting,
    spectral,
    views,
)

FAMILIES = [
    attention.family,
    contractions.family,
    conversions.family,
    convolution.family,
    elementwise.family,
    embeddings.family,
    extremes.family,
    flex.family,
    grouped.family,
    indexing.family,
    joining.family,
    linalg.family,
    losses.family,
    masking.family,
    normalisation.family,
    numerics.family,
    optimizers.family,
    random.family,
    rearranging.family,
    reductions.family,
    reshapes.family,
    scans.family,
    scattering.family,
    slicing.family,
    sorting.family,
    spectral.family,
    views.family,
]


@hookimpl
def shardplug_ops() -> Iterator[Callable[..., Any]]:
    for family in FAMILIES:
        yield from family.implementations


@hookimpl
def shardplug_samples() -> Iterator[Any]:
    return samples.calls()


@hookimpl
def shardplug_fallback() -> Callable[..., Any]:
    return fallback.gather_and_run
