"""Layouts with several cuts, against masks of the dense tensor. No ranks run."""

import itertools
import random

import pytest
import torch

from shardplug import Layout, Ranks, Split
from shardplug.errors import MeshError


def axes_at(*coordinates, sizes=(2, 3, 2)):
    return [Ranks(range(size), at) for size, at in zip(sizes, coordinates, strict=False)]


def random_layout(seed, axes, shape=(7, 5, 4)):
    rng, cuts = random.Random(seed), []
    for axis in axes:
        dim = rng.randrange(len(shape))
        cuts.append((dim, Split([(1, rng.randrange(axis.size)) for _ in range(shape[dim])], axis)))
    return Layout.from_cuts(shape, cuts)


def part_of(whole, layout):
    for dim in range(whole.ndim):
        whole = whole.index_select(dim, layout.positions(dim, "cpu"))
    return whole


@pytest.mark.parametrize("seed", range(20))
def test_the_ranks_hold_each_element_once(seed):
    whole, counts = torch.arange(140).view(7, 5, 4), torch.zeros(7, 5, 4)
    for coordinates in itertools.product(range(2), range(3), range(2)):
        layout = random_layout(seed, axes_at(*coordinates))
        local = part_of(whole, layout)
        assert local.shape == layout.local_shape
        for box, piece in layout.pieces(local).items():
            assert torch.equal(piece, box.of(whole))
            box.of(counts).add_(1)
    assert counts.eq(1).all()


@pytest.mark.parametrize("seed", range(20))
def test_a_line_cuts_what_the_other_axes_leave(seed):
    whole, axes = torch.arange(140).view(7, 5, 4), axes_at(1, seed % 3, 0)
    layout = random_layout(seed, axes)
    for axis in axes:
        rest = layout.without(axis)
        assert torch.equal(part_of(part_of(whole, rest), layout.line(axis)), part_of(whole, layout))
        assert rest.joined(layout.along(axis)) is layout


def test_an_even_split_divides_each_part_of_a_dim_that_is_already_cut():
    outer, inner = axes_at(0, 0, sizes=(2, 2))
    layout = Layout([10], 0, Split([(3, 0), (4, 1), (3, 0)], outer))
    assert layout.even_split(0, inner) is Split([(5, 0), (5, 1)], inner)
    layout = Layout([9], 0, Split.even(9, outer))
    assert layout.even_split(0, inner).runs() == [(3, 0), (2, 1), (2, 0), (2, 1)]


@pytest.mark.parametrize("name", ["dim", "split", "group", "boxes", "shards", "sharding_spec"])
def test_what_means_one_axis_raises_for_several(name):
    with pytest.raises(MeshError, match="is split over 2"):
        getattr(random_layout(0, axes_at(0, 0)), name)


def test_cuts_are_checked_and_have_one_order():
    first, second = axes_at(0, 0)
    cuts = [(0, Split.even(4, first)), (-1, Split.even(6, second))]
    assert Layout.from_cuts([4, 6], cuts) is Layout.from_cuts([4, 6], cuts[::-1])
    assert Layout.from_cuts([4, 6], cuts[:1]) is Layout([4, 6], *cuts[0])
    assert Layout.from_cuts([4, 6], []) is None
    with pytest.raises(ValueError, match="only once"):
        Layout.from_cuts([4, 4], [cuts[0], (1, cuts[0][1])])
    with pytest.raises(ValueError, match="does not cover"):
        Layout.from_cuts([4, 5], cuts)


def test_roles_follow_their_axes_and_move_no_data():
    first, second = axes_at(0, 0)
    plain = random_layout(0, [first, second])
    layout = plain.with_roles({first: "storage", second: "compute"})
    assert layout.bare is plain
    assert layout.with_strides([1, 7, 35]).fresh.without(first).roles == {second: "compute"}
    with pytest.raises(ValueError, match="a role is one of"):
        layout.with_roles({first: "fast"})
