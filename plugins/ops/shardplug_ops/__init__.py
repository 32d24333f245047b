"""The bundled ops: torch's functions by family, and the fallback for the rest."""

from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

from shardplug import hookimpl
from shardplug_ops import fallback, samples

# The modules that each have a `family` of implementations.
_MODULES = """
    attention contractions conversions convolution elementwise embeddings extremes flex grouped
    indexing joining linalg losses masking normalisation numerics optimizers random rearranging
    reductions reshapes scans scattering slicing sorting spectral views
"""
FAMILIES = [import_module(f"{__name__}.{name}").family for name in _MODULES.split()]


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
