"""The handle of a collective that has been started."""

from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Pending(Generic[T]):
    """A collective that has been started. If it is dropped, the collective still completes."""

    _result: T

    def __init__(self, finish: Callable[[], T]) -> None:
        self._finish: Callable[[], T] | None = finish

    def wait(self) -> T:
        """Wait for the collective, and return its result. Later calls return the same object."""
        if self._finish is not None:
            self._result, self._finish = self._finish(), None
        return self._result
