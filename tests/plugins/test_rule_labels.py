"""Labels that are tied in a ratio, and tensors that a rule leaves without labels."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.overrides import wrap_torch_function

import shardplug
from shardplug import ChunkShardingSpec, Layout, Split, layout_of, rules
from shardplug.testing import assert_collectives, assert_equals_dense

op = wrap_torch_function(lambda *args, **kwargs: (*args, *kwargs.values()))


def unpacked(packed, scales):
    values = torch.stack([packed % 16, packed // 16], -1).flatten(-2) - 8.0
    return values * scales.repeat_interleave(values.shape[-1] // scales.shape[-1], -1)


@op
def dequantize(packed, scales):
    return unpacked(packed, scales)


@op
def int4_linear(x, packed, scales, bias=None, group_size=4):
    return F.linear(x, unpacked(packed, scales), bias)


@op
def group_sums(x, size):
    return F.pad(x, [0, -x.shape[-1] % size]).unflatten(-1, (-1, size)).sum(-1)


def operands(width=12, group=4):
    packed = torch.randint(256, (5, width // 2), dtype=torch.uint8)
    return torch.randn(2, width), packed, torch.randn(5, width // group), torch.randn(5)


def cut(x, *sizes):
    split = Split(zip(sizes, range(len(sizes)), strict=True), shardplug.group_of())
    return shardplug.reshard(x, Layout(x.shape, -1, split))


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("scales", ["(i/4)", "(i/group_size)", "(i/?)"])
def test_a_packed_product_is_one_line(scales):
    equation = f"...i,o(i/2),o{scales},o->...o"
    shardplug.register_plugin(rules.einsum(int4_linear, equation, added="bias"))
    assert_equals_dense(int4_linear, *operands(), limit=25)


@pytest.mark.ranks(3)
def test_cuts_on_the_edges_of_groups_move_nothing():
    shardplug.register_plugin(rules.einsum(int4_linear, "...i,o(i/2),o(i/?)->...o"))
    x, packed, scales, _ = operands(24, 8)
    parts = cut(x, 16, 0, 8), cut(packed, 8, 0, 4), cut(scales, 2, 0, 1)
    with assert_collectives(all_reduce=1):
        torch.testing.assert_close(int4_linear(*parts).reduce(), int4_linear(x, packed, scales))


@pytest.mark.ranks(2)
def test_a_result_may_be_in_a_ratio():
    shardplug.register_plugin(rules.einsum(dequantize, "oi,o(i/2)->o(i*2)"), "wider")
    shardplug.register_plugin(rules.einsum(group_sums, "...i->...(i/size)"), "narrower")
    x, packed, scales, _ = operands()
    assert_equals_dense(dequantize, packed, scales, limit=25)
    assert layout_of(dequantize(cut(packed, 4, 2), scales)).split.sizes == (8, 4)
    for size in (1, 3, 5, 12):  # with 5, the last group is short
        assert_equals_dense(lambda x, size=size: group_sums(x, size), x)
    # A cut inside a group moves to the edge of one.
    assert layout_of(group_sums(cut(x[0], 5, 7), 3)).split.sizes == (2, 2)


@pytest.mark.ranks(3)
def test_ratios_in_a_description():
    def describe(x):
        return rules.Dims({x: ["b", rules.Ratio("i", 3, 2)]}, ["b", rules.Ratio("i", times=2)])

    @op
    def resampled(x):
        return (x.unflatten(1, (-1, 3)) @ torch.arange(12.0).view(3, 4)).flatten(1)

    shardplug.register_plugin(rules.labelled(resampled, describe))
    assert_equals_dense(resampled, torch.randn(2, 6))
    assert layout_of(resampled(cut(torch.ones(2, 9), 6, 3))).split.sizes == (8, 4, 0)


@pytest.mark.parametrize("arguments", [("i", 0), ("i", 1, 0.5), (None, 2), (rules.Ratio("i"), 2)])
def test_a_bad_ratio(arguments):
    with pytest.raises(ValueError, match="positive integers"):
        rules.Ratio(*arguments)


@pytest.mark.ranks(1, 2)
def test_an_unlabelled_tensor_under_a_split_sum_raises():
    ranks = range(dist.get_world_size())
    columns, bias = shardplug.ones(ChunkShardingSpec(1, ranks), 2, 4), torch.tensor(100.0)
    name = shardplug.register_plugin(rules.einsum(F.linear, "...i,oi->...o"))
    for kwargs in ({"bias": bias}, {"bias": bias.expand(2)}):
        with pytest.raises(ValueError, match=r"sum over 'i'.*tensor number 3.*`added`"):
            F.linear(torch.ones(1, 4), columns, **kwargs)
    assert F.linear(torch.ones(1, 4), columns).tolist() == [[4, 4]]
    rows = shardplug.ones(ChunkShardingSpec(0, ranks), 2, 4)
    assert F.linear(rows, torch.ones(2, 4), bias).tolist() == [[104, 104]] * 2

    shardplug.unregister_plugin(name)
    shardplug.register_plugin(rules.einsum(F.linear, "...i,oi->...o", added="bias"))
    assert F.linear(torch.ones(1, 4), columns, bias).tolist() == [[104, 104]]


@pytest.mark.ranks(2)
def test_a_description_must_be_dims():
    shardplug.register_plugin(rules.labelled(torch.sin, lambda input: "i->i"))
    with pytest.raises(TypeError, match="by Dims"):
        cut(torch.ones(2), 1, 1).sin()
