"""Ops that need some dims whole, and those that move or write elements by position."""

import pytest
import torch
import torch.nn.functional as F
from tests.sharding.helpers import split

import shardplug
from shardplug import ChunkShardingSpec, full_tensor
from shardplug.errors import MismatchError
from shardplug.testing import assert_collectives, assert_equals_dense, sample_specs

BY_POSITION = {
    "flip": lambda x: x.flip(0, 1),
    "roll": lambda x: x.roll((2, -1, 7), (0, 1, 0)),
    "rot90": torch.rot90,
    "pad": lambda x: F.pad(x, (2, -1, -2, 1), value=3),
    "tril": lambda x: x.tril(-1),
    "triu_": lambda x: x.clone().triu_(1),
    "diag_embed": lambda x: x.diag_embed(-1, 2, 0),
    "index_fill_": lambda x: x.clone().index_fill_(0, torch.tensor([-1, 0]), 7),
    "index_add": lambda x: x.index_add(1, torch.tensor([3, 0, 3]), torch.ones(5, 3), alpha=2),
    "scatter": lambda x: x.scatter(1, torch.tensor([[3], [0], [1], [1], [2]]), 9),
}


@pytest.mark.ranks(1, 3, 4)
@pytest.mark.parametrize("name", BY_POSITION)
def test_ops_by_position_need_no_communication(name):
    op, x = BY_POSITION[name], torch.randn(5, 4)
    assert_equals_dense(op, x)
    for cut, spec in sample_specs(x.shape).items():
        sharded = shardplug.shard_tensor(x, spec, src_rank=None)
        if cut != "grid":
            with assert_collectives(0):
                op(sharded)


@pytest.mark.ranks(3)
def test_ops_with_core_dims_run_along_the_others():
    x = split(torch.randn(2, 3, 3))
    for op in torch.linalg.det, torch.linalg.svd, torch.fft.fft2, torch.sort, torch.diff:
        with assert_collectives(0):
            op(x)


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:Using torch.cross")
def test_a_shard_does_not_change_what_a_call_means():
    # On a shard, A is (3, 3, 3), and torch would take B for three vectors.
    by_batch = ChunkShardingSpec(0, [0, 1])
    A, B = torch.randn(6, 3, 3) + 4 * torch.eye(3), torch.randn(3, 3)
    assert_equals_dense(torch.linalg.solve, A, B, specs=[(by_batch, None)])
    # With no dim, `cross` takes the first of size 3.
    assert_equals_dense(torch.cross, A[:, 0], A[:, 1], specs=[(by_batch, by_batch)])


@pytest.mark.ranks(3)
@pytest.mark.parametrize("op", [torch.linalg.inv, torch.linalg.cholesky, torch.linalg.lu_factor])
def test_one_singular_matrix_raises_on_every_rank(op):
    x = torch.eye(2).repeat(3, 1, 1)
    x[2] = 0
    with pytest.raises(RuntimeError) as dense:
        op(x)
    with pytest.raises(dense.type, match="Batch element 2"):
        op(split(x))
    assert torch.equal(full_tensor(split(x)), x), "the group must still work"


