"""A seeded slice of torch's OpInfo, compiled for some values and then compared on others."""

import contextlib
import dataclasses
import random
import warnings
from unittest import mock

import pytest
import torch
from tests.opinfo import cases, entries
from tests.ops.helpers import aliasing
from torch import nn

import shardplug
from shardplug import rules
from shardplug.errors import FallbackWarning

PIVOTS = torch.int32  # of a factorization, which cannot be zeros


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, args, kwargs):
        return self.function(*args, **kwargs)


def other_values(x):
    with torch.no_grad():
        other = x * 0.75 if x.is_floating_point() else x if x.dtype is PIVOTS else x * False
    return other.requires_grad_(x.requires_grad).clone()


def compiled(function, backend, warned):
    def call(*args, **kwargs):
        if not any(map(shardplug.layout_of, rules.tensors_in((args, kwargs)))):
            return function(*args, **kwargs)
        torch.compiler.reset()
        module = shardplug.compile_module(Call(function), backend=backend)
        with warnings.catch_warnings(record=True, action="always") as heard:
            with contextlib.suppress(torch.linalg.LinAlgError):
                module(*rules.map_tensors(other_values, (args, kwargs)))
            result = module(args, kwargs)
        warned.extend(str(each.message) for each in heard if each.category is FallbackWarning)
        return result

    return call


def aliases_of_inputs(result, inputs):
    return [facts | {"is a view": None} for facts in aliasing(result, inputs)]


def run(name, backend, seed):
    """One case of an entry, with the warnings that it gave. None if the entry has no samples."""
    rng, warned = random.Random(f"{name} {seed}"), []
    with warnings.catch_warnings(action="ignore"):
        if isinstance(samples := entries.choose(name, 1, seed), str) or not samples:
            return None
        sample = rng.choice(samples)
        cuts = rng.choice(list(cases._layouts(sample, rng)))
        sample = dataclasses.replace(sample, function=compiled(sample.function, backend, warned))
        # Dense torch may give a view of a temporary, where compiled code gives a tensor of its own.
        with mock.patch.object(cases, "aliasing", aliases_of_inputs):
            return cases._run(sample, cuts), warned


@pytest.mark.ranks(2, timeout=300)
def test_ops_equal_dense():
    names = random.Random(0).sample(entries.names(), 30)
    found = list(filter(None, (run(name, "aot_eager", 0) for name in names)))
    assert [case.error for case, _ in found if case.error] == []
    assert sum(not warned for _, warned in found) > len(names) / 2
