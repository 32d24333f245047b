"""Runs a started collective in a thread, since in shared memory the CPU itself moves the data."""

import threading
import time
from collections.abc import Callable, Sequence

import torch

Poll = Callable[[float, Sequence[int]], None]


class Background(threading.Thread):
    """One started collective, which runs once the one before it has ended.

    Time limits and warnings are left to the thread that waits for it. Until then nobody is held
    up, and only that thread has the user's line on its stack.
    """

    def __init__(self, collective: Callable[[], None], previous: "Background | None") -> None:
        super().__init__(name="shardplug_shm", daemon=True)
        self._queue = [collective, *([previous.join] if previous else [])]
        self._error: BaseException | None = None
        self._ended = threading.Event()
        self.stalled: tuple[float, Sequence[int]] | None = None
        """For how long the collective has been held up, and by which ranks."""

    def run(self) -> None:
        try:
            with torch.inference_mode():  # which may write to any tensor
                while self._queue:
                    self._queue.pop()()  # and so lets go of the buffers
        except BaseException as error:
            self._error = error
        self._ended.set()

    def wait(self, poll: Poll) -> None:
        """Wait for the end of the collective, and raise its error if it had one."""
        start = time.monotonic()
        while not self._ended.wait(0.1):
            stalled, self.stalled = self.stalled, None
            if stalled:
                poll(min(stalled[0], time.monotonic() - start), stalled[1])
        self.join()
        if self._error:
            raise self._error
