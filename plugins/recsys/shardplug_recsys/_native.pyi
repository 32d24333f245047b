from typing import Any, TypeAlias

from numpy.typing import NDArray

_Array: TypeAlias = NDArray[Any]
_Bags: TypeAlias = tuple[_Array, _Array, _Array | None]

def select(bags: _Bags, out: _Bags, start: int, stop: int, skip: int, /) -> int: ...
def add(table: _Array, bags: _Bags, grads: _Array, scale: float, /) -> None: ...
def adagrad(
    table: _Array,
    bags: _Bags,
    grads: _Array,
    sums: _Array,
    by_row: bool,
    first: int,
    scale: float,
    lr: float,
    eps: float,
    /,
) -> None: ...
def prefer_huge_pages(memory: _Array, /) -> None: ...
