"""Follows labels, which stand for the output features of weights, through ATen ops.

A weight that reads unlabelled features starts a block, and gives its outputs new labels. One that
reads labelled features takes those labels, and ends the block. The ops between the two only have to
keep each unit, such as an attention head, on its rank.
"""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from shardplug.rules import tensors_in
from shardplug_transformers._units import Units, compact

#: The products, each with the place of its first factor among the arguments.
PRODUCTS = {
    **dict.fromkeys(["mm", "bmm", "_grouped_mm", "grouped_mm_fallback"], 0),
    **dict.fromkeys(["addmm", "baddbmm"], 1),
}
_COPIES = {"clone", "_to_copy", "detach", "alias"}
_MOVES = {"cat", "stack", "repeat", "index", "index_select", "constant_pad_nd", "roll", "flip"}
_ELEMENTWISE = {"masked_fill", "tril", "triu", "_prelu_kernel"}
_MIXES = {"_softmax", "_safe_softmax", "_log_softmax", "cumsum", "amax", "max", "logsumexp"}
_STATISTICS = {"mean", "sum", "var", "var_mean", "linalg_vector_norm"}
# They read no feature, or only check for overflow.
_IGNORED = {"any", "all", "isinf", "isnan", "_local_scalar_dense", "_is_all_true"}


class Origin(NamedTuple):
    """The parameter behind a tensor."""

    path: str
    twin: Tensor
    """A meta tensor that has been through the same views. Its strides say where each dim went."""
    pure: bool
    """Whether it is still the parameter, and not something computed from it."""


class Value(NamedTuple):
    """What is known of a tensor: its features' labels, or the parameter that it came from."""

    labels: Tensor | None = None
    origin: Origin | None = None


@dataclass
class Use:
    """How a weight is split."""

    dim: int
    labels: Tensor
    gives: bool
    """Whether it starts a block, by giving labels. Otherwise it takes them, and ends one."""
    time: int
    """Its place in the order in which the weights were first used."""


