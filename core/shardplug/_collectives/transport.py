"""What a transport must do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

Wait = Callable[[], None]


class Transport(ABC):
    """Carries one group's data.

    Tensors are contiguous and detached, and may be empty. Sizes count elements and are listed by
    rank. While a call waits for a peer, it calls `Group.poll` about ten times a second.
    """

    name: str
    overlaps: bool = True
    """False if a started collective would only take cores from the work that goes on beside it."""

    @abstractmethod
    def accepts(self, tensor: Tensor) -> bool:
        """Whether to carry tensors of this device type and dtype. All ranks must answer alike."""

    @abstractmethod
    def all_reduce(self, tensor: Tensor) -> None:
        """Sum over the ranks, in place, leaving identical bits on each."""

    @abstractmethod
    def reduce_scatter(self, out: Tensor, tensor: Tensor, sizes: Sequence[int]) -> None:
        """Sum over the ranks, and put this rank's run of the sum in `out`."""

    @abstractmethod
    def all_gather(self, out: Tensor, tensor: Tensor, sizes: Sequence[int]) -> None:
        """Put every rank's elements in `out`, in rank order."""

    @abstractmethod
    def all_to_all(
        self, out: Tensor, tensor: Tensor, out_sizes: Sequence[int], sizes: Sequence[int]
    ) -> None:
        """Send the i-th run to rank i, and put those that arrive in `out`."""

    def start_collective(self, kind: str, *args: Any) -> Wait:
        """Start the method named `kind` on `args`, and return a function that waits for its end.

        Override this to overlap collectives with work: by default it runs the method at once.
        Several may be in flight. Each function is called at most once, oldest first, and all have
        returned before one of the four methods is called. A peer may meet a started collective
        with the method itself.
        """
        getattr(self, kind)(*args)
        return lambda: None

    def native_all_reduce(self, dtype: torch.dtype) -> tuple[int, int, int] | None:
        """Offer compiled code an `all_reduce` of CPU memory that needs no Python.

        Returns the address of `int f(void *context, int64_t code, void *data, size_t nbytes)`, and
        its first two arguments. It is called without the GIL, and returns 0 unless it failed. A
        peer may meet it with the method itself.
        """
        return None

    def raise_native_error(self) -> NoReturn:
        """Raise what `all_reduce` would have, after the function of `native_all_reduce` failed."""
        raise RuntimeError(f"an all-reduce of the transport {self.name!r} failed")

    def close(self) -> None:  # noqa: B027 (optional)
        """Release what the transport holds. It does not communicate."""
