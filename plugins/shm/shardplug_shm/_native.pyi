from collections.abc import Callable, Sequence
from typing import TypeAlias

PROTOCOL: int
MAX_RANKS: int
SUMS: tuple[str, ...]

_Watch: TypeAlias = Callable[[float], None]

def mapping_size(size: int, capacity: int, /) -> int: ...

class Endpoint:
    """One rank's mapping of a segment.

    A collective returns whether all ranks entered the same one. While it waits, it calls `watch`
    with the seconds waited; an exception from that ends it. From its lowest byte up, `code` holds
    the element size, an index into `SUMS`, and two bytes that are only compared. A tensor is its
    address and its size in bytes.
    """

    def __init__(self, fd: int, rank: int, size: int, capacity: int, spin: float, /) -> None: ...
    def all_reduce(self, watch: _Watch, code: int, data: int, nbytes: int, /) -> bool: ...
    def reduce_scatter(
        self,
        watch: _Watch,
        code: int,
        out: int,
        out_nbytes: int,
        data: int,
        nbytes: int,
        sizes: Sequence[int],
        /,
    ) -> bool: ...
    all_gather = reduce_scatter
    def all_to_all(
        self,
        watch: _Watch,
        code: int,
        out: int,
        out_nbytes: int,
        data: int,
        nbytes: int,
        sizes: Sequence[int],
        out_sizes: Sequence[int],
        /,
    ) -> bool: ...
    def native_all_reduce(self, watch: _Watch, /) -> tuple[int, int]:
        """The addresses of a C function and of its context. The caller keeps `watch` alive."""

    def failure(self) -> bool:
        """After that function failed, raise or return as `all_reduce` would have."""

    def entered(self, rank: int, /) -> tuple[int, int, list[int]] | None:
        """None if `rank` is absent from this step. At a first step, its kind, code and bytes."""

    def abandon(self, reason: str, /) -> None:
        """Wake the peers, and tell them why this rank stops."""

    def quitter(self) -> tuple[int, str] | None:
        """The first rank that stopped, and its reason."""

    def close(self) -> None: ...
