"""What the tests of sequence, context and expert parallelism share."""

import copy

import torch
from tests.sharding.helpers import assert_close, assert_same_gradients

import shardplug


def spread(dense, **options):
    return shardplug.parallelize(copy.deepcopy(dense), **options)


def assert_trains_alike(model, dense, loss_of):
    """Compare the losses and gradients of one step, and return the collectives that it took."""
    losses = []
    for each in (dense, model):
        each.zero_grad()
        torch.manual_seed(1)
        with shardplug.count_collectives() as count:
            losses.append(loss_of(each))
            losses[-1].backward()
    assert_close(*losses[::-1])
    assert_same_gradients(model, dense, allow_unused=True)
    return count


def saved_bytes(model, run):
    """The size of what `run(model)` keeps for backward, other than the parameters."""
    storages = {}

    def note(x):
        storage = x.untyped_storage()
        storages[storage.data_ptr()] = storage.nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        result = run(model)
    assert result.requires_grad
    for x in model.parameters():
        storages.pop(x.untyped_storage().data_ptr(), None)
    return sum(storages.values())
