"""Prints the public calls of torch in which a kernel gets a shard without asking its class.

It calls nearly everything with guessed arguments, so it runs in a process of its own.
"""

import contextlib
import inspect
import json
import re
from importlib import import_module

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shardplug import Layout, ShardedTensor, _torch
from shardplug._patches.self_test import _Silent
from shardplug._tensor.attributes import _GLOBAL, _LOCAL, handler_for
from shardplug._tensor.sharded import tag

MODULES = "nn.functional nested sparse linalg fft special masked nn.utils.rnn nn.init autograd"
# These change settings, touch files, or take code or text in place of data.
SKIPPED = re.compile(
    r"_|set_.|use_|manual_seed|seed|save|load|compile|export|fork|wait|init_num|from_file|import_ir"
    r"|prepare_mult|autocast|sym_|.*gradcheck|bind$|index$"
)


class Heard(BaseException):
    pass


class Bypassed(BaseException):
    pass


class Spy(ShardedTensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func in _GLOBAL or func in _LOCAL:
            return handler_for(func)(*args, **(kwargs or {}))
        raise Heard


class Kernels(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        given = any(type(x) is Spy for x in tree_leaves((args, kwargs)))
        if given and _torch.dispatching():
            raise Bypassed
        with _torch.as_local():
            return func(*args, **(kwargs or {}))


def spy(dense):
    x = tag(dense.clone(), Layout.owned(dense.shape, 0, _Silent()))
    x.__class__ = Spy
    return x


def guesses():
    index = torch.tensor([0, 1])
    for dense in (torch.ones(2, 2), torch.ones(2, dtype=torch.long)):
        x, plain = spy(dense), dense.clone()
        yield (x,), {"dtype": torch.float64}
        lists = [([x, x],), (plain, [x]), (index[None], x), (torch.tensor([0, 2]), index, x)]
        tensors = [(x,), (plain, x), (x, plain), (plain, plain, x), (plain, x, plain)]
        for args in [*lists, *tensors, (x, 0), (plain, 0, index, x), (plain, x, max)]:
            yield args, {}


def bypasses(call):
    for args, kwargs in list(guesses()):
        with contextlib.suppress(Exception, Heard):
            try:
                with Kernels():
                    call(*args, **kwargs)
            except Bypassed:
                return True
    return False


def calls():
    for module in [torch, *(import_module(f"torch.{path}") for path in MODULES.split())]:
        for name, value in vars(module).items():
            is_wanted = not inspect.isclass(value) or re.search("Tensor$|Variable$", name)
            is_own = module is torch or vars(torch).get(name) is not value
            if callable(value) and is_wanted and is_own and not SKIPPED.match(name):
                yield f"{module.__name__}.{name}", value
    for name in dir(Tensor):
        if hasattr(inspect.getattr_static(Tensor, name), "__set__"):
            if name not in ("__class__", "__dict__"):
                yield f"x.{name} =", lambda x, y, name=name: setattr(x * 1j, name, y)
        elif not SKIPPED.match(name):
            yield f"x.{name}", lambda x, *args, name=name, **kw: getattr(x, name)(*args, **kw)
            yield f"torch.Tensor.{name}", getattr(Tensor, name)


if __name__ == "__main__":
    print(json.dumps([name for name, call in list(calls()) if bypasses(call)]))
