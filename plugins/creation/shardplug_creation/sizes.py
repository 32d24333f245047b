"""Reads a size as torch's factories take it."""

import operator
from collections.abc import Sequence
from typing import Any


def read_size(size: tuple[Any, ...]) -> list[Any]:
    """Read a size that was passed as one sequence, or as separate integers. It keeps any None."""
    dims = size[0] if len(size) == 1 and isinstance(size[0], Sequence) else size
    try:
        return [None if n is None else operator.index(n) for n in dims]
    except TypeError:
        raise TypeError(
            f"a size must be integers, or one sequence of them, not {size!r}. "
            "Pass any arguments that follow it by name"
        ) from None
