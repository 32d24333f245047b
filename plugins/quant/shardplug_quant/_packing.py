"""The stored form of a weight: `weight = integers * scales + offsets`, in groups along each row.

The integers are int8, or int4 in uint8, where each byte has an even column in its low half and the
next one in its high half. This is all plain torch, so it also runs on sharded tensors.
"""

import torch
from torch import Tensor

BITS = {"int8": 8, "int4": 4}


def scales_of(weight: Tensor, bits: int, group_size: int) -> Tensor:
    """The step of each group. Its sign puts the weight that is furthest from 0 on -128 or -8.

    That end of the range is the longer one, and the weight that matters most is then exact.
    Nothing is summed, so the result cannot depend on how the rows are cut.
    """
    groups = _grouped(weight, weight.shape[-1] // group_size)
    low, high = groups.amin(-1), groups.amax(-1)
    return torch.where(high > -low, high, low) / -(2 ** (bits - 1))


def integers_of(weight: Tensor, bits: int, group_size: int) -> Tensor:
    """The nearest multiples of `scales_of`, packed."""
    scales = scales_of(weight, bits, group_size)
    steps = _grouped(weight, scales.shape[-1]) * scales.float().reciprocal().unsqueeze(-1)
    limit = 2 ** (bits - 1)
    # A group of zeros has the scale 0, which gives NaN.
    integers = steps.nan_to_num_().round_().clamp_(-limit, limit - 1).to(torch.int8).flatten(-2)
    return pack_int4(integers) if bits == 4 else integers


def pack_int4(integers: Tensor) -> Tensor:
    """Put int8 values from -8 to 7 two to a byte."""
    even, odd = _grouped(integers, integers.shape[-1] // 2).unbind(-1)
    return ((even & 15) | (odd << 4)).to(torch.uint8)


def width_of(qweight: Tensor) -> int:
    """The number of columns that packed integers stand for."""
    return qweight.shape[-1] * (2 if qweight.dtype == torch.uint8 else 1)


def dequantize(qweight: Tensor, scales: Tensor, offsets: Tensor | None = None) -> Tensor:
    """The values that packed integers stand for, in the dtype of their scales."""
    if qweight.dtype == torch.uint8:
        pairs = qweight.to(torch.int8)
        qweight = torch.stack([(pairs << 4) >> 4, pairs >> 4], -1).flatten(-2)
    values = _grouped(qweight, scales.shape[-1]) * scales.unsqueeze(-1)
    if offsets is not None:
        values = values + offsets.unsqueeze(-1)
    return values.flatten(-2).to(scales.dtype)


def _grouped(x: Tensor, groups: int) -> Tensor:
    return x.unflatten(-1, (groups, x.shape[-1] // max(groups, 1)))
