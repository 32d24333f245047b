"""Copies many tensors from one rank to the others, in few collectives and bounded memory."""

from collections.abc import Iterable

import torch
from torch import Tensor

from shardplug import Group

BUCKET_BYTES = 2**24


def broadcast_(tensors: Iterable[Tensor], group: Group, src_rank: int) -> None:
    """Give each tensor `src_rank`'s values, in place."""
    bucket: list[Tensor] = []  # flat byte views of the tensors, to be sent together
    copies: list[tuple[Tensor, Tensor]] = []  # each non-contiguous tensor, and the copy sent for it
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
            if 0 in tensor.stride():  # an expanded tensor has no room for distinct values
                tensor.data = packed
            elif group.rank != src_rank:
                tensor.data.copy_(packed)
        copies.clear()

    for tensor in tensors:
        data = tensor.data
        packed = data.resolve_conj().resolve_neg().contiguous()
        # Unlike view(-1), this gives a stride of 1 even to one element, as a change of dtype needs.
        rest = packed.as_strided((packed.numel(),), (1,)).view(torch.uint8)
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
