"""Quantized layers on the device, against their dequantized weights."""

import copy

import pytest
import torch
from tests.devices.hardware import on_ranks
from torch import nn

import shardplug

pytestmark = on_ranks(cpu_backend=False)


@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_a_sharded_block(device, scheme):
    from shardplug_quant import _cuda, quantize

    dense = nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024)).bfloat16()
    model = quantize(copy.deepcopy(dense), scheme)
    for at in (0, 2):
        dense[at].weight.data = model[at].dequantize()
    shardplug.shard_module(model.to(device), shardplug.auto_plan(model))
    x, results = torch.randn(3, 1024).bfloat16(), []
    for each, given in [(model, x.to(device)), (dense.float(), x.float())]:
        out = each(given.requires_grad_())
        out.float().square().sum().backward()
        results.append([value.detach().cpu().float() for value in (out, given.grad)])
    for found, expected in zip(*results, strict=True):
        assert (found - expected).norm() < 0.03 * expected.norm()
    if scheme == "int4" and torch.device(device).type == "cuda":
        assert any(_cuda._tried.values()) == (torch.cuda.get_device_capability() >= (8, 0))
