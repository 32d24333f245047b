"""Normalisations, convolution and pooling."""

import copy

import pytest
import torch
import torch.nn.functional as F
from tests.sharding.helpers import split
from torch import nn

import shardplug
from shardplug import full_tensor
from shardplug.testing import assert_collectives, assert_equals_dense

NORMS = {
    "layer": lambda x, w: F.layer_norm(x, [6, 6], w.expand(6, 6), w.expand(6, 6)),
    "rms": lambda x, w: F.rms_norm(x, [6], w),
    "group": lambda x, w: F.group_norm(x, 2, w, w),
    "instance": lambda x, w: F.instance_norm(x, weight=w, bias=w),
    "batch": lambda x, w: F.batch_norm(x, None, None, w, w, training=True),
}


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_norms(norm, dtype):
    x, weight = torch.randn(2, 6, 6, dtype=dtype), torch.rand(6, dtype=dtype)
    assert_equals_dense(NORMS[norm], x, weight, limit=10)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("norm", NORMS)
def test_statistics_are_stable_far_from_zero(norm):
    x, weight = torch.randn(2, 6, 6) + 1e4, torch.rand(6)
    exact = NORMS[norm](x.double(), weight.double())
    for dim in range(3):
        found = full_tensor(NORMS[norm](split(x, dim), weight))
        torch.testing.assert_close(found.double(), exact, atol=5e-3, rtol=0)


@pytest.mark.ranks(2)
def test_only_statistics_travel():
    x = torch.randn(400, 4, 400)
    for dim, norm in [
        (2, lambda x: F.layer_norm(x, [400])),
        (2, lambda x: F.rms_norm(x, [400])),
        (1, lambda x: F.group_norm(x, 1)),
        (2, lambda x: F.group_norm(x, 2)),
        (2, F.instance_norm),
        (0, lambda x: F.batch_norm(x, None, None, training=True)),
    ]:
        sharded = split(x, dim).requires_grad_()
        with shardplug.count_collectives() as count:
            norm(sharded).square().sum().backward()
        assert count.bytes < x.nbytes / 40


@pytest.mark.ranks(3)
@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.InstanceNorm1d])
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_running_statistics_follow_dense(kind, dim):
    dense = kind(4, affine=True, track_running_stats=True)
    module = copy.deepcopy(dense)
    for training in True, True, False:
        x = torch.randn(2, 4, 5) * 3 + 1
        found = module.train(training)(split(x, dim))
        torch.testing.assert_close(full_tensor(found), dense.train(training)(x))
    torch.testing.assert_close(module.state_dict(), dense.state_dict())


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("groups", [1, 2, 4])
def test_convolution(groups):
    x, bias = torch.randn(2, 4, 5), torch.randn(8)
    assert_equals_dense(
        lambda *args: F.conv1d(*args, 2, 1, 1, groups),
        x,
        torch.randn(8, 4 // groups, 3),
        bias,
        limit=16,
    )
    assert_equals_dense(
        lambda *args: F.conv_transpose1d(*args, 2, 1, 1, groups, 2),
        *(x, torch.randn(4, 8 // groups, 3), bias),
        limit=16,
    )


@pytest.mark.ranks(2)
def test_a_pair_of_convolutions_takes_one_all_reduce():
    x, up, depthwise, down = (
        torch.randn(shape) for shape in [(2, 3, 6, 6), (4, 3, 1, 1), (4, 1, 3, 3), (3, 4, 1, 1)]
    )

    def block(up, depthwise, down):
        hidden = F.group_norm(F.conv2d(F.conv2d(x, up), depthwise, groups=4), 2)
        return full_tensor(F.conv2d(F.max_pool2d(hidden, 2), down, torch.ones(3)))

    weights = split(up), split(depthwise), split(down, 1)
    with assert_collectives(all_reduce=1):
        found = block(*weights)
    torch.testing.assert_close(found, block(up, depthwise, down))


@pytest.mark.ranks(3)
def test_ops_that_opinfo_lacks():
    assert_equals_dense(lambda x: F.fold(x, (3, 3), 2), torch.randn(2, 8, 4), limit=8)
    assert_equals_dense(lambda x: F.lp_pool1d(x, 2, 2), torch.rand(2, 2, 4), limit=8)
    assert_equals_dense(
        lambda x: F.affine_grid(x, (2, 1, 3, 3), False), torch.rand(2, 2, 3), limit=8
    )
    assert_equals_dense(lambda x: F.fractional_max_pool2d(x, 2, 2), torch.rand(2, 2, 6, 6), limit=8)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("name", ["convolutional", "transformer"])
def test_stock_modules_train_and_infer_on_a_split_input(name, dim):
    if name == "convolutional":
        layers = nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(6), nn.GLU(1)
        dense = nn.Sequential(*layers, nn.Upsample(scale_factor=2), nn.AdaptiveAvgPool2d(1))
        x = torch.randn(5, 4, 4, 4)
    else:
        dense, x = nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True), torch.randn(5, 4, 8)
    module, target = copy.deepcopy(dense), torch.tensor([0, 2, 1, 1, 0])
    for model, data in (dense, x), (module, split(x, dim)):
        F.cross_entropy(model(data).flatten(1), target).backward()
    for ours, theirs in zip(module.parameters(), dense.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)
    with torch.inference_mode():
        torch.testing.assert_close(full_tensor(module.eval()(split(x, dim))), dense.eval()(x))


@pytest.mark.ranks(2)
def test_batch_norm_reads_strided_statistics_beside_a_contiguous_shard():
    def gradient(x):
        out = F.batch_norm(x.requires_grad_(), table[:, 0], table[:, 1])
        return full_tensor(*torch.autograd.grad(out.square().sum(), x))

    x, table = torch.randn(4, 6)[:, ::2], torch.rand(3, 2) + 1
    torch.testing.assert_close(gradient(split(x.contiguous())), gradient(x))
