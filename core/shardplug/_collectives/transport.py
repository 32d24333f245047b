"""What a transport must do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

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

    def close(self) -> None:  # noqa: B027 (optional)
        """Release what the transport holds. It does not communicate."""
