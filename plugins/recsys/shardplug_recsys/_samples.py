"""Collections and batches for `shardplug check`, under each kind of placement."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from shardplug_recsys._collections import EmbeddingBagCollection, EmbeddingCollection
from shardplug_recsys._planner import KINDS
from shardplug_recsys._sharder import EmbeddingBagSharder


def samples() -> Iterator[Any]:
    """None has a fused optimizer, as a dense module takes no step in its backward pass."""
    tables = {
        "sums": nn.EmbeddingBag(12, 12, mode="sum"),
        "means": nn.EmbeddingBag(7, 5, padding_idx=2),
        "maxima": nn.EmbeddingBag(3, 1, mode="max"),
    }
    features = {"weighted": "sums", **{name: name for name in tables}}
    offsets = torch.tensor([0, 2, 2])  # the second bag is empty
    bags: dict[str, Any] = {
        name: (torch.randint(table.num_embeddings, (6,)), offsets) for name, table in tables.items()
    }
    bags["weighted"] = torch.randint(12, (6,)), offsets, torch.randn(6)
    sequences = {"long": nn.Embedding(7, 5, padding_idx=1), "short": nn.Embedding(3, 2)}
    ids = {"long": torch.randint(7, (2, 4)), "short": torch.randint(3, (5,))}
    for call in (
        partial(EmbeddingBagCollection(tables, features), bags),
        partial(EmbeddingCollection(sequences), ids),
    ):
        yield call
        yield from ((EmbeddingBagSharder(placement=kind), call) for kind in KINDS)
