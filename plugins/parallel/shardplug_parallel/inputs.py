"""Cuts the inputs of a root module, so that every rank can pass the whole batch.

A cut input has the same values as before, so the choice of what to cut decides only how the work
is shared. The exception is a model that changes its inputs, and those changes are passed back.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

import shardplug
from shardplug import Group, Layout, Split, layout_of
from shardplug.rules import container_items, replace_tensors, write_stamp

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
        tensors = [(key, x) for key in keys for x in _tensors_in(arguments[key])]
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
        return [
            (key, x, layout) for (key, x), layout in pairs if layout and layout is not layout_of(x)
        ]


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
                        original.copy_(copy if layout_of(original) else shardplug.full_tensor(copy))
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

    made: dict[tuple[int, Layout], Tensor] = {}  # a tensor that is passed twice is cut once
    cuts: dict[_Key, dict[int, Tensor]] = {}
    for key, x, layout in layouts:
        if (id(x), layout) not in made:
            made[id(x), layout] = shardplug.reshard(x, layout)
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


def _argument_names(root: nn.Module) -> list[str]:
    """The names of the arguments that `root` can take by position."""
    parameters = inspect.signature(root.forward).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    replace_tensors(value, lambda x: found.append(x) or x)  # type: ignore[func-returns-value]
    return found


def _items(container: Any) -> dict[Any, Any]:
    return dict(container_items(container) or ())


def _length(x: Tensor, dim: int) -> int:
    return -1 if x.is_nested else x.shape[dim]  # a nested tensor may have no shape
