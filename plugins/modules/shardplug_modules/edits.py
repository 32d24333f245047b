"""Edits a module tree so that tied tensors stay tied, and undoes the edits after an error."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from shardplug import Group
from shardplug_modules import paths

# In this context, ops do not call the `__torch_function__` of a tensor subclass.
ignoring_subclasses = torch._C.DisableTorchFunctionSubclass
current: ContextVar["Editor | None"] = ContextVar("shardplug_editor", default=None)


class Editor:
    """Makes the changes for one call of `shard_module` or `shard_parameter`.

    If a sharder made the call, `outer` is the editor of the call that is running that sharder.
    """

    def __init__(self, root: nn.Module, group: Group, src_rank: int | None) -> None:
        self.root, self.group, self.src_rank = root, group, src_rank
        self.outer = current.get()
        #: The module of each call, the outermost first.
        self.roots: list[nn.Module] = [*(self.outer.roots if self.outer else ()), root]
        #: What this call and the calls around it have sharded, by id.
        self.sharded: dict[int, Tensor] = dict(self.outer.sharded) if self.outer else {}
        self._undo = ExitStack()

    @contextmanager
    def editing(self) -> Iterator[None]:
        """Undo every change if the block raises."""
        token = current.set(self)
        try:
            yield
        except BaseException as error:
            self.group.report_error(error)  # if the others did not fail, they must not wait
            self._undo.close()
            raise
        finally:
            current.reset(token)
        if self.outer:
            self.outer.sharded.update(self.sharded)
            self.outer._undo.callback(self._undo.close)

    def places(self, part: Tensor | nn.Module) -> dict[tuple[nn.Module, str], str]:
        """Return the path of each (module, attribute name) that holds a tensor or submodule."""
        found: dict[tuple[nn.Module, str], str] = {}
        for root in self.roots:
            every = paths.tensors_of(root) if isinstance(part, Tensor) else paths.modules_of(root)
            for path in [path for path, each in every.items() if path and each is part]:
                found.setdefault(paths.owner_of(root, path), path)
        return found

    def rebind(self, old: Tensor | nn.Module, new: Tensor | nn.Module) -> None:
        """Set every attribute that holds `old` to `new`."""
        for owner, name in self.places(old):
            setattr(owner, name, new)
            self._undo.callback(setattr, owner, name, old)

    def replace(self, old: Tensor, data: Tensor) -> Tensor:
        """Make `data` the value of a parameter or buffer, and return what is now in its place."""
        if not isinstance(old, nn.Parameter):
            self.rebind(old, data.requires_grad_(old.requires_grad))
            return data
        new = nn.Parameter(data, old.requires_grad)
        vars(new).update({**vars(old), **vars(new)})
        # Swapping keeps the Python object, which optimizers and other modules may refer to.
        try:
            _swap(old, new)
        except RuntimeError:  # a graph, a view or a weak reference holds the old data
            self.rebind(old, new)
            return new
        self._undo.callback(self._swap_back, old, new)
        return old

    def snapshot(self, module: nn.Module) -> None:
        """Save a subtree's attributes, children and hooks, to undo what a sharder does to them."""
        for each in module.modules():
            for state in (vars(each), *vars(each).values()):
                if isinstance(state, dict):
                    self._undo.callback(_restore_dict, state, list(state.items()))
                elif isinstance(state, set):
                    self._undo.callback(_restore_set, state, list(state))

    def _swap_back(self, parameter: Tensor, original: Tensor) -> None:
        try:
            _swap(parameter, original)
        except RuntimeError:
            self.rebind(parameter, original)


def _swap(one: Tensor, other: Tensor) -> None:
    """Swap the data, class and attributes of two tensors. Raises RuntimeError if one is in use."""
    with ignoring_subclasses():
        torch.utils.swap_tensors(one, other)
        # Each object keeps its dicts of hooks. Assigning them connects them to its new data.
        for tensor in (one, other):
            for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
                if (hooks := getattr(tensor, name)) is not None:
                    setattr(tensor, name, hooks)


def _restore_dict(state: dict[Any, Any], items: list[tuple[Any, Any]]) -> None:
    # A subclass may refuse changes, as the config of a diffusers model does.
    kind: Any = OrderedDict if isinstance(state, OrderedDict) else dict
    kind.clear(state)
    for key, value in items:
        kind.__setitem__(state, key, value)


def _restore_set(state: set[Any], items: list[Any]) -> None:
    set.clear(state)
    set.update(state, items)
