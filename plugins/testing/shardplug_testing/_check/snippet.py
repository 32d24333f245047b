"""Writes a failing case as a test."""

import cmath
import itertools
import math
import re
import string
from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from shardplug import ChunkShardingSpec, EnumerableShardingSpec, Implementation, op_name
from shardplug_testing._check.samples import Sample
from shardplug_testing._mesh import MeshSpec
from shardplug_testing._pickling import dumps
from shardplug_testing._sweep import Case, spans_axes

_AXES = ("row", "column")


def write(op: Implementation, sample: Sample, size: int, case: Case, calls: int) -> str:
    """A whole file for pytest, which runs `case` on `size` ranks, `calls` times over."""
    assertion = "assert_raises_like_dense" if sample.rejection else "assert_equals_dense"
    imports = {"import pytest", "import torch", f"from shardplug.testing import {assertion}"}
    function = _function(op, sample.spelling, imports)
    letters = itertools.chain(string.ascii_lowercase, map("x{}".format, itertools.count()))
    names = [_Name(letter) for letter in itertools.islice(letters, len(sample.tensors))]
    args, kwargs = sample.holding(names)
    arguments = [_literal(value, imports, names) for value in args]
    arguments += [f"{key}={_literal(value, imports, names)}" for key, value in kwargs.items()]
    options = "specs=[specs]" if calls == 1 else f"specs=[specs] * {calls}"
    if sample.strides:
        options += f', strides="{sample.strides}"'
    if not sample.rejection:
        options += ", gradients=False" * (not sample.is_tracked) + ", aliases=True"
    inputs, call = ", ".join(names), f"{function}({', '.join(arguments)})"
    cuts = (
        _layout(cut, name, x.shape, imports) if isinstance(cut, MeshSpec) else _spec(cut, imports)
        for cut, name, x in zip(case, names, sample.tensors, strict=True)
    )
    device = "" if sample.device == "cpu" else f'device="{sample.device}"'
    moved = [name for at, name in enumerate(names) if device and at != sample.on_host]
    body = [
        *(f"{name} = {_tensor(x)}" for name, x in zip(names, sample.tensors, strict=True)),
        *(f"{name} = {name}.to({device})" for name in moved),
        *[f"{', '.join(_AXES)} = collectives.grid(group_of(), 2, 2)"] * spans_axes(case),
        f"specs = [{', '.join(cuts)}]",
        f"{assertion}(lambda {inputs}: {call}, {inputs}, {options})",
    ]
    if special := sorted(set(re.findall(r"\b(inf|nan)\b", "".join(body)))):
        imports.add(f"from math import {', '.join(special)}")
    head = sorted(imports, key=lambda line: (line.startswith("from"), line))
    suffix = f"_with_{sample.variant.replace(' ', '_')}" if sample.variant else ""
    test = f"def test_{op.name.rpartition('.')[2].strip('_')}{suffix}():"
    marker = f"@pytest.mark.ranks({size}, {device})" if device else f"@pytest.mark.ranks({size})"
    return "\n".join([*head, "", "", marker, test, *(f"    {line}" for line in body)])


def _function(op: Implementation, spelling: int, imports: set[str]) -> str:
    function = op.spellings[spelling]
    name = op_name(function)
    if name.startswith("torch.ops."):  # it exists only once something has defined it
        imports.add(f"import {op.module}")
    elif not name.startswith("torch."):
        imports.add(f"import {function.__module__}")
    is_property = getattr(function, "__name__", "") == "__get__"
    return f"{name}.__get__" if is_property else name


class _Name(str):
    """A variable in place of a tensor. Its repr has no quotes."""

    __repr__ = str.__str__


def _tensor(x: Tensor) -> str:
    def numbers(value: Any) -> str:
        if isinstance(value, list):
            return f"[{', '.join(map(numbers, value))}]"
        if isinstance(value, complex) and not cmath.isfinite(value):  # its repr may have "nanj"
            return f"complex({value.real}, {value.imag})"
        # The shortest digits that give the same float32.
        return str(numpy.float32(value)) if x.dtype is torch.float32 else repr(value)

    if x.numel() > 100 and (block := _repeated_block(x.detach())).shape != x.shape:
        times = [math.ceil(n / period) for n, period in zip(x.shape, block.shape, strict=True)]
        text = f"{_tensor(block)}.repeat({times})"
        if math.prod(times) * block.numel() > x.numel():
            text += f"[{', '.join(f':{n}' for n in x.shape)}]"
        return text + ".requires_grad_()" * x.requires_grad
    usual = x.dtype is torch.float32 or (x.numel() and x.dtype in (torch.int64, torch.bool))
    options = ("" if usual else f", dtype={x.dtype}") + ", requires_grad=True" * x.requires_grad
    if not x.numel():
        return f"torch.zeros({list(x.shape)}{options})"
    return f"torch.tensor({numbers(x.tolist())}{options})"


def _repeated_block(x: Tensor) -> Tensor:
    """The smallest corner of `x` that gives all of it when repeated, as a long variant's does."""
    for dim, n in enumerate(x.shape):
        for period in range(1, n):
            if torch.equal(x.narrow(dim, period, n - period), x.narrow(dim, 0, n - period)):
                x = x.narrow(dim, 0, period)
                break
    return x


def _layout(cut: MeshSpec, name: str, shape: Sequence[int], imports: set[str]) -> str:
    """Source code for the layout of the variable `name` on the mesh."""
    imports.add("from shardplug import Layout, Split, collectives, group_of")
    parts = {axis: part for axis, part in zip(_AXES, cut.parts(shape), strict=True) if part}
    if not shape:
        ((axis, part),) = parts.items()
        return f"Layout.owned([], {part.boxes[0].rank}, {axis})"
    cuts = (f"({dim}, Split({x.runs()}, {axis}))" for axis in parts for dim, x in parts[axis].cuts)
    return f"Layout.from_cuts({name}.shape, [{', '.join(cuts)}])"


def _spec(spec: Any, imports: set[str]) -> str:
    if type(spec) is ChunkShardingSpec:
        imports.add("from shardplug import ChunkShardingSpec")
        return f"ChunkShardingSpec({spec.dim}, {[place.rank() for place in spec.placements]})"
    if type(spec) is EnumerableShardingSpec:
        imports.add("from shardplug import EnumerableShardingSpec, ShardMetadata")
        shards = (
            f"ShardMetadata({list(s.shard_offsets)}, {list(s.shard_sizes)}, {s.placement.rank()})"
            for s in spec.shards
        )
        return f"EnumerableShardingSpec([{', '.join(shards)}])"
    return _literal(spec, imports)


def _literal(value: Any, imports: set[str], variables: Sequence[str] = ()) -> str:
    """Source code for a value: its repr if that evaluates, and otherwise its pickle."""
    text, kind = repr(value), type(value)
    scope = {"torch": torch, "inf": math.inf, "nan": math.nan, **dict.fromkeys(variables)}
    needs_import = text.startswith(f"{kind.__name__}(") and kind.__module__ != "builtins"
    try:
        eval(text, {**scope, kind.__name__: kind} if needs_import else scope)
    except Exception:
        imports.add("import pickle")
        return f"pickle.loads({dumps(value)!r})"
    if needs_import:
        imports.add(f"from {kind.__module__} import {kind.__name__}")
    return text
