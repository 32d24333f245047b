"""Reads a batch into `Bags`, and refuses a bad one before any table is touched."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardplug import PartialTensor, ShardedTensor
from shardplug_recsys._bags import Bags

Table = nn.EmbeddingBag | nn.Embedding


class Feature(NamedTuple):
    """A feature and its table. It prints as errors name it."""

    name: str
    table_name: str
    table: Table

    def __str__(self) -> str:
        return f"the feature {self.name!r} of the table {self.table_name!r}"


def read_bags(batch: Any, features: list[Feature]) -> list[Bags]:
    """Each feature's bags, of which all have the same number."""
    found = list(map(_bags, features, _values(batch, features)))
    for feature, bags in zip(features, found, strict=True):
        if bags.batch != found[0].batch:
            raise ValueError(
                f"{feature} has {bags.batch} bags, but {features[0]} has {found[0].batch}. Each "
                "needs one for every sample, which may be empty"
            )
    _check_values(features, [bags.ids for bags in found], [bags.offsets for bags in found])
    return found


def read_ids(batch: Any, features: list[Feature]) -> list[Tensor]:
    """Each feature's ids, in the shape in which they came."""
    found = [
        _integers(feature, "ids", value.ids if isinstance(value, Bags) else value)
        for feature, value in zip(features, _values(batch, features), strict=True)
    ]
    _check_values(features, found, [None] * len(found))
    return found


def _values(batch: Any, features: list[Feature]) -> list[Any]:
    """What the batch has for each feature."""
    if hasattr(batch, "lengths") and hasattr(batch, "weights_or_none"):
        batch = _unpack_jagged(batch)
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"expected a dict of features or a KeyedJaggedTensor, not a {type(batch).__name__}"
        )
    for feature in features:
        if feature.name not in batch:
            raise KeyError(f"{feature} is missing from the batch, which has {list(batch)}")
    return [batch[feature.name] for feature in features]


