"""The modules on which `shardplug check parallel` tries the sharders."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardplug import Sharder
from shardplug_parallel.context import Context
from shardplug_parallel.data import Data
from shardplug_parallel.experts import Experts
from shardplug_parallel.fully_sharded import FullySharded


class _Mixture(nn.Module):
    """Weights the results of a list of experts."""

    def __init__(self, features: int, count: int) -> None:
        super().__init__()
        self.router = nn.Linear(features, count)
        self.experts = nn.ModuleList(nn.Linear(features, features) for _ in range(count))

    def forward(self, x: Tensor) -> Tensor:
        results = torch.stack([expert(x) for expert in self.experts], -1)
        return (results * self.router(x).softmax(-1).unsqueeze(-2)).sum(-1)


def modules() -> Iterator[tuple[Sharder, partial[Any]]]:
    """Sharders with a call each. `Sequence` has none, as it needs weights that are split."""
    for length in (12, 5, 1):  # the ranks divide it, do not, or outnumber it
        for sharder in (Data, Context, FullySharded):
            for call in _calls(length):
                yield sharder(), call
        yield Experts(), partial(_Mixture(4, length), torch.randn(3, 4))


def _calls(length: int) -> Iterator[partial[Any]]:
    """Calls of models whose inputs have this length on dims 0 and 1."""
    embedding, head = nn.Embedding(7, 4), nn.Linear(4, 7)
    head.weight = embedding.weight
    yield partial(
        nn.Sequential(embedding, nn.LayerNorm(4), head), torch.randint(7, (length, length))
    )
    layers = nn.Conv1d(length, 3, 2), nn.BatchNorm1d(3), nn.Dropout(0.5), nn.Linear(4, 2)
    yield partial(nn.Sequential(*layers), torch.randn(length, length, 5))
    block = nn.TransformerEncoderLayer(4, 2, 6, dropout=0.0, batch_first=True)
    yield partial(block, torch.randn(length, length, 4))
