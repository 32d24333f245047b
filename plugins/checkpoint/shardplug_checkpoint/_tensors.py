"""What a rank holds of a tensor, as blocks and as bytes."""

import sys
from collections.abc import Hashable

import torch
from torch import Tensor

import shardplug
from shardplug import Box

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def check_byte_order() -> None:
    if sys.byteorder != "little":
        raise NotImplementedError("checkpoints are little-endian, and this machine is not")


def check_storable(x: Tensor, name: str) -> None:
    """Refuse a tensor whose values are not simply its memory, or its shards' memory."""
    if type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(
            f"{name!r} is a {type(x).__module__}.{type(x).__name__}: a checkpoint holds plain "
            "tensors and shardplug's. See shardplug.from_dtensor and from_torch_sharded"
        )
    if x.layout is not torch.strided or x.is_quantized or x.is_nested:
        raise TypeError(
            f"{name!r} is sparse, quantized or nested: a checkpoint holds dense tensors"
        )
    if torch.nn.parameter.is_lazy(x):
        raise TypeError(f"{name!r} belongs to a lazy module, and has no shape until it has run")


def local(x: Tensor) -> Tensor:
    """An alias of what this rank holds of a sharded or plain tensor."""
    return (x.local_tensor() if isinstance(x, shardplug.ShardedTensor) else x).detach()


def held(x: Tensor) -> dict[Box, Tensor]:
    """A view of each block that this rank holds, leaving out empty ones."""
    if layout := shardplug.layout_of(x):
        views = {Box(b.offsets, b.sizes): view for b, view in layout.pieces(local(x)).items()}
    else:
        views = {Box.whole(x.shape): local(x)}
    return {box: view for box, view in views.items() if box.numel()}


def identity(x: Tensor) -> Hashable:
    """Equal for tensors that are the same memory here, as tied parameters in a state_dict are."""
    layout, data = shardplug.layout_of(x), local(x)
    place = data.untyped_storage(), data.storage_offset(), data.stride()
    return *place, x.shape, x.dtype, data.is_conj(), data.is_neg(), layout and layout.bare


def bits(tensor: Tensor) -> Tensor:
    """The same memory as integers, which torch can copy whatever the dtype."""
    return tensor.view(_INTEGERS.get(tensor.itemsize, tensor.dtype))


def memory(tensor: Tensor) -> memoryview:
    """The values' bytes in row-major order, copied only if they are not already so on the host."""
    packed = bits(tensor.resolve_conj().resolve_neg()).contiguous().cpu()
    return packed.as_strided((packed.numel(),), (1,)).view(torch.uint8).numpy().data
