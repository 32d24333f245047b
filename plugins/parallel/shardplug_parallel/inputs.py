"""Cuts the inputs of a root module, so that every rank can pass the whole batch.

A cut input has the same values as before, so the choice of what to cut decides only how the work
is shared. The exception is a model that changes its inputs, and those changes are passed back.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import shardplug
from shardplug import Group, Layout, Split, layout_of
from shardplug.rules import container_items, find_tensors, replace_tensors, write_stamp
from shardplug_parallel.libraries.copies import note_groups

_ATTRIBUTE = "_shardplug_inputs"
_Distributed = shardplug.ShardedTensor | shardplug.PartialTensor
_Key = str | int
"""An argument's name, or its position if it is one of `*args`."""


def cut_inputs(
    root: nn.Module, dim: int, group: Group, split: Callable[[int, Group], Split] = Split.even
) -> None:
    """Have each call of `root` cut its tensor inputs on `dim` over `group`.

    The first input that has this dim gives its length, and the inputs of another length stay whole.
    So do those that are already cut over `group`. `split(length, group)` divides the dim.
    """
    if _ATTRIBUTE not in vars(root):
        root.register_forward_pre_hook(_before_forward, with_kwargs=True)
        root.register_forward_hook(_after_forward, always_call=True, prepend=True)
        vars(root)[_ATTRIBUTE] = _Cutter(_argument_names(root))
    cutter: _Cutter = vars(root)[_ATTRIBUTE]
    vars(root)[_ATTRIBUTE] = _Cutter(cutter.names, {**cutter.axes, group: _Axis(dim, split)})
    note_groups([group])


def cutting_groups(module: nn.Module) -> list[Group]:
    """The groups over which a call of this module cuts its inputs."""
    return list(vars(module)[_ATTRIBUTE].axes) if _ATTRIBUTE in vars(module) else []


def name_inputs(root: nn.Module, group: Group, dims: Mapping[str, int | None]) -> None:
    """After `cut_inputs`: cut these arguments on other dims over `group`. None means whole."""
    axes = vars(root)[_ATTRIBUTE].axes
    axes[group] = _Axis(axes[group].dim, axes[group].split, dict(dims))


@dataclass(frozen=True)
class _Axis:
    """How one group cuts the inputs."""

    dim: int
    split: Callable[[int, Group], Split]
    named: Mapping[Any, int | None] = field(default_factory=dict)

    def dims(self, tensors: list[tuple[_Key, Tensor]]) -> Iterator[int | None]:
        """The dim to cut in each tensor. Each comes with the key of the argument that holds it."""
        dim = self.dim
        usual = (x for key, x in tensors if key not in self.named and x.ndim > dim)
        length = next((_length(x, dim) for x in usual), None)
        if length is None and not self.named:
            shapes = ", ".join(f"{key!r} has {x.ndim} dims" for key, x in tensors)
            raise ValueError(
                f"cannot cut the inputs on dim {dim}: {shapes or 'there is no tensor among them'}. "
                "Say which to cut, and where, with parallelize(..., inputs=...)"
            )
        for key, x in tensors:
            if key not in self.named:
                yield dim if x.ndim > dim and _length(x, dim) == length else None
            elif (own := self.named[key]) is None or -x.ndim <= own < x.ndim:
                yield None if own is None else own % x.ndim
            else:
                raise ValueError(
                    f"cannot cut the input {key!r} on dim {own}, as it has {x.ndim} dims"
                )


