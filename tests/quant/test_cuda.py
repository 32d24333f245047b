"""The call of torch's CUDA kernel, against its CPU twin. `make gpu` tests the real one."""

import pytest
import torch

from shardplug_quant import _cuda, _linear
from shardplug_quant._packing import dequantize


def use_the_twin(monkeypatch, high_half_first=True):
    """The twin takes one integer for each element. Torch's own tests pack them so for CUDA."""
    calls = []

    def tiles(packed, inner):
        assert packed.dtype is torch.uint8 and 2 * packed.shape[1] % (16 * inner) == 0
        halves = [packed >> 4, packed & 15][:: 1 if high_half_first else -1]
        return torch.stack(halves, -1).flatten(1).int()

    def product(x, integers, group_size, pairs):
        calls.append(len(integers))
        padding = -len(integers) % 16  # only the twin needs it
        padded = torch.nn.functional.pad(integers, (0, 0, 0, padding))
        packed = torch._convert_weight_to_int4pack_for_cpu(padded, 1)
        pairs = torch.nn.functional.pad(pairs, (0, 0, 0, padding))
        return torch._weight_int4pack_mm_for_cpu(x, packed, group_size, pairs)[:, : len(integers)]

    monkeypatch.setattr(torch, "_convert_weight_to_int4pack", tiles)
    monkeypatch.setattr(torch, "_weight_int4pack_mm", product)
    monkeypatch.setattr(_cuda, "_tried", {})
    return calls


@pytest.mark.parametrize(
    ("rows", "width", "group_size", "as_documented", "is_used"),
    [
        (24, 96, 32, True, True),
        (16, 256, 128, True, True),
        (20, 96, 32, True, False),
        (24, 96, 48, True, False),
        (24, 96, 32, False, False),
    ],
)
def test_it_is_used_only_where_it_is_right(
    monkeypatch, rows, width, group_size, as_documented, is_used
):
    calls = use_the_twin(monkeypatch, as_documented)
    torch.manual_seed(0)
    x, qweight = torch.randn(3, width).bfloat16(), torch.randint(256, (rows, width // 2)).byte()
    scales, offsets = torch.randn(2, rows, width // group_size).bfloat16()
    for shift in (offsets, None):
        expected = x.double() @ dequantize(qweight, scales.double(), shift).T
        found = _linear._on_cuda(x, qweight, scales, shift, True)
        assert (found - expected).norm() < 0.01 * expected.norm()
    assert calls.count(rows) == 2 * is_used
