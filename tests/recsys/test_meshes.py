"""A collection has one axis. On a mesh it gives the dense results, or says why it cannot."""

import copy

import pytest
import torch
import torch.distributed as dist
from tests.checkpoint.helpers import mesh_layouts, two_axes
from tests.recsys.helpers import assert_close, assert_same_tables, sharded
from torch import nn

import shardplug
from shardplug import ChunkShardingSpec, parallelize
from shardplug_recsys import EmbeddingBagCollection

pytestmark = pytest.mark.ranks(4)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = EmbeddingBagCollection({"item": nn.EmbeddingBag(9, 4)})
        self.head = nn.Linear(4, 2)

    def forward(self, ids):
        return self.head(self.tables({"item": ids}))


def test_tables_on_one_axis_of_a_mesh():
    (row, _), dense = two_axes(), Model().tables
    tables = sharded(dense, placement="row_wise", process_group=row.process_group)
    batch = {"item": torch.randint(9, (4, 3, 2))[dist.get_rank()]}
    assert_close(tables(batch), dense(batch))


def test_tables_with_a_second_axis_are_refused():
    (row, column), dense, batch = two_axes(), Model().tables, {"item": torch.randint(9, (3, 2))}
    tables = sharded(dense, placement="row_wise", process_group=row.process_group)
    spec = ChunkShardingSpec(1, column.ranks)
    shardplug.shard_parameter(tables["item"], "weight", spec, process_group=column)
    with pytest.raises(RuntimeError, match="no longer cut as its collection's plan says"):
        tables(batch)

    cut = copy.deepcopy(dense)
    for name in ("blocks", "columns"):
        weight = shardplug.reshard(dense["item"].weight.detach(), mesh_layouts((9, 4))[name])
        cut["item"].weight = nn.Parameter(weight)
        with pytest.raises(ValueError, match="'item' is already split over"):
            sharded(cut, placement="row_wise", process_group=row.process_group)
        assert_same_tables(cut, dense)


def test_parallelize_splits_the_tables_but_not_their_batch():
    dense, ids = Model(), torch.randint(9, (5, 2))
    model = parallelize(copy.deepcopy(dense))
    assert model.tables.plan is not None
    for each in (dense, model):
        each(ids).square().mean().backward()
    for ours, theirs in zip(model.parameters(), dense.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad)
    with pytest.raises(ValueError, match="takes a batch of its own on each rank"):
        parallelize(copy.deepcopy(dense), data=2)
    with pytest.raises(TypeError, match="must be a plain tensor, not a ShardedTensor"):
        parallelize(copy.deepcopy(dense), data=4)(ids)