@dataclass(eq=False)
class _Cutter:
    """The axes that cut one root's inputs, and the copies that its running calls were given."""

    names: list[str]
    axes: dict[Group, _Axis] = field(default_factory=dict)
    running: list["_Copies"] = field(default_factory=list)

    def __deepcopy__(self, memo: object) -> "_Cutter":
        return _Cutter(self.names, dict(self.axes))  # a group cannot be copied

    def layouts(self, arguments: Mapping[_Key, Any]) -> list[tuple[_Key, Tensor, Layout]]:
        """The tensors that need another cut, each with its argument's key and its new layout."""
        keys = dict.fromkeys([*(name for name in self.names if name in arguments), *arguments])
        tensors = [(key, x) for key in keys for x in find_tensors(arguments[key])]
        layouts = [layout_of(x) for _, x in tensors]
        for group, axis in self.axes.items():
            for at, ((key, x), dim) in enumerate(zip(tensors, axis.dims(tensors), strict=True)):
                if dim is not None:
                    if kind := shardplug.special_kind(x):
                        raise TypeError(
                            f"cannot cut the input {key!r}, which is {kind}. To leave it whole, "
                            f"call parallelize(..., inputs={{{key!r}: None}})"
                        )
                    layouts[at] = _with_cut(x, layouts[at], dim, group, axis)
        pairs = zip(tensors, layouts, strict=True)
        cuts = [(key, x, new) for (key, x), new in pairs if new and new is not layout_of(x)]
        # The model may differentiate by such an input, and no other input depends on a copy of it.
        sources = _sources_among([x for _, x, _ in cuts], [x for _, x in tensors])
        return [(key, x, new) for key, x, new in cuts if id(x) not in sources]


def _sources_among(candidates: list[Tensor], tensors: list[Tensor]) -> set[int]:
    """The ids of the candidates from which autograd has seen one of the tensors computed."""
    tracked = [x for x in candidates if x.requires_grad]
    if not tracked or all(x.grad_fn is None or [*map(id, tracked)] == [id(x)] for x in tensors):
        return set()
    edges = {(x.grad_fn, x.output_nr): id(x) for x in tracked if x.grad_fn}
    oldest = min(x.grad_fn._sequence_nr() if x.grad_fn else -1 for x in tracked)
    waiting = [x.grad_fn for x in tensors if x.grad_fn]
    found, seen = set(), set(waiting)
    while waiting:
        for node, position in waiting.pop().next_functions:
            if node and (node, position) in edges:
                found.add(edges[node, position])
            if isinstance(node, torch._C._functions.AccumulateGrad):  # type: ignore[attr-defined]
                found.add(id(node.variable))
            elif node and node not in seen and node._sequence_nr() >= oldest:
                seen.add(node)
                waiting.append(node)
    return found


def _with_cut(x: Tensor, layout: Layout | None, dim: int, group: Group, axis: _Axis) -> Layout:
    """The layout with a cut over `group`, if it has none yet."""
    if layout is None:
        return Layout(x.shape, dim, axis.split(x.shape[dim], group), x.stride()).fresh
    if group in layout.groups:
        return layout
    if any(dim == taken for taken, _ in layout.cuts):
        return layout.joined(Layout(x.shape, dim, layout.even_split(dim, group)))
    return layout.joined(Layout(x.shape, dim, axis.split(x.shape[dim], group)))


class _Copies:
    """The copies of tensors and containers that one call got in place of the caller's own."""

    def __init__(self) -> None:
        self.handling = sys.exception()  # by which to tell whether the call itself has raised
        self.inputs: list[Tensor] = []  # all of the caller's tensors, cut or not
        self.originals: dict[int, Any] = {}
        self.states: list[tuple[Any, Any]] = []  # each copy, with what tells if it has changed

    def add(self, original: Any, copy: Any) -> None:
        if copy is original or id(copy) in self.originals:
            return
        self.originals[id(copy)] = original
        if isinstance(copy, Tensor):
            self.states.append((copy, (write_stamp(copy), copy.grad_fn)))
            return
        self.states.append((copy, items := _items(copy)))
        for key, old in _items(original).items():
            self.add(old, items[key])

    def pass_back(self) -> None:
        """Make the changes to the caller's inputs that the model made to the copies."""
        for copy, state in self.states:
            original = self.originals[id(copy)]
            if isinstance(copy, Tensor):
                if write_stamp(copy) != state[0]:
                    with torch.set_grad_enabled(copy.grad_fn is not state[1]):
                        self._write_back(original, copy)
                if copy.requires_grad and copy.is_leaf and not original.requires_grad:
                    _pass_gradient(original.requires_grad_(), copy)
                    copy.register_post_accumulate_grad_hook(partial(_pass_gradient, original))
                continue
            items = _items(copy)
            if list(items) == list(state) and all(items[key] is state[key] for key in items):
                continue
            items = {key: self.originals.get(id(item), item) for key, item in items.items()}
            if isinstance(original, list):
                original[:] = items.values()
            elif isinstance(original, Mapping):
                original.clear()  # type: ignore[attr-defined]
                original.update(items)  # type: ignore[attr-defined]
            else:
                for key, item in items.items():
                    setattr(original, key, item)

    def _write_back(self, original: Tensor, copy: Tensor) -> None:
        """Raise if the write would have reached another input, whose copy has missed it."""
        others = [x for x in self.inputs if x is not original and _share_storage(x, original)]
        before = [x.detach().clone() for x in others]
        if same_shape := copy.shape == original.shape:
            original.copy_(_like(original, copy))
        pairs = zip(others, before, strict=True)
        if not same_shape or not all(x.allclose(old, 0, 0, equal_nan=True) for x, old in pairs):
            what = "an input that shares memory with another" if same_shape else "an input's shape"
            raise RuntimeError(
                f"the model changed {what} in place, but it got a copy that is cut over the ranks. "
                "Pass a clone, or leave the input whole with parallelize(..., inputs={name: None})"
            )


