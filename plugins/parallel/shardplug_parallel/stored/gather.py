"""The gathered values of one layer's parameters, which can be dropped and gathered again."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from shardplug import Group, Layout, layout_of
from shardplug.collectives import Pending
from shardplug.rules import is_capturing, write_stamp
from shardplug_parallel.stored.parcels import start_gathers

as_local = torch._C.DisableTorchFunctionSubclass  # in which a sharded tensor is its local tensor


class Gather:
    """Parameters whose cuts by `group` are for storage, and their values without those cuts."""

    def __init__(
        self, parameters: Sequence[Any], group: Group, dtype: torch.dtype | None, overlaps: bool
    ) -> None:
        self.parameters, self.group, self.dtype = parameters, group, dtype
        self.overlaps = overlaps or not all(map(group.transport.accepts, parameters))
        """Whether collectives run beside the work. If not, an early start only takes memory."""
        self.layouts: list[Any] = [layout_of(x) for x in parameters]
        self.lines: list[Layout] = [layout.line(group) for layout in self.layouts]
        """Each parameter's cut by `group` alone, within this rank's part on the other axes."""
        self.stamps = list(map(stamp, parameters))
        self._pending: Pending[list[Tensor]] | None = None
        self._values: list[Tensor] | None = None

    def start(self) -> None:
        """Start the gather, unless that has been done. Every rank does so at the same point."""
        if self._pending is None:
            if any(layout_of(x) is not y for x, y in zip(self.parameters, self.layouts)):  # noqa: B905
                raise RuntimeError(
                    "a fully sharded parameter got another layout between this forward and "
                    "backward pass. Run the forward pass again"
                )
            with unseen(), torch.no_grad():
                shards = [cast(x.data, self.dtype) for x in self.parameters]
                self._pending = start_gathers(shards, self.lines, self.overlaps)

    def values(self) -> list[Tensor]:
        """The gathered local tensors."""
        if self._values is None:
            self.start()
            assert self._pending is not None
            with unseen(), torch.no_grad():
                self._values = self._pending.wait()
        return self._values

    def drop(self) -> None:
        """Let go of the values."""
        self._pending = self._values = None

    def serves(self, parameters: Sequence[Tensor]) -> bool:
        """Whether it was made for just these parameters, and none has changed since."""
        return self.stamps == list(map(stamp, parameters))


def cast(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    """A parameter in the type that the model computes in."""
    return x.to(dtype) if dtype and x.dtype.is_floating_point else x


def version(x: Tensor) -> int:
    """How often autograd has seen a tensor written."""
    with as_local():
        return 0 if x.is_inference() else x._version


def stamp(x: Tensor) -> tuple[int, object]:
    """A value that changes if a sharded tensor is replaced, or written."""
    return id(x), write_stamp(x)


def saving_hooks() -> Any:
    """The pair of hooks that now gets the tensors which autograd saves, if there is one."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """A context for work on local tensors that a recomputation need not repeat exactly.

    Selective checkpointing would otherwise match these ops with those of another gather.
    """
    hide = torch._C._len_torch_dispatch_stack() and saving_hooks()
    hide = hide and not is_capturing(torch.device("cpu"))  # a recording mode must see every op
    modes = _disable_current_modes() if hide else contextlib.nullcontext()
    with as_local(), torch.inference_mode(False), modes:
        yield
