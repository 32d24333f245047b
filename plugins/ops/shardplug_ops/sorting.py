"""Sorts and order statistics, which need one dim whole."""

from typing import Any

from torch import Tensor

from shardplug import rules
from shardplug.rules import Dims
from shardplug_ops._family import Family
from shardplug_ops._labels import apart_from, leading, present
from shardplug_ops._shapes import wrap_dims

family = Family()
family.rule(rules.along, "sort argsort")
family.rule(rules.along, "kthvalue median mode nanmedian", reduces=True, pad=True)


@family.describes("msort")
def _msort(input: Tensor) -> Dims:
    labels = apart_from(input, [0])
    return Dims({input: labels}, labels)


@family.describes("quantile nanquantile")
def _quantile(
    input: Tensor, q: Any, dim: Any = None, keepdim: bool = False, **options: Any
) -> Dims:
    labels = apart_from(input, wrap_dims(dim, input.ndim))
    kept = [label for label in labels if keepdim or label is not None]
    return Dims({input: labels}, [*[None] * getattr(q, "ndim", 0), *kept], pad=True)


@family.describes("searchsorted")
def _searchsorted(
    sorted_sequence: Tensor, input: Any, *, sorter: Any = None, **options: Any
) -> Dims:
    batch, labels = leading(sorted_sequence, 1), list[Any](range(getattr(input, "ndim", 0)))
    return Dims(present((sorted_sequence, batch), (input, labels), (sorter, batch)), labels)
