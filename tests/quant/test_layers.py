"""Quantized layers in one process, against dense torch."""

import copy
import io
import itertools

import pytest
import torch
import torch.nn.functional as F
from tests.quant.helpers import SCHEMES, assert_computes_alike, dequantized, language_model
from torch import nn

from shardplug_quant import QuantizedLinear, _linear, linear, quantize


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_the_stored_form():
    layer = nn.Linear(4, 2, bias=False)
    layer.weight.data = torch.tensor([[-16.0, 2.0, -5.2, 8.0], [0.0, 0.0, 0.0, 0.0]])
    quantize(layer, "int4", group_size=2)
    assert layer.scales.tolist() == [[2, -1], [0, 0]]
    assert layer.qweight.tolist() == [[0x18, 0x85], [0, 0]]  # -8 and 1, then 5 and -8
    assert layer.dequantize().tolist() == [[-16, 2, -5, 8], [0, 0, 0, 0]]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("tied", [True, False])
def test_it_is_the_dense_model_with_rounded_weights(scheme, tied):
    dense = language_model(tied)
    model = quantize(copy.deepcopy(dense), scheme)
    assert (model[0].qweight is model[3].qweight) == (model[0].scales is model[3].scales) == tied
    for path in ("0", "1.gate", "1.down", "3"):
        layer = model.get_submodule(path)
        error = (layer.dequantize() - dense.get_submodule(path).weight).abs()
        steps = error / layer.scales.abs().repeat_interleave(32, 1)
        assert steps.max() <= 1 and steps.mean() < 0.27  # the short end of the range can clip
    assert_computes_alike(model, dequantized(model, dense), torch.randint(19, (2, 5)))


