"""Copies many tensors from one rank to the others, in few collectives and bounded memory."""

from collections.abc import Iterable

import torch
from torch import Tensor

from shardplug._collectives.group import Group
from shardplug._collectives.transport import as_bytes

BUCKET_BYTES = 2**24


def broadcast_(tensors: Iterable[Tensor], group: Group, src_rank: int) -> None:
    """Give each tensor `src_rank`'s values, in place."""
    bucket: list[Tensor] = []  # runs of bytes, to be sent together
    copies: list[tuple[Tensor, Tensor]] = []  # tensors that travel as contiguous copies
    room = BUCKET_BYTES

    def send() -> None:
        device = bucket[0].device
        if group.rank == src_rank:
            group.broadcast(torch.cat([piece.to(device) for piece in bucket]), src_rank)
        else:
            sizes = [len(piece) for piece in bucket]
            data = group.broadcast(bucket[0].new_empty(1).expand(sum(sizes)), src_rank)
            for piece, values in zip(bucket, data.split(sizes), strict=True):
                # Weights mapped from a file stay shared between ranks unless they are written.
                if not torch.equal(piece, values := values.to(piece.device)):
                    piece.copy_(values)
        bucket.clear()
        for tensor, packed in copies:
            if 0 in tensor.stride():  # expanded, so it has no room for other values
                tensor.data = packed
            elif group.rank != src_rank:
                tensor.data.copy_(packed)
        copies.clear()

    for tensor in tensors:
        data = tensor.data
        packed = data.resolve_conj().resolve_neg().contiguous()
        rest = as_bytes(packed)
        while len(rest):
            if not room:
                send()
                room = BUCKET_BYTES
            bucket.append(rest[:room])
            rest, room = rest[room:], room - len(bucket[-1])
        if packed is not data:
            copies.append((tensor, packed))
    if bucket:
        send()
