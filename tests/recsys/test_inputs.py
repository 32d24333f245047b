import numpy as np
import pytest
import torch
import torch.distributed as dist
from tests.recsys.helpers import KINDS, Jagged, assert_close, assert_same_tables, sharded
from torch import nn, tensor

import shardplug
from shardplug.errors import CollectiveError, MismatchError
from shardplug_recsys import EmbeddingBagCollection, EmbeddingCollection, _kernels

IDS, OFFSETS = tensor([1, 2, 3]), tensor([0, 2])
GOOD = {"user": (IDS, OFFSETS), "seen": (IDS, OFFSETS)}
BAD = [
    ((tensor([1, 2, 6]), OFFSETS), IndexError, "the id 6, but the table has 6 rows"),
    ((tensor([1, -1, 0]), OFFSETS), IndexError, "the id -1"),
    ((tensor([1, 2**32, 0]), OFFSETS), IndexError, "the id 4294967296"),
    ((IDS, tensor([1, 2])), ValueError, "start at 1"),
    ((IDS, tensor([0, 4])), ValueError, "pass the end"),
    ((IDS, tensor([0, -1])), ValueError, "fall"),
    ((IDS, tensor([0])), ValueError, "has 1 bags"),
    ((IDS, OFFSETS[None]), ValueError, "offsets of shape"),
    ((IDS[None], OFFSETS), ValueError, "2-D ids alone"),
    (IDS, ValueError, "no offsets"),
    ((IDS.float(), OFFSETS), TypeError, "int32 or int64"),
    (([1, 2, 3], OFFSETS), TypeError, "not a list"),
    ((IDS.to("meta"), OFFSETS), ValueError, "are on meta"),
    ((IDS, OFFSETS, torch.ones(2)), ValueError, "weights of shape"),
    ((IDS, OFFSETS, torch.ones(3).double()), TypeError, "must be torch.float32"),
    (5, TypeError, "must be"),
    (None, KeyError, "is missing"),
]


def collection(mode="sum", **options):
    tables = {
        "user": nn.EmbeddingBag(4, 2, mode=mode, **options),
        "item": nn.EmbeddingBag(6, 3, mode="sum"),
    }
    return EmbeddingBagCollection(tables, {"user": "user", "seen": "item"})


@pytest.mark.ranks(3)
def test_one_ranks_bad_batch_raises_everywhere_and_changes_nothing():
    dense = collection()
    tables = sharded(dense, "sgd", 1, placement={"item": "row_wise"})
    for index, (value, kind, message) in enumerate(BAD):
        bad = {"user": GOOD["user"]} | ({} if value is None else {"seen": value})
        for module, batch in (
            (dense, bad),
            (tables, bad if dist.get_rank() == index % 3 else GOOD),
        ):
            with pytest.raises(kind, match=message) as caught:
                module(batch)
            assert "the feature 'seen' of the table 'item'" in str(caught.value)
    assert_same_tables(tables, dense, 0)
    assert_close(tables(GOOD), dense(GOOD))


@pytest.mark.ranks(2)
def test_a_bad_id_in_a_sequence():
    tables = sharded(EmbeddingCollection({"item": nn.Embedding(4, 2)}), placement="row_wise")
    with pytest.raises(IndexError, match="table 'item' has the id 4"):
        tables({"item": tensor([[3 + dist.get_rank()]])})
    with pytest.raises(TypeError, match="plain tensor, not a ShardedTensor"):
        tables({"item": shardplug.from_local(IDS, 0)})


def test_what_depends_on_the_table():
    with pytest.raises(ValueError, match="weights, which need mode='sum'"):
        collection("mean")(GOOD | {"user": (IDS, OFFSETS, torch.ones(3))})
    with pytest.raises(ValueError, match="end at 2"):
        collection(include_last_offset=True)(GOOD | {"user": (IDS, tensor([0, 1, 2]))})
    with pytest.raises(ValueError, match="describe no bag"):
        collection()(dict.fromkeys(GOOD, (IDS, OFFSETS[:0])))
    with pytest.raises(TypeError, match="a dict of features"):
        collection()([IDS, OFFSETS])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_two_dimensional_strided_and_no_ids(mode):
    dense = collection(mode, include_last_offset=True)
    ids, weights = torch.randint(4, (6, 3)).t()[:, ::2], torch.rand(3, 3).t()
    expected = torch.cat([dense["user"](ids), dense["item"](ids, None, weights)], 1)
    for module in (dense, *(sharded(dense, placement=kind) for kind in KINDS)):
        assert_close(module({"user": ids, "seen": (ids, None, weights), "other": 0}), expected)
        empty = module(dict.fromkeys(GOOD, ids[:, :0]))
        assert_close(empty, torch.zeros(3, 5))
        empty.sum().backward()


