"""Runs one program on a dense model and on its parallel copy, and compares all that it leaves."""

import copy

import torch
from tests.sharding.helpers import assert_close, assert_same_gradients

import shardplug


def pair(dense, **options):
    """A parallel copy of the model, by default with all ranks on the data axis, and the model."""
    options = options or {"data": shardplug.group_of().size}
    return shardplug.parallelize(copy.deepcopy(dense), **options), dense


def assert_runs_alike(program, model, dense):
    """`program(model)` returns a tensor or a list of them."""
    results = []
    for each in (model, dense):
        torch.manual_seed(1)
        result = program(each)
        results.append([result] if isinstance(result, torch.Tensor) else result or [])
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected)
    assert_same_gradients(model, dense, allow_unused=True)
    for name, value in model.state_dict().items():
        assert_close(value, dense.state_dict()[name])