@dataclass
class Flow:
    """What one trace has found so far. Weights go by their paths."""

    shapes: dict[str, torch.Size]
    banned: Collection[str] = ()
    """Weights that must not give labels."""
    heads: Collection[str] = ()
    """Weights that must not take any."""
    units: Units = field(default_factory=Units)
    uses: dict[str, Use] = field(default_factory=dict)
    followers: dict[str, list[tuple[int, Tensor]]] = field(default_factory=dict)
    """Biases and the like: each dim of theirs that met labels, with those labels."""
    alone: dict[str, int] = field(default_factory=dict)
    """For each weight, the dim whose split costs one all-reduce and leaves its result plain."""
    tables: set[str] = field(default_factory=set)
    """Weights in which rows were looked up."""
    seen: set[str] = field(default_factory=set)
    """Weights that any op read."""
    values: Any = field(default_factory=WeakIdKeyDictionary)
    """The `Value` of each live tensor."""
    _clock: Any = field(default_factory=itertools.count)

    def add_parameter(self, path: str, stand_in: Tensor) -> None:
        twin = torch.empty(stand_in.shape, device="meta")
        self.values[stand_in] = Value(None, Origin(path, twin, True))

    def follow(self, op: Any, args: Any, kwargs: Any, inputs: list[Tensor], result: Any) -> None:
        """Note what an op that has run made of its inputs."""
        outputs = list(tensors_in(result))
        given = [self._of(x) for x in inputs]
        self.seen.update(value.origin.path for value in given if value.origin)
        try:
            values = self._rule(op, args, kwargs, inputs, outputs)
        except (RuntimeError, IndexError, ValueError, TypeError):
            values = None
        if values is None:
            for value in given:
                self.units.drop(value.labels)
        for x, value in zip(outputs, [*(values or ()), *[Value()] * len(outputs)], strict=False):
            self.values[x] = value

    def _of(self, x: Any) -> Value:
        return self.values.get(x, Value()) if isinstance(x, Tensor) else Value()

    def _rule(
        self, op: Any, args: Any, kwargs: Any, inputs: list[Tensor], outputs: list[Tensor]
    ) -> Sequence[Value] | None:
        """The outputs' values, or None for an op that is not understood."""
        name, first = op.overloadpacket.__name__.rstrip("_"), self._of(args[0])
        if name in _IGNORED or name.endswith("_like") or name.startswith("new_"):
            return []
        if name in _COPIES:
            return [first]
        if name in PRODUCTS:
            at = PRODUCTS[name]
            labels = self._product(args[at], args[at + 1])
            labels = labels if labels is None else _with_dims(labels, outputs[0].ndim)
            return [self._elementwise(args[:at], outputs[0], labels)]
        if name == "embedding":
            return self._look_up(args[0], outputs[0])
        if name == "convolution":
            self._conv(args)
            return None
        if op.is_view or name == "_unsafe_view" or name in _MOVES:
            return self._move(op, name, args, kwargs, outputs)
        if name == "copy":
            return [self._write(args[0], self._of(args[1]).labels)]
        if torch.Tag.pointwise in op.tags or name in _ELEMENTWISE:
            return [self._elementwise(inputs, outputs[0])]
        if first.labels is None:
            return None
        if name == "native_layer_norm":
            self.units.normalise(first.labels, range(-len(args[1]), 0))
            return [self._elementwise(inputs, outputs[0])]
        if name in _MIXES or name in _STATISTICS:
            return self._reduce(name, args, outputs)
        return None

    def _dim_of(self, origin: Origin | None, dim: int) -> int | None:
        """The parameter's dim that is a tensor's `dim`, whole."""
        if origin is None or origin.twin.ndim < -dim or origin.twin.shape[dim] == 1:
            return None
        shape = self.shapes[origin.path]
        wanted = origin.twin.shape[dim], origin.twin.stride(dim)
        found = (d for d, size in enumerate(shape) if (size, shape[d + 1 :].numel()) == wanted)
        return next(found, None)

    def _product(self, left: Tensor, right: Tensor) -> Tensor | None:
        """The labels of `left @ right`."""
        one, other = self._of(left), self._of(right)
        if other.origin and other.origin.pure:
            return self._times_weight(one.labels, other.origin)
        if one.origin and one.origin.pure:
            flipped = one.origin._replace(twin=one.origin.twin.mT)
            labels = self._times_weight(None if other.labels is None else other.labels.mT, flipped)
            return None if labels is None else _with_dims(labels, 2).mT
        rows, columns = self.units.along(one.labels, [-1]), self.units.along(other.labels, [-2])
        return self.units.meet(rows, columns)

    def _times_weight(self, labels: Tensor | None, weight: Origin) -> Tensor | None:
        """The labels of `features @ weight`. The weight either takes labels or gives them."""
        path, labels = weight.path, self.units.live(labels)
        inner, outer = self._dim_of(weight, -2), self._dim_of(weight, -1)
        use = self.uses.get(path)
        if inner is not None:
            self.alone.setdefault(path, inner)
        if labels is not None and inner is not None and path not in self.heads:
            fits = use is None or (use.dim == inner and not use.gives)
            if fits and labels.shape[-1] == labels.numel() > 1 and not self.units.is_latent(labels):
                taken = Use(inner, labels.flatten(), False, next(self._clock))
                self.units.join(self.uses.setdefault(path, taken).labels, taken.labels)
                return None
        self.units.drop(labels)
        if outer is None or path in self.banned:
            return None
        if use is None:
            fresh = self.units.new(self.shapes[path][outer])
            use = self.uses[path] = Use(outer, fresh, True, next(self._clock))
        return use.labels if use.gives and use.dim == outer else None

    def _look_up(self, table: Tensor, out: Tensor) -> list[Value]:
        """Treat looked-up rows like a bias, so that T5's position bias splits with its heads."""
        if (origin := self._of(table).origin) is None or self._dim_of(origin, -2) != 0:
            return []
        self.tables.add(origin.path)
        self.alone[origin.path] = 0
        return [Value(None, Origin(origin.path, origin.twin[0].expand(out.shape), False))]

    def _conv(self, args: Any) -> None:
        """A convolution is in no block, but its weight can be split alone, by input channel."""
        origin, transposed, groups = self._of(args[1]).origin, args[6], args[8]
        if origin and not transposed and groups == 1 and args[1].shape == self.shapes[origin.path]:
            self.alone.setdefault(origin.path, 1)

    def _elementwise(
        self, inputs: Sequence[Tensor], out: Tensor, labels: Tensor | None = None
    ) -> Value:
        """Join the labels that line up. A parameter among the operands is split as they are."""
        given = [self._of(x) for x in inputs]
        for value in given:
            if value.labels is not None:
                labels = value.labels if labels is None else self.units.meet(labels, value.labels)
        origins = [value.origin for value in given if value.origin]
        if labels is None:
            if len(origins) != 1:
                return Value()
            return Value(None, Origin(origins[0].path, origins[0].twin.expand(out.shape), False))
        labels = _with_dims(labels, out.ndim)
        varying = [dim for dim in range(-labels.ndim, 0) if labels.shape[dim] > 1]
        for origin in origins if len(varying) == 1 else ():
            if (dim := self._dim_of(origin, varying[0])) is not None:
                self.followers.setdefault(origin.path, []).append((dim, labels.flatten()))
        return Value(labels)

    def _write(self, target: Tensor, labels: Tensor | None) -> Value:
        """A copy into a slice labels that part of its base: some models join tensors so."""
        if labels is None:
            return Value()
        if (base := target._base) is not None and base.is_contiguous():
            whole, old = torch.zeros(base.shape, dtype=torch.long), self._of(base).labels
            if old is not None:
                whole += old
            offset = target.storage_offset() - base.storage_offset()
            whole.as_strided(target.shape, target.stride(), offset).copy_(labels)
            self.values[base] = Value(compact(whole))
        return Value(_with_dims(labels, target.ndim))

    def _reduce(self, name: str, args: Any, outputs: list[Tensor]) -> list[Value]:
        """A softmax, sum or the like mixes the features along its dims."""
        x, dims = args[0], args[1 + (name == "linalg_vector_norm") :][:1]
        if not dims or dims[0] is None:
            return []  # one number, which the ranks combine cheaply
        dims = [dim % x.ndim for dim in ([dims[0]] if isinstance(dims[0], int) else dims[0])]
        mix = self.units.normalise if name in _STATISTICS else self.units.along
        if (labels := mix(self._of(x).labels, dims)) is None:
            return []
        return [Value(labels if out.ndim == x.ndim else labels.squeeze(dims)) for out in outputs]

    def _move(
        self, op: Any, name: str, args: Any, kwargs: Any, outputs: list[Tensor]
    ) -> list[Value] | None:
        """An op that only rearranges elements does the same to their labels."""
        if name == "as_strided":
            return None
        if name in ("view_as_complex", "view_as_real"):
            return self._complex_view(name, args[0])
        if name in ("view", "_unsafe_view"):
            op, args = torch.reshape, (args[0], outputs[0].shape)
        elif name == "constant_pad_nd":
            args = args[:2]
        if origin := self._of(args[0]).origin:
            if name in ("index", "index_select"):  # some experts' weights
                twins = origin.twin[0].expand(outputs[0].shape)
            elif name not in _MOVES:
                twins = op(origin.twin, *args[1:], **kwargs)
            else:
                return []
            return [Value(None, origin._replace(twin=twin)) for twin in tensors_in(twins)]
        sources = list(tensors_in(args[:1]))
        found = [self._of(x).labels for x in sources]
        if all(labels is None for labels in found):
            return []
        blank = torch.zeros((), dtype=torch.long)
        spread = [
            (blank if labels is None else labels).expand(x.shape)
            for labels, x in zip(found, sources, strict=True)
        ]
        moved = op(spread[0] if isinstance(args[0], Tensor) else spread, *args[1:], **kwargs)
        return [Value(compact(x) if x.numel() else None) for x in tensors_in(moved)]

    def _complex_view(self, name: str, x: Tensor) -> list[Value] | None:
        """The two parts of a complex number are one unit."""
        labels = self._of(x).labels
        if labels is None:
            return None
        if name == "view_as_real":
            return [Value(labels.unsqueeze(-1))]
        labels = self.units.along(labels, [-1])
        return [] if labels is None else [Value(labels.squeeze(-1))]


def _with_dims(labels: Tensor, ndim: int) -> Tensor:
    return labels.reshape((1,) * (ndim - labels.ndim) + labels.shape)
