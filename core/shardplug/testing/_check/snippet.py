"""Writes a failing case as a test."""

import itertools
import pickle
import re
import string
from typing import Any

import numpy
import torch
from torch import Tensor

from shardplug._layout.specs import ChunkShardingSpec, EnumerableShardingSpec
from shardplug._plugins.plugin import Op
from shardplug._plugins.spellings import op_name
from shardplug.testing._check.samples import Sample
from shardplug.testing._pickling import dumps
from shardplug.testing._sweep import Case


def write(op: Op, sample: Sample, case: Case, size: int) -> str:
    """A whole file for pytest."""
    imports = {"import pytest", "import torch", "from shardplug.testing import assert_equals_dense"}
    function = op.spellings[sample.spelling]
    name = op_name(function) + ".__get__" * (getattr(function, "__name__", "") == "__get__")
    if name.startswith("torch.ops.") or not name.startswith("torch."):
        imports.add(f"import {op.mark.module if name[:6] == 'torch.' else function.__module__}")
    letters = itertools.chain(string.ascii_lowercase, map("x{}".format, itertools.count()))
    names = [_Name(letter) for letter, _ in zip(letters, sample.tensors, strict=False)]
    args, kwargs = sample.holding(names)
    words = [_literal(value, imports) for value in args]
    words += [f"{key}={_literal(value, imports)}" for key, value in kwargs.items()]
    listed = ", ".join(names)
    options = "" if any(x.requires_grad for x in sample.tensors) else ", gradients=False"
    body = [
        *(f"{letter} = {_tensor(x)}" for letter, x in zip(names, sample.tensors, strict=True)),
        f"specs = [{', '.join(_spec(spec, imports) for spec in case)}]",
        f"assert_equals_dense(lambda {listed}: {name}({', '.join(words)}), {listed}, "
        f"specs=[specs]{options})",
    ]
    if special := sorted(set(re.findall(r"\b(inf|nan)\b", "".join(body)))):
        imports.add(f"from math import {', '.join(special)}")
    head = sorted(imports, key=lambda line: (line.startswith("from"), line))
    test = f"def test_{op.name.rpartition('.')[2].strip('_')}():"
    return "\n".join(
        [*head, "", "", f"@pytest.mark.ranks({size})", test, *(f"    {line}" for line in body)]
    )


class _Name(str):
    __repr__ = str.__str__


def _tensor(x: Tensor) -> str:
    def numbers(value: Any) -> str:
        if isinstance(value, list):
            return f"[{', '.join(map(numbers, value))}]"
        # The shortest digits that give the same float32.
        return str(numpy.float32(value)) if x.dtype is torch.float32 else repr(value)

    usual = x.dtype is torch.float32 or (x.numel() and x.dtype in (torch.int64, torch.bool))
    options = ("" if usual else f", dtype={x.dtype}") + ", requires_grad=True" * x.requires_grad
    if not x.numel():
        return f"torch.zeros({list(x.shape)}{options})"
    return f"torch.tensor({numbers(x.tolist())}{options})"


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


def _literal(value: Any, imports: set[str]) -> str:
    """`repr(value)` if that runs, and otherwise the value pickled."""
    text, kind = repr(value), type(value)
    own = text.startswith(f"{kind.__name__}(") and kind.__module__ != "builtins"
    try:
        tree = compile(text, "", "eval")
        known = {"torch", "inf", "nan", "slice", "Ellipsis", kind.__name__ * own}
        runs = all(len(n) < 4 or n in known or f".{n}" in text for n in tree.co_names)
    except SyntaxError:
        runs = False
    if not runs:
        imports.add(f"import {pickle.__name__}")
        return f"pickle.loads({dumps(value)!r})"
    if own:
        imports.add(f"from {kind.__module__} import {kind.__name__}")
    return text