def _unpack_jagged(batch: Any) -> dict[str, Bags]:
    """Read TorchRec's KeyedJaggedTensor, in which the keys' bags lie end to end."""
    keys, ids, weights = list(batch.keys()), batch.values(), batch.weights_or_none()
    lengths = batch.lengths().flatten()
    if not keys:
        return {}
    if getattr(batch, "inverse_indices_or_none", lambda: None)() is not None:
        raise ValueError("a KeyedJaggedTensor with inverse_indices is not supported. Expand it")
    counts = [len(lengths) // len(keys)] * len(keys)
    if hasattr(batch, "stride_per_key"):
        counts = batch.stride_per_key()
    firsts = list(itertools.accumulate(counts, initial=0))
    offsets = F.pad(lengths.cumsum(0, dtype=torch.int64), (1, 0))
    starts = offsets[firsts].tolist() if firsts[-1] == len(lengths) else [-1]
    if starts[-1] != len(ids):
        raise ValueError(
            f"the KeyedJaggedTensor of {keys} is malformed: it has {len(ids)} ids, and "
            f"{len(lengths)} lengths that add up to {int(offsets[-1])}"
        )
    spans = zip(keys, itertools.pairwise(firsts), itertools.pairwise(starts), strict=True)
    return {
        key: Bags(
            ids[start:stop],
            offsets[first : last + 1] - start,
            None if weights is None else weights[start:stop],
        )
        for key, (first, last), (start, stop) in spans
    }


def _bags(feature: Feature, value: Any) -> Bags:
    """Read the arguments of `nn.EmbeddingBag.forward`."""
    given = [value] if isinstance(value, Tensor) else value
    if not isinstance(given, tuple | list) or not 1 <= len(given) <= 3:
        raise TypeError(f"{feature} must be (ids, offsets), (ids, offsets, weights) or 2-D ids")
    ids, offsets, weights = (*given, None, None)[:3]
    ids = _integers(feature, "ids", ids)
    if weights is not None:
        weights = _weights(feature, weights, ids.shape)
    if ids.ndim == 2 and offsets is None:
        offsets = torch.arange(len(ids) + 1, device=ids.device) * ids.shape[1]
        return Bags(ids.flatten(), offsets, weights)
    if offsets is not None:
        offsets = _integers(feature, "offsets", offsets)
    if offsets is None or ids.ndim != 1 or offsets.ndim != 1:
        found = "no offsets" if offsets is None else f"offsets of shape {list(offsets.shape)}"
        raise ValueError(
            f"{feature} has ids of shape {list(ids.shape)} and {found}. Give 1-D ids with 1-D "
            "offsets, or 2-D ids alone"
        )
    has_end = isinstance(value, Bags) or feature.table.include_last_offset
    if not (has_end and len(offsets)):
        offsets = F.pad(offsets, (0, 1), value=len(ids))
    return Bags(ids, offsets, weights)


def _plain(feature: Feature, what: str, x: Any) -> Tensor:
    if not isinstance(x, Tensor) or isinstance(x, ShardedTensor | PartialTensor) or x.is_nested:
        kind = "nested tensor" if getattr(x, "is_nested", False) else type(x).__name__
        raise TypeError(f"the {what} of {feature} must be a plain tensor, not a {kind}")
    if x.device != (device := feature.table.weight.device):
        raise ValueError(f"the {what} of {feature} are on {x.device}, and the table on {device}")
    return x


def _integers(feature: Feature, what: str, x: Any) -> Tensor:
    x = _plain(feature, what, x)
    if x.dtype not in (torch.int64, torch.int32) and x.numel():  # torch.tensor([]) is float
        raise TypeError(f"the {what} of {feature} must be int32 or int64, not {x.dtype}")
    return x.long().contiguous()


def _weights(feature: Feature, weights: Any, shape: torch.Size) -> Tensor:
    weights, table = _plain(feature, "weights", weights), feature.table
    if table.mode != "sum":
        raise ValueError(f"{feature} has weights, which need mode='sum', not {table.mode!r}")
    if weights.shape != shape:
        raise ValueError(
            f"{feature} has ids of shape {list(shape)}, but weights of shape {list(weights.shape)}"
        )
    if weights.dtype != (dtype := table.weight.dtype) and weights.numel():
        raise TypeError(f"the weights of {feature} must be {dtype}, not {weights.dtype}")
    return weights.to(dtype).flatten().contiguous()


def _check_values(features: list[Feature], ids: list[Tensor], offsets: list[Tensor | None]) -> None:
    """Raise unless every id is in its table, and the offsets rise from 0 to the number of ids."""
    if ids[0].is_meta:
        return
    # All the numbers are read at once, so that an accelerator is waited for once.
    facts: list[Tensor] = []
    for x, cuts in zip(ids, offsets, strict=True):
        facts += x.aminmax() if x.numel() else ()
        facts += () if cuts is None else (cuts[0], cuts[-1], (cuts[1:] < cuts[:-1]).sum())
    numbers = iter(torch.stack(facts).tolist() if facts else ())
    for feature, x, cuts in zip(features, ids, offsets, strict=True):
        rows = feature.table.num_embeddings
        for value in itertools.islice(numbers, 2 if x.numel() else 0):
            if not 0 <= value < rows:
                raise IndexError(f"{feature} has the id {value}, but the table has {rows} rows")
        if cuts is None:
            continue
        first, last, falls = itertools.islice(numbers, 3)
        if first or last != len(x) or falls:
            if len(cuts) == 1:
                fault = "describe no bag"
            elif last != len(x):
                fault = f"end at {last}"
            else:
                fault = f"start at {first}" if first else "fall, or pass the end of the ids"
            raise ValueError(
                f"the offsets of {feature} {fault}. They must rise from 0, and cover its "
                f"{len(x)} ids"
            )