linalg = torch.linalg
# An op, and a value to fill the one matrix that it must reject.
REJECTIONS = {
    "eigh": (linalg.eigh, torch.nan),
    "eigvalsh": (linalg.eigvalsh, torch.nan),
    "svd": (linalg.svd, torch.nan),
    "pinv": (linalg.pinv, torch.nan),
    "cond": (linalg.cond, torch.nan),
    "matrix_rank": (linalg.matrix_rank, torch.nan),
    "nuclear norm": (lambda x: linalg.norm(x, "nuc", (1, 2)), torch.nan),
    "matrix_power": (lambda x: x.matrix_power(-1), 0),
    "cholesky_inverse": (torch.cholesky_inverse, 0),
    "inv_ex": (lambda x: linalg.inv_ex(x, check_errors=True), 0),
    "cholesky_ex": (lambda x: linalg.cholesky_ex(x, check_errors=True), 0),
    "solve_ex": (lambda x: linalg.solve_ex(x, x, check_errors=True), 0),
    "lstsq": (lambda x: linalg.lstsq(x, x, driver="gelsd").solution, torch.nan),
    "lu_unpack": (lambda x: torch.lu_unpack(x, x.sum(2).int()), 9),
    "max_unpool": (lambda x: F.max_unpool1d(x, x.long(), 2), 99),
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", REJECTIONS)
def test_a_value_that_one_kernel_rejects_raises_alike_on_every_rank(name):
    op, bad = REJECTIONS[name]
    x = torch.eye(3).repeat(2, 1, 1)  # the last rank holds nothing
    assert_equals_dense(op, x, gradients=False, limit=2)
    x[1] = bad
    with pytest.raises(RuntimeError) as dense:
        op(x)
    with pytest.raises(RuntimeError) as sharded:
        op(split(x))
    assert sharded.type is dense.type
    assert split(torch.ones(3)).sum() == 3, "the group must still work"


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dim", [0, 1])
def test_plain_indices_that_differ_between_ranks_raise(dim):
    x, index = split(torch.zeros(2, 2), dim), torch.full((2, 2), torch.distributed.get_rank())
    for call in [
        lambda: x.gather(1, index),
        lambda: x.scatter_(1, index, 1),
        lambda: x.index_add_(1, index[0], torch.ones(2, 2)),
        lambda: x.index_fill_(1, index[0], 1),
        lambda: x.put_(index, torch.ones(2, 2)),
        lambda: F.cross_entropy(x, index[0]),
    ]:
        with pytest.raises(MismatchError, match="from_local"):
            call()
    assert not full_tensor(x).any()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("dim", [0, 1])
def test_a_bad_index_raises_on_every_rank_and_writes_nothing(dim):
    x, index = split(torch.zeros(2, 2), dim), torch.tensor([[0, 1], [1, 2]])
    for call in [
        lambda: x.gather(1, index),
        lambda: x.gather(1, split(index)),
        lambda: x.scatter_(1, split(index), 1),
        lambda: x.index_add_(1, index[1], torch.ones(2, 2)),
        lambda: x.index_fill_(1, index[1], 1),
        lambda: x.take_along_dim(index, 1),
    ]:
        with pytest.raises((IndexError, RuntimeError), match="index 2 is out of bounds"):
            call()
    assert not full_tensor(x).any()


@pytest.mark.ranks(2)
def test_gather_along_the_split_dim_moves_only_its_result():
    x, index = torch.randn(2, 1000), torch.tensor([[999], [3]])
    sharded = split(x, 1)
    with shardplug.count_collectives() as count:
        found = full_tensor(sharded.gather(1, index))
    assert torch.equal(found, x.gather(1, index))
    assert count.bytes == found.nbytes


@pytest.mark.ranks(1, 2)
def test_the_gather_method_tells_an_index_from_a_destination():
    ids, order = torch.tensor([[5, 6], [7, 8]]), torch.tensor([[1, 0], [0, 0]])
    x, first = split(ids), torch.distributed.get_rank() == 0
    for found in x.gather(1, order), x.gather(1, index=order), x.gather(dim=1, index=order):
        assert full_tensor(found).tolist() == [[6, 5], [7, 7]]
    out = torch.zeros_like(ids) if first else None
    if torch.distributed.get_world_size() == 1:
        with pytest.raises(TypeError, match="ambiguous"):
            x.gather(0, out)
        x.gather(0, out=out)
    else:
        assert full_tensor(x.gather(0, order)).tolist() == [[7, 6], [5, 6]]
        x.gather(0, out)
    assert not first or torch.equal(out, ids)


@pytest.mark.ranks(2)
def test_parameters_that_are_named_like_numpys_aliases():
    a, b = torch.randn(2, 4, 3)
    assert_equals_dense(lambda a, b: torch.trapezoid(a, x=b), a, b, limit=4)
    assert_equals_dense(lambda a, b: torch.cosine_similarity(x1=a, x2=b), a, b, limit=4)
    assert_equals_dense(lambda a: torch.sort(x=a, axis=0), a, limit=4)


@pytest.mark.ranks(3)
def test_ops_that_opinfo_lacks():
    ids = torch.tensor([3, 0, 3, 1, 5])
    assert_equals_dense(F.one_hot, ids)
    assert_equals_dense(lambda x: x.bincount(minlength=2), ids)
    assert_equals_dense(torch.bincount, ids, torch.rand(5), limit=12, gradients=False)
    assert_equals_dense(lambda x: x.gather(0, ids[:4]), torch.tensor([True, False, False, True]))
    assert_equals_dense(lambda x: x.take_along_dim(-ids[None], 1), torch.randn(2, 6), limit=8)
    window = torch.hann_window(8)
    spectrum = torch.stft(torch.randn(2, 32), 8, window=window, return_complex=True)
    assert_equals_dense(lambda x: torch.istft(x, 8, window=window), spectrum, limit=8)


@pytest.mark.ranks(2)
def test_a_gradient_of_zeros_with_no_memory_can_travel():
    assert_equals_dense(torch.sgn, torch.randn(4, 3))
    assert_equals_dense(lambda x, y: x + y.sgn(), torch.randn(4, 3), torch.randn(3))
    assert_equals_dense(torch.copysign, torch.randn(4, 3), torch.randn(3))


@pytest.mark.ranks(2)
def test_operands_that_all_have_no_dims():
    x, value = torch.randn(2)
    assert_equals_dense(torch.masked_fill, x, torch.tensor(True), value)
    assert_equals_dense(torch.Tensor.masked_fill_, x, torch.tensor(True), value)
