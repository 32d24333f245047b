"""Torch's packed kernel for int4 on CUDA.

It needs the integers in tiles of its own. They are made for each call, since keeping them would
double the weights' memory. That still moves about a fifth of the bytes that dequantizing does.
"""

import functools

import torch
from torch import Tensor

from shardplug import rules
from shardplug_quant._packing import dequantize

_MOST_TOKENS = 64  # with more, a dense product is faster than this kernel
_tried: dict[tuple[torch.device, int, int], bool] = {}


def suits(x: Tensor, qweight: Tensor, scales: Tensor) -> bool:
    """Whether the kernel can give `x @ weight.T`."""
    if qweight.dtype != torch.uint8 or not x.dtype == scales.dtype == torch.bfloat16:
        return False
    if not (0 < len(x) <= _MOST_TOKENS and qweight.numel()) or len(qweight) % 8:
        return False
    # Trying it waits for the card, which a CUDA graph forbids. The warm-up before one has tried it.
    if (key := (x.device, x.shape[1], scales.shape[1])) not in _tried:
        if rules.is_capturing(x.device):
            return False
        _tried[key] = _works(*key)
    return _tried[key]


def product(x: Tensor, qweight: Tensor, scales: Tensor, offsets: Tensor | None) -> Tensor:
    # It stores an integer plus 8, and an even column in the high half of its byte. Swapping the
    # input's columns costs less than swapping the halves.
    inner = next((count for count in (8, 4) if x.shape[1] % (16 * count) == 0), 2)
    tiles = torch._convert_weight_to_int4pack((qweight ^ 0x88).contiguous(), inner)
    swapped = x.unflatten(1, (-1, 2)).flip(2).flatten(1).contiguous()
    zeros = torch.zeros_like(scales) if offsets is None else offsets.to(scales.dtype)
    pairs = torch.stack([scales.T, zeros.T], -1).contiguous()
    return torch._weight_int4pack_mm(swapped, tiles, x.shape[1] // scales.shape[1], pairs)


def _works(device: torch.device, width: int, groups: int) -> bool:
    """Try a small weight. Which cards, widths and groups the kernel takes depends on the torch."""
    generator = torch.Generator("cpu").manual_seed(0)
    rand = functools.partial(torch.rand, generator=generator, device="cpu")
    x, scales, offsets = (rand(8, n).sub(0.5).bfloat16() for n in (width, groups, groups))
    qweight = rand(8, width // 2).mul(255).to(torch.uint8)
    expected = x.float() @ dequantize(qweight, scales.float(), offsets.float()).T
    try:
        found = product(*(each.to(device) for each in (x, qweight, scales, offsets))).cpu()
    except RuntimeError:
        return False
    return bool((found - expected).norm() < 0.02 * expected.norm())
