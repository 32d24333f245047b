"""Lets `torch.distributed.checkpoint` save and load sharded and partial tensors."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardplug import _torch
from shardplug._layout.layout import Box
from shardplug._patches.wrapping import wrap
from shardplug._tensor.guards import GuardedTensor
from shardplug._tensor.partial import PartialTensor, reduced
from shardplug._tensor.sharded import ShardedTensor, from_layout, full_tensor, layout_of
from shardplug.errors import AliasError


def install() -> None:
    """Give our tensors the methods that torch asks for, and take part in `async_save`'s copy."""
    for kind in (ShardedTensor, PartialTensor):
        kind.__create_write_items__ = _write_items  # type: ignore[union-attr]
        kind.__create_chunk_list__ = _chunks_to_load  # type: ignore[union-attr]
        kind.__get_tensor_shard__ = _shard  # type: ignore[union-attr]
    _torch.when_imported(
        "torch.distributed.checkpoint._state_dict_stager",
        lambda module: wrap(module.StateDictStager, "_offload_tensor", _stage),
    )


def _held(x: Any) -> dict[Box, Tensor]:
    """Return a view of each block that this rank saves or loads."""
    whole = Box.whole(x.shape)
    if (layout := layout_of(x)) is None:
        # The all-reduce must run now, while all ranks plan. Later only one rank reads the sum.
        return {whole: reduced(x).detach()}
    local = x.local_tensor().detach()
    return layout.pieces(local) if x.numel() else {whole: local.new_empty(x.shape)}


def _write_items(x: Tensor, fqn: str, _: object) -> list[Any]:
    from torch.distributed.checkpoint import metadata, planner

    properties = metadata.TensorProperties(x.dtype, requires_grad=x.requires_grad)
    return [
        planner.WriteItem(
            metadata.MetadataIndex(fqn, chunk.offsets),
            planner.WriteItemType.SHARD,
            tensor_data=planner.TensorWriteData(chunk, properties, x.shape),
        )
        for chunk in _chunks(x)
    ]


def _chunks(x: Tensor) -> list[Any]:
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

    return [ChunkStorageMetadata(torch.Size(b.offsets), torch.Size(b.sizes)) for b in _held(x)]


def _chunks_to_load(x: Tensor) -> list[Any]:
    if isinstance(x, GuardedTensor):
        raise AliasError("cannot load into a view that had to be a copy: load into its base")
    return _chunks(x)


def _shard(x: Tensor, index: Any) -> Tensor:
    return {box.offsets: view for box, view in _held(x).items()}[tuple(index.offset)]


def _stage(original: Any, stager: Any, x: Tensor, memo: Any, non_blocking: bool = False) -> Tensor:
    """Make the copy of a tensor that `async_save` then writes in the background."""
    copy = partial(stager.deepcopy_with_tensor_offload, memo=memo, non_blocking=non_blocking)
    # Torch would give a copy of the local storage the global shape, and save the wrong values.
    if isinstance(x, ShardedTensor):
        return from_layout(copy(x.local_tensor().detach()), x._layout)
    if isinstance(x, PartialTensor):
        return copy(full_tensor(x).detach())
    return original(stager, x, memo, non_blocking)
