"""What `shardplug check` tries the op and the sharder on."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from shardplug_quant._linear import linear
from shardplug_quant._packing import BITS, integers_of, scales_of
from shardplug_quant._quantize import quantize


def calls() -> Iterator[partial[Any]]:
    # Short groups take the plain path, and long ones the kernel. Some rows have only one.
    for bits in BITS.values():
        for width, group_size in ((12, 4), (6, 6), (96, 32)):
            weight, x = torch.randn(5, width), torch.randn(2, 3, width)
            stored = integers_of(weight, bits, group_size), scales_of(weight, bits, group_size)
            yield partial(linear, x, *stored)
            yield partial(linear, x[0, 0], *stored, torch.randn(stored[1].shape), torch.randn(5))


def modules() -> Iterator[partial[Any]]:
    for scheme in BITS:
        yield partial(quantize(nn.Linear(96, 7), scheme), torch.randn(3, 96))
        mlp = nn.Sequential(nn.Linear(32, 160), nn.GELU(), nn.Linear(160, 6))
        yield partial(quantize(mlp, scheme), torch.randn(2, 3, 32))
        table, head = nn.Embedding(11, 8), nn.Linear(8, 11)
        head.weight = table.weight
        tied = quantize(nn.Sequential(table, head), scheme, group_size=4)
        yield partial(tied, torch.randint(11, (2, 3)))
