"""Reads the integers and scales out of torchao's weights, without importing torchao."""

import re
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardplug_quant._linear import linear
from shardplug_quant._packing import pack_int4

#: The integers, the scales and any offsets.
Stored = tuple[Tensor, Tensor, Tensor | None]

# A weight that has one of these quantizes or scales its input too.
_ON_ACTIVATIONS = (
    "act_quant_kwargs",
    "activation_quantization",
    "act_mapping_type",
    "act_pre_scale",
)


def is_readable(layer: nn.Module) -> bool:
    """Whether torchao has quantized the weight of this layer, and nothing else, in a known way."""
    weight: Any = layer._parameters.get("weight")
    kind = type(weight)
    if not (kind.__module__.startswith("torchao.") and kind.__name__ in _READERS):
        return False
    if isinstance(layer, nn.Embedding):  # its output will have the dtype of the scales
        fits = layer.max_norm is None and getattr(weight, "scale", weight).dtype == weight.dtype
    else:
        fits = isinstance(layer, nn.Linear)
    return (
        fits
        and weight.ndim == 2
        and not weight.is_meta
        and weight.block_size[0] in (1, weight.shape[0])
        and weight.shape[1] % weight.block_size[1] == 0
        and getattr(weight, "activation_dtype", torch.bfloat16) == torch.bfloat16
        and all(getattr(weight, name, None) is None for name in _ON_ACTIVATIONS)
    )


@torch.no_grad()
def read(weight: Any) -> Stored:
    """The weight in our stored form, with the same integers and scales."""
    stored = _READERS[type(weight).__name__](weight)
    # Torchao's formats are not a stable interface, so make sure that this one was understood.
    x = torch.arange(weight.shape[1], device=weight.device).sin().to(weight.dtype)[None]
    theirs, ours = F.linear(x, weight).float(), linear(x, *stored).float()
    if (ours - theirs).norm() > 0.05 * theirs.norm():
        raise ValueError(
            f"this release of torchao stores {type(weight).__name__} in a form that is not known "
            "here. Quantize the dense model with shardplug_quant.quantize"
        )
    return stored


def describe(weight: Any) -> Stored:
    """Meta tensors like those that `read` gives."""
    rows, width = weight.shape
    qweight = torch.empty(rows, width, dtype=torch.int8, device="meta")
    dtype = getattr(weight, "scale", weight).dtype
    scales = torch.empty(rows, width // weight.block_size[1], dtype=dtype, device="meta")
    offsets = scales.to(kind) if (kind := _offsets_dtype(weight)) else None
    return pack_int4(qweight) if _is_int4(weight) else qweight, scales, offsets


def _is_int4(weight: Any) -> bool:
    if type(weight).__name__.startswith("Int4"):
        return True
    narrow = re.fullmatch(r"torch\.int[1-4]", str(getattr(weight, "target_dtype", None)))
    return bool(narrow) and weight.block_size[1] % 2 == 0


def _offsets_dtype(weight: Any) -> torch.dtype | None:
    if type(weight).__name__.startswith("Int4"):
        return weight.dtype
    # A zero point times a scale needs more bits than the scale has.
    return torch.float32 if weight.zero_point is not None and weight.zero_point.any() else None


def _unpacked(weight: Any) -> Stored:
    """One integer to a byte, and `(integers - zero_point) * scale`."""

    def by_row(x: Tensor) -> Tensor:
        return x.reshape(-1, weight.shape[1] // weight.block_size[1]).expand(weight.shape[0], -1)

    scales, offsets = by_row(weight.scale).contiguous(), None
    if _offsets_dtype(weight):
        offsets = -by_row(weight.zero_point).float() * scales.float()
    return (
        pack_int4(weight.qdata) if _is_int4(weight) else weight.qdata.contiguous(),
        scales,
        offsets,
    )


def _paired(weight: Any) -> Stored:
    """Packed as ours are, with the scales and offsets transposed."""
    scales, offsets = (x.T.contiguous() for x in (weight.scale, weight.zero_point))
    return weight.qdata.view(torch.uint8), scales, offsets


def _tiled(weight: Any) -> Stored:
    """Packed in an order that depends on the device, which only torch's kernel knows.

    Multiplying an identity matrix by it, with scales of 1 and offsets of 0, gives the integers.
    """
    (rows, width), group_size, pairs = weight.shape, weight.block_size[1], weight.scale_and_zero
    kernel = torch._weight_int4pack_mm_for_cpu if weight.is_cpu else torch._weight_int4pack_mm
    neutral = pairs.new_tensor([1, 0]).expand_as(pairs).contiguous()
    identity = torch.eye(width, len(pairs) * group_size, dtype=pairs.dtype, device=pairs.device)
    integers = kernel(identity, weight.qdata, group_size, neutral).T[:rows].to(torch.int8)
    scales, offsets = pairs[: width // group_size, :rows].permute(2, 1, 0).contiguous()
    return pack_int4(integers).contiguous(), scales.clone(), offsets.clone()


_READERS: dict[str, Callable[[Any], Stored]] = {
    "Int8Tensor": _unpacked,
    "IntxUnpackedToInt8Tensor": _unpacked,
    "Int4Tensor": _paired,
    "Int4OpaqueTensor": _tiled,
    "Int4TilePackedTo4dTensor": _tiled,
}