@pytest.mark.ranks(2)
def test_keyed_jagged_tensors():
    dense = collection(include_last_offset=True)
    keys, ids, lengths = ["seen", "unused", "user"], [5, 0, 1, 99, 3], [1, 2, 0, 1, 0, 1]
    user, item = dense["user"].weight, dense["item"].weight
    expected = torch.stack(
        [torch.cat([0 * user[0], item[5]]), torch.cat([5 * user[3], 2 * item[0] + 3 * item[1]])]
    )
    for module in (dense, sharded(dense, placement="row_wise")):
        assert_close(module(Jagged(keys, ids, lengths, [1.0, 2, 3, 4, 5])), expected)
        assert module(Jagged(keys, [], [])).shape == (0, 5)
        with pytest.raises(ValueError, match="5 ids, and 6 lengths that add up to 6"):
            module(Jagged(keys, ids, [1] * 6))
        with pytest.raises(ValueError, match="table 'item' fall"):
            module(Jagged(keys, ids, [4, -1, 0, 1, 0, 1]))
    sequences = sharded(EmbeddingCollection({"seen": nn.Embedding.from_pretrained(item)}))
    assert_close(sequences(Jagged(keys, ids, lengths))["seen"], item[[5, 0, 1]])


@pytest.mark.ranks(2)
def test_ranks_that_make_different_calls_are_told():
    first, second = sharded(collection(), placement=0), sharded(collection(), placement=1)
    with pytest.raises(MismatchError, match="the collection"):
        (first, second)[dist.get_rank()](GOOD)
    with (
        pytest.raises(MismatchError, match="without gradients"),
        torch.set_grad_enabled(dist.get_rank() == 0),
    ):
        first(GOOD)
    outputs = first(GOOD), first(GOOD)
    with pytest.raises(CollectiveError, match="backward through different calls"):
        outputs[dist.get_rank()].sum().backward()


@pytest.mark.ranks(2)
def test_a_table_that_was_moved_is_noticed():
    tables = sharded(collection(), placement="row_wise")
    tables["item"].weight.reshard(shardplug.ChunkShardingSpec(0, [1, 0]))
    with pytest.raises(RuntimeError, match="'item' is no longer cut"):
        tables(GOOD)


def test_bad_collections():
    table = nn.EmbeddingBag(2, 2)
    for arguments, kind, message in [
        ([{}], TypeError, "at least one"),
        ([{"a": nn.Embedding(2, 2)}], TypeError, "must be an nn.EmbeddingBag"),
        ([{"plan": table}], ValueError, "cannot be called 'plan'"),
        ([{"a": table, "b": table}], ValueError, "the same table"),
        ([{"a": table}, {"x": "a", "y": "b"}], ValueError, "'y' uses the table 'b'"),
        ([{"a": table}, {}], ValueError, "no feature uses"),
    ]:
        with pytest.raises(kind, match=message):
            EmbeddingBagCollection(*arguments)


@pytest.mark.skipif(not _kernels.COMPILED, reason="built without the kernels")
def test_the_compiled_kernels_check_before_they_write():
    table, grads = np.zeros((4, 2), "f"), np.ones((1, 2), "f")
    for ids, offsets, weights, each in [
        ([0, 4], [0, 2], None, grads),
        ([0, -1], [0, 2], None, grads),
        ([0, 1], [0, 3], None, grads),
        ([0, 1], [0, 1, 2], None, grads),
        ([0, 1], [0, 2], grads[0, :1], grads),
        ([0.0, 1.0], [0, 2], None, grads),
        ([0, 1], [0, 2], None, np.ones((1, 1), "f")),
    ]:
        bags = np.array(ids), np.array(offsets), weights
        with pytest.raises(ValueError):
            _kernels._native.add(table, bags, each, 1)
        with pytest.raises(ValueError):
            _kernels._native.adagrad(table, bags, each, table.copy(), False, 0, 1, 1, 1)
    assert not table.any()