@pytest.mark.parametrize("capability", ["AVX512", "AVX2", "DEFAULT"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_kernel(capability, scheme):
    from shardplug_quant import _native

    _native.select(capability)
    shapes = (192, 1), (192, 1030), (2112, 7)  # the last is dequantized in three parts
    cases = itertools.product(shapes, (32, 96, 192), (torch.float32, torch.bfloat16))
    try:
        for (width, rows), group_size, dtype in cases:
            layer = quantize(nn.Linear(width, rows, dtype=dtype), scheme, group_size=group_size)
            weight = copy.deepcopy(layer).double().dequantize()
            for x in (torch.randn(tokens, width) for tokens in (0, 1, 2, 3, 4, 5, 7)):
                found = torch.ops.shardplug_quant.product(x, layer.qweight, layer.scales)
                torch.testing.assert_close(found, (x.double() @ weight.T).float())
    finally:
        _native.select(torch.backends.cpu.get_cpu_capability())


def test_the_kernel_refuses_what_it_cannot_read():
    layer, x = quantize(nn.Linear(64, 4), "int8"), torch.randn(2, 64)
    good = [x, layer.qweight, layer.scales]
    bad = [(0, x[:, :32].contiguous()), (0, x.T.contiguous().T), (0, x.double()), (0, x[0])]
    bad += [(1, layer.qweight.short()), (2, layer.scales[:3]), (2, torch.ones(4, 4))]
    for at, value in bad:
        with pytest.raises(RuntimeError, match="cannot take these shapes"):
            torch.ops.shardplug_quant.product(*good[:at], value, *good[at + 1 :])
    with pytest.raises(RuntimeError, match=r"do not fit together: input \[2, 32\]"):
        layer(x[:, :32])
    with pytest.raises(TypeError, match="floating-point input"):
        layer(x.long())


@pytest.mark.parametrize("kernel", [_linear.KERNEL, None])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_any_input(kernel, dtype, monkeypatch):
    monkeypatch.setattr(_linear, "KERNEL", kernel)
    monkeypatch.setattr(_linear, "_CHUNK", 200)
    layer = quantize(nn.Linear(64, 9, dtype=dtype), "int4").requires_grad_(False)
    offsets = torch.randn(9, 2, dtype=dtype) / 50
    weight = layer.dequantize().double() + offsets.repeat_interleave(32, 1)
    inputs = [torch.randn(shape, dtype=dtype) for shape in [(64,), (0, 64), (300, 64), (64, 2, 3)]]
    for x in (*inputs[:3], inputs[3].permute(2, 1, 0)):
        found = linear(x, layer.qweight, layer.scales, offsets, layer.bias)
        expected = F.linear(x.double(), weight, layer.bias.double()).to(dtype)
        torch.testing.assert_close(found, expected, rtol=0, atol=8 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("native", [False, True])
def test_the_plain_path_in_bfloat16(native, monkeypatch):
    monkeypatch.setattr(_linear, "_CPU_HAS_BFLOAT16", native)
    monkeypatch.setattr(_linear, "_CHUNK", 200)
    layer = quantize(nn.Linear(64, 40, bias=False, dtype=torch.bfloat16), "int8")
    x = torch.randn(3, 64, dtype=torch.bfloat16, requires_grad=True)
    out, weight = layer(x), layer.dequantize().double()
    out.backward(grad := torch.randn_like(out))
    for found, expected in ((out, x.double() @ weight.T), (x.grad, grad.double() @ weight)):
        torch.testing.assert_close(found, expected.bfloat16(), rtol=0, atol=0.02)


def test_gradients(monkeypatch):
    monkeypatch.setattr(_linear, "_CHUNK", 16)
    layer = quantize(nn.Linear(8, 5, dtype=torch.float64), "int4", group_size=4)
    x = torch.randn(3, 8, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(layer, x) and torch.autograd.gradgradcheck(layer, x)
    scales = layer.scales.clone().requires_grad_()
    assert torch.autograd.gradcheck(lambda s: linear(x, layer.qweight, s), scales)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape), lambda x: x):
        layer(x)
    assert saved == [(5, 4), (5, 2)]  # and no dense weight


@pytest.mark.parametrize("tracked", [False, True])
def test_autocast(tracked):
    layer, x = quantize(nn.Linear(64, 9), "int8"), torch.randn(3, 64, requires_grad=tracked)
    with torch.autocast("cpu"):
        found, expected = layer(x), F.linear(x, layer.dequantize(), layer.bias)
    torch.testing.assert_close(found, expected, rtol=0, atol=0.03)


def test_what_stays_dense():
    layers = {"odd": nn.Linear(48, 4), "bounded": nn.Embedding(4, 32, max_norm=1.0)}
    layers |= {"attention": nn.MultiheadAttention(32, 2), "block": nn.Sequential(nn.Linear(32, 4))}
    layers |= {"bag": nn.EmbeddingBag(4, 32), "head": nn.Linear(32, 4), "fine": nn.Linear(32, 4)}
    layers["head"].weight = layers["bag"].weight
    model = nn.ModuleDict(layers)
    with pytest.warns(UserWarning, match="'odd.weight', like 2 more, is not quantized: .* 48"):
        quantize(model, "int8", skip=["bl*"])
    with pytest.warns(UserWarning, match="'0.weight' is not quantized: it is in no Linear"):
        quantize(nn.Sequential(nn.Conv1d(32, 32, 3), nn.Linear(32, 4)), "int8")
    assert [key for key in model.state_dict() if "qweight" in key] == ["fine.qweight"]


@pytest.mark.parametrize(
    ("options", "error", "match"),
    [
        ({"scheme": "int3"}, ValueError, "'int8' or 'int4'"),
        ({"group_size": 0}, ValueError, "even number"),
        ({"group_size": 32.0}, ValueError, "even number"),
        ({"skip": "3"}, TypeError, "list of paths"),
        ({"skip": ["head"]}, ValueError, "path of no submodule"),
        ({"skip": ["*"]}, ValueError, "left to quantize"),
        ({}, ValueError, "cannot quantize '3.weight': it is a tensor subclass"),
    ],
)
def test_bad_input_changes_nothing(options, error, match):
    class Odd(nn.Parameter):
        def __matmul__(self, other):
            return other

    model = language_model(tied=False)
    model[3].weight = Odd(model[3].weight.data)
    with pytest.raises(error, match=match):
        quantize(model, **{"scheme": "int8"} | options)
    assert not any("qweight" in key for key in model.state_dict())


def test_schemes_can_be_mixed_but_not_stacked():
    model = language_model(tied=False)
    quantize(model[3], "int8")
    quantize(model, "int4", group_size=16)
    assert (model[3].bits, model[1].up.bits, model[1].up.group_size) == (8, 4, 16)
    with pytest.raises(ValueError, match="already quantized"):
        quantize(model, "int8")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_weight_can_be_read_but_not_written(mode):
    layer = quantize(nn.Linear(32, 4), "int4")
    assert (layer.weight.shape, layer.weight.dtype) == ((4, 32), torch.float32)
    writes = [
        lambda: layer.weight.add_(1),
        lambda: layer.weight.data.zero_(),
        lambda: layer.weight[:2].float().T.zero_(),
        lambda: layer.weight.__setitem__(0, 1),
        lambda: nn.init.normal_(layer.weight),
        lambda: torch.add(torch.ones(4, 32), 1, out=layer.weight),
        lambda: setattr(layer.weight, "data", torch.ones(4, 32)),
        lambda: setattr(layer, "weight", nn.Parameter(torch.ones(4, 32))),
    ]
    with mode():
        assert torch.equal(torch.eye(32) @ layer.weight.T, layer.dequantize().T)
        for write in writes:
            with pytest.raises(RuntimeError, match="cannot be changed"):
                write()


class Doubled(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


class ByHand(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T - self.bias


def test_subclasses_keep_their_forward_and_can_be_copied():
    dense, ids = nn.Sequential(Doubled(5, 32), ByHand(32, 32), nn.Linear(32, 3)), torch.arange(5)
    model = quantize(copy.deepcopy(dense), "int4")
    assert type(model[2]) is QuantizedLinear and isinstance(model[1], ByHand)
    torch.save(model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for each in (model, copy.deepcopy(model), loaded):
        assert_computes_alike(each, dequantized(model, dense), ids)
