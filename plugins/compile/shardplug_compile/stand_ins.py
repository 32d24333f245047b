"""Plain tensors that stand for sharded ones while torch's compiler looks at a module."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from shardplug import _torch
from shardplug._collectives.group import Group
from shardplug._tensor.nested import replace_tensors
from shardplug._tensor.partial import PartialTensor
from shardplug._tensor.sharded import ShardedTensor, owning_group
from shardplug._tensor.sums import summed


class StandIns:
    """Those of one call."""

    def __init__(self) -> None:
        self._stand_ins: dict[int, Tensor] = {}
        self._reals: dict[int, Tensor] = {}
        self._grads: dict[int, Tensor | None] = {}

    def of(self, x: Any) -> Any:
        """A plain tensor with the shape and attributes of a sharded one, and no memory."""
        if not isinstance(x, ShardedTensor):
            return summed(x) if isinstance(x, PartialTensor) else x
        if id(x) not in self._stand_ins:
            new = _blank(x.shape, x._layout.strides, x.dtype, x.device)
            new = new.detach().requires_grad_(x.requires_grad)
            if isinstance(x, nn.Parameter):
                new.__class__ = nn.Parameter
                new.grad = self._grads[id(new)] = self.of(x.grad)
            new.__dict__ = vars(x)
            self._stand_ins[id(x)], self._reals[id(new)] = new, x
        return self._stand_ins[id(x)]

    def real(self, x: Any) -> Any:
        """What `x` stands for, or else itself."""
        return self._reals.get(id(x), x)

    def groups(self) -> list[Group]:
        return list(dict.fromkeys(filter(None, map(owning_group, self._reals.values()))))

    @contextmanager
    def put_in(self, module: nn.Module, arguments: list[Any]) -> Iterator[None]:
        """Swap the shards of a module and among its arguments for stand-ins, and back.

        Containers are not copied, since the module may write to them, as to a cache.
        """
        tables = [table for part in module.modules() for table in _torch.tensor_tables(part)]
        places = [arguments, *filter(None, tables)]
        try:
            replace_tensors(places, self.of, in_place=True)
            yield
            if any(map(self._was_changed, self._stand_ins.values())):
                raise RuntimeError("a compiled module cannot hook or set a sharded input's grad")
        finally:
            replace_tensors(places, self.real, in_place=True)
            for stand_in in self._stand_ins.values():
                _expire(stand_in)

    def _was_changed(self, x: Tensor) -> bool:
        return _torch.has_hooks(x) or x.grad is not self._grads.get(id(x))


@functools.lru_cache(maxsize=256)
@torch.inference_mode(False)
def _blank(*metadata: Any) -> Tensor:
    return _torch.without_memory(*metadata)


def _expire(stand_in: Tensor) -> None:
    # Some calls, such as `torch.tensor`, read a tensor without asking its class.
    _torch.TensorBase.data.__set__(stand_in, _blank((0,), (1,), stand_in.dtype, stand_in.device))
    stand_in.__class__ = _Expired


class _Expired(Tensor):
    """A stand-in after its call, in case the module's code has kept it."""

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            "a compiled module kept one of its sharded inputs or parameters, and so has only a "
            "stand-in for it. Keep a clone(), or compile a part of the module that keeps nothing"
        )
