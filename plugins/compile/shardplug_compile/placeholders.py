"""Plain tensors that take the place of sharded ones while torch's compiler traces a module."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from shardplug import layout_of
from shardplug.rules import replace_tensors
from shardplug_compile.borders import reduced


class Placeholders:
    """The placeholder tensors that replace sharded inputs and parameters during one call."""

    def __init__(self) -> None:
        self.originals: dict[int, Tensor] = {}  # by the id of each placeholder
        self._placeholders: dict[int, Tensor] = {}  # by the id of each original
        self._grads: dict[int, Tensor | None] = {}

    def replace(self, x: Any) -> Any:
        """A plain tensor with the shape and attributes of a sharded one, and no memory."""
        if (layout := layout_of(x)) is None:
            return reduced(x)
        if id(x) not in self._placeholders:
            new = _blank(x.shape, layout.strides, x.dtype, x.device)
            new = new.detach().requires_grad_(x.requires_grad)
            if isinstance(x, nn.Parameter):
                new.__class__ = nn.Parameter
                new.grad = self._grads[id(new)] = self.replace(x.grad)
            new.__dict__ = vars(x)
            self._placeholders[id(x)], self.originals[id(new)] = new, x
        return self._placeholders[id(x)]

    def restore(self, x: Any) -> Any:
        """The sharded tensor that `x` replaces, or `x` itself if it is no placeholder."""
        return self.originals.get(id(x), x)

    @contextmanager
    def put_in(self, module: nn.Module, arguments: list[Any]) -> Iterator[None]:
        """Swap the shards of a module and among its arguments for placeholders, and back.

        Containers are not copied, since the module may write to them, as to a cache.
        """
        tables = [each for part in module.modules() for each in (part._parameters, part._buffers)]
        places = [arguments, *filter(None, tables)]
        try:
            replace_tensors(places, self.replace, in_place=True)
            yield
            if any(map(self._was_changed, self._placeholders.values())):
                raise RuntimeError("a compiled module cannot hook or set a sharded input's grad")
        finally:
            replace_tensors(places, self.restore, in_place=True)
            for placeholder in self._placeholders.values():
                _expire(placeholder)

    def _was_changed(self, x: Tensor) -> bool:
        hooks = x._backward_hooks or x._post_accumulate_grad_hooks
        return bool(hooks) or x.grad is not self._grads.get(id(x))


@functools.lru_cache(maxsize=256)
@torch.inference_mode(False)
def _blank(shape: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor that has only this metadata. Reading it would crash."""
    empty = torch.empty(0, dtype=dtype, device=device)
    return torch.ops.aten._reshape_alias(empty, shape, strides).detach()


def _expire(placeholder: Tensor) -> None:
    # Some calls, such as `torch.tensor`, read a tensor without asking its class.
    empty = _blank((0,), (1,), placeholder.dtype, placeholder.device)
    torch._C.TensorBase.data.__set__(placeholder, empty)  # type: ignore[attr-defined]
    placeholder.__class__ = _Expired


class _Expired(Tensor):
    """A placeholder after its call, in case the module's code has kept it."""

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            "a compiled module kept one of its sharded inputs or parameters, and so has only a "
            "stand-in for it. Keep a clone(), or compile a part of the module that keeps nothing"
        )
