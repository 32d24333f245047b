"""Plain tensors that take the place of sharded ones while torch's compiler looks at a module.

They are swapped in for every call, since torch checks its guards on them. In decoding that is once
a token, so they are kept between calls, and most loops over them are left to `map`.
"""

import operator
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import compress, repeat
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from shardplug import layout_of
from shardplug.rules import replace_tensors, tensors_in
from shardplug_compile.places import Tree, search

_BASE: Any = torch._C.TensorBase
_FACTS = [type, *(getattr(_BASE, name).__get__ for name in ("dtype", "device", "requires_grad"))]


class Placeholders:
    """The tensors that replace a module's shards, and those among its arguments, during a call."""

    def __init__(self, module: nn.Module) -> None:
        self.originals: dict[int, Tensor] = {}
        """During a call, the shard that each placeholder replaces, by the placeholder's id."""
        self.kinds: dict[int, Any] = {}
        """The class and the layout of that shard, by the same id."""
        self.are_suspect = False
        """Whether newly traced code has seen them. It may have given them a hook or a gradient."""
        self.tree = Tree(module)
        self._tensors: list[Tensor] = []
        self._facts: Any = None  # the metadata of the shards for which they were made

    def restore(self, x: Any) -> Any:
        """The sharded tensor that `x` replaces, or `x` itself if it is no placeholder."""
        return self.originals.get(id(x), x)

    @contextmanager
    def put_in(self, arguments: list[Any]) -> Iterator[None]:
        """Swap the shards for placeholders, and back. Add the call's result to `arguments`.

        Containers are not copied, since the module may write to them, as to a cache.
        """
        with self.tree.places() as own:
            holders, keys, shards, tuples, _ = map(operator.add, own, search([arguments]))
            found = [*shards, *filter(layout_of, tensors_in([items for _, _, items in tuples]))]
            by_id = self._pair(list(dict(zip(map(id, found), found, strict=True)).values()))
            swapped = list(map(by_id.get, map(id, shards)))
            counts = list(map(sys.getrefcount, self._tensors))
            try:
                list(map(operator.setitem, holders, keys, swapped))
                for holder, key, items in tuples:
                    holder[key] = replace_tensors(items, lambda x: by_id.get(id(x), x), True)
                yield
                if self.are_suspect:
                    self._refuse_changes()
            finally:
                with suppress(LookupError):
                    if all(map(operator.is_, map(operator.getitem, holders, keys), swapped)):
                        list(map(operator.setitem, holders, keys, shards))
                # A placeholder is still in a tuple, or the module has returned, moved or kept it.
                if list(map(sys.getrefcount, self._tensors)) != counts:
                    for holder in (*own.searched, *holders, *search([arguments]).searched):
                        replace_tensors(holder, self.restore, in_place=True)
                    if list(map(sys.getrefcount, self._tensors)) != counts:
                        self._discard()
                self.originals = {}

    def _pair(self, shards: list[Tensor]) -> dict[int, Tensor]:
        """A placeholder for each shard and each parameter's gradient, by the id of the original."""
        is_parameter = list(map(dict.get, map(vars, shards), repeat("_is_param")))
        parameters = list(compress(shards, is_parameter))
        with torch._C.DisableTorchFunction():
            has_grad = list(map(operator.is_not, map(_BASE.grad.__get__, parameters), repeat(None)))
        owners = list(compress(parameters, has_grad))
        shards = shards + [x.grad for x in owners]  # type: ignore[misc]
        attributes = list(map(vars, shards))
        with torch._C.DisableTorchFunction():
            facts: list[Any] = [list(map(read, shards)) for read in _FACTS]
        facts += [list(map(layout_of, shards)), is_parameter, has_grad]
        if is_new := facts != self._facts:
            self._tensors, self._facts = list(map(_placeholder, shards)), facts
            kinds = zip(map(type, shards), map(layout_of, shards), strict=True)
            self.kinds = dict(zip(map(id, self._tensors), kinds, strict=True))
        by_id = dict(zip(map(id, shards), self._tensors, strict=True))
        for x in owners if is_new else ():
            by_id[id(x)].grad = by_id[id(x.grad)]
        list(map(setattr, self._tensors, repeat("__dict__"), attributes))
        self.originals = dict(zip(map(id, self._tensors), shards, strict=True))
        return by_id

    def _discard(self) -> None:
        """Disable the placeholders, so that one that the module kept stands for no later shard."""
        self._facts = None
        for x in self._tensors:
            x.__class__ = _NoValues

    def _refuse_changes(self) -> None:
        for x in self._tensors:
            own = self.originals[id(x)]
            grad = own.grad if isinstance(own, nn.Parameter) else None
            hooks = x._backward_hooks or x._post_accumulate_grad_hooks
            if hooks or self.restore(x.grad) is not grad:
                self._discard()
                raise RuntimeError("a compiled module cannot hook or set a sharded input's grad")
        self.are_suspect = False


class _NoValues(Tensor):
    """What a placeholder is made as, and what it becomes again if the module's code keeps it."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            "a compiled module kept one of its sharded inputs or parameters, and so has only a "
            "stand-in for it. Keep a clone(), or compile a part of the module that keeps nothing"
        )


@torch.inference_mode(False)
def _placeholder(x: Tensor) -> Tensor:
    """A tensor with the metadata of a sharded one, and no memory.

    Its class says that it is plain. Torch still asks Python to serve its ops, so they all raise.
    """
    layout: Any = layout_of(x)
    facts = {"dtype": x.dtype, "device": x.device, "requires_grad": x.requires_grad}
    new = _BASE._make_wrapper_subclass(_NoValues, layout.shape, layout.strides, **facts)
    new.__class__ = nn.Parameter if isinstance(x, nn.Parameter) else Tensor
    return new
