"""Products that sum over dims. Splitting such a dim leaves the sum pending."""

import contextlib
import functools
import string
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardplug import rules
from shardplug.rules import Dims, Label
from shardplug_ops._family import Family, Op, is_autocast
from shardplug_ops._local import viewed
from shardplug_ops._shapes import wrap_dim

family = Family()
family.rule(rules.einsum, "mm", "ik,kj->ij")
family.rule(rules.einsum, "bmm", "bik,bkj->bij")
family.rule(rules.einsum, "mv", "ik,k->i")
family.rule(rules.einsum, "dot vdot", "k,k->")
family.rule(rules.einsum, "outer ger", "i,j->ij")
family.rule(rules.composite, "Tensor.__rmatmul__")


def _contraction(
    inputs: dict[Tensor, Sequence[Label]],
    output: Sequence[Label],
    term: Tensor | None = None,
    view: bool | None = None,
) -> Dims:
    """A contraction over the labels that the output lacks, with a term broadcast onto it."""
    sizes = {k: n for x, labels in inputs.items() for k, n in zip(labels, x.shape, strict=False)}
    summed = sizes.keys() - {*output, None}
    if term is not None:
        if term.ndim > len(output):
            raise RuntimeError(f"cannot add a shape of {list(term.shape)} to {len(output)} dims")
        labels = zip(output[len(output) - term.ndim :], term.shape, strict=True)
        inputs[term] = [None if size == 1 != sizes[label] else label for label, size in labels]
    # With an empty matrix, addmv gives its result the shape of a 0-dim term.
    pad = getattr(term, "ndim", 1) == 0
    return Dims(inputs, output, summed=summed, added=[term], pad=pad, view=view)


@family.describes("F.linear")
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Dims:
    batch, out = list(range(input.ndim - 1)), ["out"] * (weight.ndim - 1)
    # Torch folds a contiguous batch and returns a view, and a shard may be contiguous by chance.
    view = None if bias is None or input.ndim < 3 or input.is_contiguous() else False
    return _contraction({input: [*batch, "in"], weight: [*out, "in"]}, [*batch, *out], bias, view)


@family.describes("F.bilinear")
def _bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Dims:
    batch = list(range(input1.ndim - 1))
    inputs: Any = {input1: [*batch, "i"], input2: [*batch, "j"], weight: "oij"}
    return _contraction(inputs, [*batch, "o"], bias)


@family.describes("matmul linalg.matmul")
def _matmul(input: Tensor, other: Tensor) -> Dims:
    batch, (left, right) = rules.broadcast(input.shape[:-2], other.shape[:-2])
    rows, columns = ["i"] * (input.ndim > 1), ["j"] * (other.ndim > 1)
    inputs: Any = {input: [*left, *rows, "k"], other: [*right, "k", *columns]}
    # A matrix times a batch is a view if it has one row or column, as a shard may.
    folds = input.ndim == 2 < other.ndim and min(len(input), other.shape[-1]) > 1
    return _contraction(inputs, [*batch, *rows, *columns], view=False if folds else None)


def _added_product(one: str, other: str, output: str) -> Op:
    """The description of `input + product`, from the labels of its factors and its result."""

    def describe(input: Tensor, *factors: Tensor, **named: Any) -> Dims | None:
        # Sorted, the names are in the op's order: mat1 and mat2, or mat and vec.
        names = sorted(named.keys() - {"alpha", "beta", "out_dtype"})
        tensors = [*factors, *(named[name] for name in names)]
        if len(tensors) != 2 or not all(isinstance(x, Tensor) for x in tensors):
            return None
        return _contraction({tensors[0]: one, tensors[1]: other}, output, input)

    return describe


family.describes("addmm[_]")(_added_product("ik", "kj", "ij"))
family.describes("addmv[_]")(_added_product("ik", "k", "i"))
family.describes("addr[_]")(_added_product("i", "j", "ij"))
family.describes("addbmm[_]")(_added_product("bik", "bkj", "ij"))
family.describes("baddbmm[_]")(_added_product("bik", "bkj", "bij"))


@family.serves("inner")
def _inner(op: Op, input: Tensor, other: Tensor) -> Tensor:
    if not input.ndim or not other.ndim:
        return input * other
    if input.shape[-1] != other.shape[-1]:
        raise RuntimeError(f"inner: the last dims of {input.shape} and {other.shape} must match")
    return torch.tensordot(input, other, ([-1], [-1]))


def _tensordot(a: Tensor, b: Tensor, dims: Any = 2) -> Dims | None:
    if isinstance(dims, Tensor):
        return None
    pairs = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    left: list[Label] = [("a", dim) for dim in range(a.ndim)]
    right: list[Label] = [("b", dim) for dim in range(b.ndim)]
    output = left + right
    for at, (i, j) in enumerate(zip(*pairs, strict=True)):
        i, j = wrap_dim(i, a.ndim), wrap_dim(j, b.ndim)
        output = [label for label in output if label not in (("a", i), ("b", j))]
        # A dim of size 1 is broadcast against the other.
        left[i] = right[j] = at if a.shape[i] == b.shape[j] else None
    return _contraction({a: left, b: right}, output)


