"""What a compiled module tells its user: how far compiling has got, and what stays eager."""

import warnings

import torch.distributed as dist
from tqdm import tqdm

from shardplug.errors import FallbackWarning


class Status:
    """One module's line of progress, which the first rank shows on a terminal, and its warning."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._line: tqdm[None] | None = None
        self._warned = False

    def show(self, work: str) -> None:
        if self._line is None:
            hidden = True if dist.is_initialized() and dist.get_rank() else None
            self._line = tqdm(bar_format="{desc} [{elapsed}]", leave=False, disable=hidden)
        self._line.set_description_str(f"{self.name}: {work}")

    def clear(self) -> None:
        if self._line is not None:
            self._line.close()
            self._line = None

    def warn(self, why: str) -> None:
        if not self._warned:
            self._warned = True
            self.clear()
            message = f"compile_module leaves some of {self.name} eager: {why}"
            warnings.warn(message, FallbackWarning, stacklevel=2)
