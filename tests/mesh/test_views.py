"""What views, joins and indexing send on a mesh, and which axes they leave alone."""

import pytest
import torch
import torch.nn.functional as F
from tests.mesh.meshes import assert_like_dense, axes, cut, randn

import shardplug
from shardplug import Layout, Split, full_tensor, layout_of, reshard
from shardplug.errors import AliasError
from shardplug.testing import assert_collectives

pytestmark = pytest.mark.ranks(4)

SILENT = {
    "flatten": lambda x: x.view(-1, 8),
    "flatten and back": lambda x: x.flatten().view(3, 6, 8),
    "heads": lambda x: x.unsqueeze(2).expand(3, 6, 2, 8).transpose(1, 2).reshape(6, 6, 8),
    "last token": lambda x: x[:, -1],
    "shifted": lambda x: F.pad(x, (0, 0, 0, 1), value=-100)[:, 1:].contiguous(),
    "halves swapped": lambda x: torch.cat(x.chunk(2, 2)[::-1], 2),
    "appended": lambda x: torch.cat([x, x[:, -1:]], 1),
    "stacked": lambda x: torch.stack([x, x.flip(0).flip(0)], 1),
    "rolled": lambda x: x.roll((1, -2, 3), (0, 1, 1)).repeat(2, 2, 1),
    "triangle": lambda x: x.mT.tril(1),
    "diagonal": lambda x: x[..., :6].diagonal(1, 0, 2),
    "cast": lambda x: x.to(torch.complex128).real + torch.ones_like(x),
}


@pytest.mark.parametrize("dims", [(0, 1), (1, 1), (2, 0)])
@pytest.mark.parametrize("kind", ["uneven", "empty"])
def test_these_send_nothing_and_keep_both_axes(dims, kind):
    dense = randn(3, 6, 8)
    x = cut(dense, dims, kind)
    for name, function in SILENT.items():
        with assert_collectives(0):
            result = function(x)
            torch.autograd.grad(result, x, torch.ones_like(result))
        assert layout_of(result).groups == layout_of(x).groups, name
        assert_like_dense(function, [dense], [x])


@pytest.mark.parametrize("dims", [(0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize("kind", ["uneven", "empty", "strided"])
def test_a_flattened_batch_is_an_alias_and_unflattens_to_the_same_layout(dims, kind):
    x = cut(torch.zeros(3, 6, 2), dims, kind)
    flat = x.view(18, 2)
    assert not flat.is_guarded_copy
    flat[4:15:1, 1] = 1
    assert x.view(-1).tolist() == [0] * 8 + [0, 1] * 11 + [0] * 6
    if kind != "empty":  # a rank that owns everything may be said to own any dim
        assert layout_of(flat.view(3, 6, 2)).bare is layout_of(x).bare


def test_only_the_axis_in_the_way_moves():
    outer, inner = axes()
    dense = torch.arange(36).view(3, 12)
    layout = Layout.from_cuts([3, 12], [(0, Split.even(3, outer)), (1, Split.even(12, inner))])
    x = reshard(dense, layout)
    with assert_collectives(all_to_all=1):
        heads = x.view(3, 3, 4)
    assert heads.is_guarded_copy and (0, Split.even(3, outer)) in layout_of(heads).cuts
    heads[:, 1].neg_()
    dense[:, 4:8].neg_()
    assert x.tolist() == dense.tolist()
    x.add_(1)
    with pytest.raises(AliasError, match="Take the view again"):
        heads.sum()


@pytest.mark.parametrize("dims", [(0, 1), (1, 1), (None, 1), (3, 1)])
def test_a_write_through_a_reshape_across_all_cuts_reaches_a_permuted_base(dims):
    def write(x):
        x = x * 1
        x.permute(2, 3, 0, 1).view(2, 3, 2, 3)[1:, 1].mul_(2)
        return x

    dense = randn(3, 2, 3, 2)
    assert_like_dense(write, [dense], [cut(dense, dims)])


def test_an_element_is_read_and_written():
    x = cut(torch.zeros(3, 4), (0, 1))
    with assert_collectives(0):
        x[2, -1] = 5
    x[0, 1].add_(x[2, 3])
    assert x.tolist() == [[0, 5, 0, 0], [0] * 4, [0, 0, 0, 5]]


def test_views_keep_the_roles_of_their_base():
    roles = dict(zip(axes(), ["storage", "compute"], strict=True))
    weight = cut(torch.zeros(6, 4), (0, 0))
    for axis, role in roles.items():
        shardplug.set_role(weight, axis, role)
    views = weight.t(), weight.view(6, 4), weight.view(-1), weight[1:], *weight.chunk(2, 1)
    for view in (*views, weight[None].expand(2, 6, 4), weight.half(), weight.contiguous()):
        assert layout_of(view).roles == roles


def test_a_lookup_keeps_the_cut_of_its_indices():
    outer, inner = axes()
    dense, ids = randn(6, 3), torch.tensor([[5, 0], [2, 2], [-1, 3]])
    table, cut_ids = cut(dense, (None, 0)), cut(ids, (0, None))
    rows = table[cut_ids]
    assert layout_of(rows).groups == (outer,) and shardplug.pending_groups(rows) == (inner,)
    assert_like_dense(lambda x: x[cut_ids if x is table else ids], [dense], [table], order=2)


@pytest.mark.parametrize("dims", [(0, 1), (1, 1), (0, 2)])
@pytest.mark.parametrize("limit", [-9, 0, 9])
def test_rows_that_a_mask_selects_stay_with_their_owners(dims, limit):
    dense = randn(3, 6, 2)
    x, mask = cut(dense, dims), dense[..., 0] > limit
    with assert_collectives(0):
        rows = x[mask]
    assert layout_of(rows).groups == layout_of(x).groups and not shardplug.pending_groups(rows)
    assert_like_dense(lambda x: x[mask], [dense], [x], order=2)


@pytest.mark.parametrize("dims", [(0, 1), (1, 1), (1, 0)])
def test_a_bad_index_in_one_shard_raises_on_every_rank_and_changes_nothing(dims):
    x, index = cut(torch.ones(3, 3), dims), torch.zeros(3, 3, dtype=torch.int64)
    index[2, 2] = 3
    index = cut(index, (0, 1))
    for call in (
        lambda: x[index],
        lambda: x.index_put_([index], torch.tensor(2.0)),
        lambda: x.gather(1, index),
        lambda: x.scatter_(1, index, 2),
        lambda: F.one_hot(index, 3),
    ):
        with pytest.raises((IndexError, RuntimeError), match=r"out of bounds|Class values"):
            call()
    assert full_tensor(x).eq(1).all()


def test_all_ranks_sample_the_same_token():
    probabilities = cut(torch.ones(3, 1000), (0, 1))
    torch.manual_seed(torch.distributed.get_rank())
    drawn = probabilities.multinomial(2).tolist()
    assert shardplug.group_of().exchange(drawn) == [drawn] * 4