def _share_storage(x: Tensor, y: Tensor) -> bool:
    plain = not any(isinstance(t, _Distributed) or shardplug.special_kind(t) for t in (x, y))
    return plain and x.untyped_storage() is y.untyped_storage()


def _like(original: Tensor, value: Tensor) -> Tensor:
    return value if layout_of(original) else shardplug.full_tensor(value)


def _pass_gradient(original: Tensor, copy: Tensor) -> None:
    """Move the gradient of a copy, which the model has made require one, to the caller's input."""
    if copy.grad is not None:
        grad, copy.grad = _like(original, copy.grad), None
        original.grad = grad if original.grad is None else original.grad + grad


def _before_forward(root: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    cutter: _Cutter = vars(root)[_ATTRIBUTE]
    cutter.running.append(copies := _Copies())
    keys: list[_Key] = [*cutter.names, *range(len(cutter.names), len(args))][: len(args)]
    arguments = {**dict(zip(keys, args, strict=True)), **kwargs}
    try:
        layouts = cutter.layouts(arguments)
    except Exception as error:
        for group in cutter.axes:
            group.report_error(error)  # if the others did not fail, they must not wait
        raise
    # No op will see these whole, so the ranks' batches must be compared here.
    plain = list({id(x): x for _, x, _ in layouts if not isinstance(x, _Distributed)}.values())
    for group in cutter.axes:
        if plain and group.spot_checks:
            group.spot_checks.note_op(cut_inputs, plain, plain[0].device)

    copies.inputs = find_tensors(arguments)
    made: dict[tuple[int, Layout], Tensor] = {}  # a tensor that is passed twice is cut once
    cuts: dict[_Key, dict[int, Tensor]] = {}
    for key, x, layout in layouts:
        if (id(x), layout) not in made:
            made[id(x), layout] = shardplug.reshard(x, layout)
            vars(made[id(x), layout]).update(public_attributes(x))
        cuts.setdefault(key, {})[id(x)] = made[id(x), layout]
    for key, cut in cuts.items():
        own = arguments[key]
        arguments[key] = replace_tensors(own, lambda x, cut=cut: cut.get(id(x), x))  # type: ignore[misc]
        copies.add(own, arguments[key])
    return tuple(arguments[key] for key in keys), {name: arguments[name] for name in kwargs}


def _after_forward(root: nn.Module, args: Any, output: Any) -> None:
    if running := vars(root)[_ATTRIBUTE].running:  # or a hook raised before `_before_forward` ran
        copies = running.pop()
        if sys.exception() is copies.handling:
            copies.pass_back()


def public_attributes(x: Tensor) -> dict[str, Any]:
    """What the program has set on a tensor, which a stand-in for it must have too."""
    return {name: value for name, value in vars(x).items() if not name.startswith("_")}


def _argument_names(root: nn.Module) -> list[str]:
    """The names of the arguments that `root` can take by position."""
    parameters = inspect.signature(root.forward).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _items(container: Any) -> dict[Any, Any]:
    return dict(container_items(container) or ())


def _length(x: Tensor, dim: int) -> int:
    return -1 if x.is_nested else x.shape[dim]  # a nested tensor may have no shape
