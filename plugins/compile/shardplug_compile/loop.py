"""Skips torch's guards in a loop of calls that are alike, such as the steps of decoding.

The guards and the placeholders take a fifth of a small model's token. A `Snapshot` is quicker, but
it does not look at globals or classes, so it serves only a loop that asks for it.
"""

from collections import deque
from collections.abc import Callable, Container, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten
from torch.utils.hooks import RemovableHandle

from shardplug import layout_of, op_table
from shardplug_compile.parts import home_of
from shardplug_compile.places import search, version_of
from shardplug_compile.recorder import is_ordinary
from shardplug_compile.tracer import ModuleCall, Tracer, must_be_eager

_TABLES = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")
_LIBRARIES = ("builtins", "contextlib", "torch.", "transformers.", "shardplug")
_TORCHS_ATTRIBUTES = vars(nn.Module()).keys()
_GLOBAL_HOOKS = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks
# After this many calls in a row that were unlike the last, only one in so many gets a snapshot.
_PATIENCE = 8


class Loop:
    """A `forward` that repeats the last call's program for as long as each call is like the last.

    That starts after two calls have passed the same guards, since a call may itself change what
    they look at.
    """

    def __init__(self, tracer: Tracer, forward: Callable[..., Any]) -> None:
        self._tracer, self._forward, self._last = tracer, forward, ModuleCall(tracer)
        self._snapshot: Snapshot | None = None
        self._is_steady = False
        self._misses = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tracer, forward, last = self._tracer, self._forward, self._last
        if must_be_eager(tracer.options):
            return forward(*args, **kwargs)
        if torch.is_grad_enabled() or (self._snapshot and not self._snapshot.is_complete):
            return tracer.call(ModuleCall(tracer), forward, args, kwargs)
        is_alike = self._snapshot is not None and self._snapshot.fits((args, kwargs))
        if is_alike and self._is_steady:
            return last.repeat(forward, args, kwargs)
        self._snapshot, self._last = None, (call := ModuleCall(tracer))
        result = tracer.call(call, forward, args, kwargs)
        self._is_steady = is_alike and call.program is last.program
        # Some loops never settle. Beam search gives its cache new tensors for each token.
        self._misses = 0 if is_alike else self._misses + 1
        is_due = self._misses < _PATIENCE or self._misses % _PATIENCE == 0
        is_served = tracer.placeholders.tree.is_served
        if is_due and call.program and not is_served and all(map(is_ordinary, call.inputs)):
            self._snapshot = Snapshot(tracer.module, (args, kwargs), call.inputs)
        return result


class Snapshot:
    """The state in which a call has left a module, with the kinds of its arguments and inputs."""

    def __init__(self, module: nn.Module, arguments: Any, inputs: Sequence[Tensor]) -> None:
        modules = list(map(vars, module.modules()))
        self._leaves = tree_flatten(arguments)[0]  # kept, so that no other object gets their ids
        others = [
            x for each in modules for name, x in each.items() if name not in _TORCHS_ATTRIBUTES
        ]
        _, *holders = search([self._leaves + others]).searched
        # Most of a module's tables are empty, and need no watching: a new hook shows in the count
        # of handles, and only a container such as `Sequential` would run a new child.
        tables = [each[name] for each in modules for name in _TABLES if each[name]]
        tables += [each._modules for each in module.modules() if hasattr(each, "__len__")]
        self._dicts = [*modules, *tables]
        self._dicts += [*_GLOBAL_HOOKS, *(each for each in holders if isinstance(each, dict))]
        self._lists: list[Any] = [each for each in holders if isinstance(each, list)]
        self._lists += [x for x in others if isinstance(x, set | deque)]
        self._items = list(chain(*self._lists))
        self._held = set(map(id, chain(self._items, *map(dict.values, self._dicts))))
        hooks = (each[name].values() for each in modules for name in _TABLES[-2:])
        functions = chain(filter(callable, others), *hooks, *map(dict.values, _GLOBAL_HOOKS))
        # A user's hook or patched `forward` may read any state, which only the guards follow.
        tree = set(map(id, module.modules()))
        self.is_complete = not any(_runs_users_code(each, tree) for each in functions)
        self._inputs, self._modes = list(inputs), torch._C._dynamo.guards.GlobalStateGuard()
        self._state = self._now(arguments)

    def fits(self, arguments: Any) -> bool:
        """Whether nothing but the values of tensors would differ in a call with these."""
        return self._modes.check() and self._now(arguments) == self._state

    def _now(self, arguments: Any) -> list[Any]:
        leaves, structure = tree_flatten(arguments)
        given = [x for x in leaves if isinstance(x, Tensor)]
        with torch._C.DisableTorchFunction():
            memory = list(map(torch._C.TensorBase.data_ptr, self._inputs))  # `.data =` changes it
            kinds = [(type(x), x.shape, x.stride(), x.dtype, x.device) for x in given]
        ids = list(map(id, given))  # a graph takes one input for a tensor that it got twice
        return [
            [each if each in self._held else ids.index(each) for each in ids],
            (op_table(), torch.is_inference_mode_enabled(), torch._C._len_torch_function_stack()),
            (structure, [id(x) for x in leaves if not isinstance(x, Tensor)]),
            (kinds, memory, list(map(layout_of, given + self._inputs))),
            (list(map(version_of, self._dicts)), RemovableHandle.next_id),
            (list(map(len, self._lists)), list(map(id, chain(*self._lists)))),
        ]


def _runs_users_code(function: Any, modules: Container[int]) -> bool:
    """Whether a callable is the user's, or wraps one that is, as `torch.no_grad()(hook)` does.

    The `forward` of a class does not count, on one of the `modules`, which are given by id.
    """
    owner: Any = getattr(function, "__self__", None)
    if id(owner) in modules and getattr(function, "__func__", None) is type(owner).forward:
        return False
    if not home_of(function).startswith(_LIBRARIES):
        return True
    inner = [getattr(function, "__wrapped__", None)]
    if isinstance(function, partial):
        inner += [function.func, *function.args, *function.keywords.values()]
    others = (each for each in inner if callable(each) and id(each) not in modules)
    return any(_runs_users_code(each, modules) for each in others)