@family.serves("linalg.vecdot")
def _vecdot(op: Op, input: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    dtype = op(input.new_ones(1), y.new_ones(1)).dtype  # autocast may lower it
    dim = 0 if input.ndim == y.ndim == 1 else dim  # torch ignores it for vectors
    return (input.to(dtype).conj() * y.to(dtype)).sum(dim, dtype=dtype)


@family.serves("linalg.multi_dot")
def _multi_dot(op: Op, tensors: Sequence[Tensor]) -> Tensor:
    op([torch.empty(x.shape, dtype=x.dtype, device="meta") for x in tensors])  # checks shapes
    sizes = [tensors[0].shape[:-1].numel(), *map(len, tensors[1:]), tensors[-1].shape[1:].numel()]

    @functools.cache
    def cheapest(start: int, stop: int) -> tuple[int, int]:
        """The cost of a run of factors, and where to cut it. Torch picks its order so too."""
        ends = sizes[start] * sizes[stop]
        costs = (
            (cheapest(start, at)[0] + cheapest(at, stop)[0] + ends * sizes[at], at)
            for at in range(start + 1, stop)
        )
        return min(costs, default=(0, 0))

    def product(start: int, stop: int) -> Tensor:
        at = cheapest(start, stop)[1]
        return product(start, at) @ product(at, stop) if at else tensors[start]

    return viewed(product(0, len(tensors)))


def _einsum_as_view(equation: Any, *operands: Any) -> Any:
    """With one operand and nothing to sum, the result is a view: `einsum("ii->i", x).zero_()`."""
    dims = _einsum_dims(equation, *operands)
    if "," in equation or not _is_view(dims):
        return NotImplemented
    ((x, given),) = dims.inputs.items()
    labels = list(given)
    while twice := [label for label in labels if labels.count(label) > 1]:
        first = labels.index(twice[0])
        second = labels.index(twice[0], first + 1)
        x = x.diagonal(0, first, second)
        labels = [*(k for dim, k in enumerate(labels) if dim not in (first, second)), twice[0]]
    return x.permute([labels.index(label) for label in dims.output])


def _is_view(dims: Dims) -> bool:
    labels, *others = dims.inputs.values()
    return not others and set(labels) == set(dims.output)


def _einsum(equation: Any, *operands: Any) -> Dims | None:
    dims = _einsum_dims(equation, *operands)
    return None if _is_view(dims) else dims


def _einsum_dims(equation: Any, *operands: Any) -> Dims:
    if len(operands) == 1 and isinstance(operands[0], Sequence):
        operands = tuple(operands[0])
    terms, arrow, result = equation.replace(" ", "").partition("->")
    if len(terms.split(",")) != len(operands):
        raise RuntimeError(f"einsum: {equation!r} does not have {len(operands)} operands")
    if not arrow:
        result = "..." + "".join(sorted(c for c in string.ascii_letters if terms.count(c) == 1))
    spelt = [
        _spell(term, x.ndim - len(term.replace("...", "")))
        for term, x in zip(terms.split(","), operands, strict=True)
    ]
    sizes: dict[Label, int] = {}
    for labels, x in zip(spelt, operands, strict=True):
        if len(labels) != x.ndim:
            raise RuntimeError(f"einsum: {equation!r} does not fit the shape {list(x.shape)}")
        if len(set(zip(labels, x.shape, strict=True))) > len(set(labels)):
            raise RuntimeError(f"einsum: {equation!r} repeats a letter for dims of different sizes")
        sizes.update(
            (k, n) for k, n in zip(labels, x.shape, strict=True) if n != 1 or k not in sizes
        )
    inputs: Any = {
        x: [None if n == 1 != sizes[k] else k for k, n in zip(labels, x.shape, strict=True)]
        for labels, x in zip(spelt, operands, strict=True)
    }
    return _contraction(inputs, _spell(result, sum(isinstance(k, int) for k in sizes)))


def _spell(term: str, dots: int) -> list[Label]:
    """List an einsum term's letters. Its ellipsis becomes `dots` dims, numbered from the end."""
    before, ellipsis, after = term.partition("...")
    return [*before, *(range(-dots, 0) if ellipsis else ()), *after]


def _in_one_dtype(op: Op, *args: Any, **kwargs: Any) -> Any:
    """Cast to the dense result's dtype first, where a shard's result could have another.

    These ops pick kernels by which dims have size 1. Only some kernels are autocast, and only
    some widen integers.
    """
    first, *others = tensors = list(rules.tensors_in(args))
    device, autocast = first.device.type, is_autocast(first)
    alike = all(x.dtype is _widest_if_integer(first.dtype) for x in tensors)
    if not others or (alike and not autocast):
        return NotImplemented
    small = rules.map_tensors(lambda x: x.new_ones([min(n, 2) for n in x.shape]), args)
    dtype = op(*small, **kwargs).dtype
    args = rules.map_tensors(lambda x: x.to(_widest_if_integer(dtype)), args)
    with torch.autocast(device, enabled=False) if autocast else contextlib.nullcontext():
        result = op(*args, **kwargs)
    return result if result.dtype is dtype else result.to(dtype)


def _widest_if_integer(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point or dtype.is_complex else torch.int64


family.serves("tensordot", lambda op: rules.labelled(op, _tensordot))(_in_one_dtype)
family.serves(
    "einsum", lambda op: rules.labelled(op, _einsum, otherwise=_einsum_as_view, mesh=True)
)(_in_one_dtype)
