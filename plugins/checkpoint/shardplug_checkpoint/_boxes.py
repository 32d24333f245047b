"""The geometry of boxes: where one lies in a file, and how to go through it in bounded memory."""

import math
import operator
from collections.abc import Collection, Iterable, Iterator, Sequence

import torch

import shardplug
from shardplug import Box


def around(boxes: Collection[Box]) -> Box:
    """The smallest box that holds all of these."""
    dims = range(len(next(iter(boxes)).sizes))
    starts = tuple([min([box.offsets[dim] for box in boxes]) for dim in dims])
    stops = [max([box.offsets[dim] + box.sizes[dim] for box in boxes]) for dim in dims]
    return Box(starts, tuple(map(operator.sub, stops, starts)))


def narrow(box: Box, dim: int, start: int, stop: int) -> Box:
    """The same box, but reaching from `start` to `stop` along one dim."""
    offsets, sizes = list(box.offsets), list(box.sizes)
    offsets[dim], sizes[dim] = start, stop - start
    return Box(tuple(offsets), tuple(sizes))


def strides(box: Box) -> list[int]:
    """The strides of a box that is stored in row-major order."""
    return [math.prod(box.sizes[dim + 1 :]) for dim in range(len(box.sizes))]


def span(box: Box, outer: Box) -> range:
    """The positions from a box's first element to its last, where `outer` is stored row-major."""
    edges = list(zip(box.offsets, box.sizes, outer.offsets, strides(outer), strict=True))
    first = sum((at - origin) * stride for at, _, origin, stride in edges)
    return range(first, first + 1 + sum((size - 1) * stride for _, size, _, stride in edges))


def parts(box: Box, outer: Box, limit: int) -> Iterator[Box]:
    """Cut a box in row-major order, so that no part spans more than `limit` elements of `outer`."""
    if (length := len(span(box, outer))) <= limit:
        yield box
        return
    dim = next(dim for dim, size in enumerate(box.sizes) if size > 1)
    size, stride = box.sizes[dim], strides(outer)[dim]
    surplus = (length - limit + stride - 1) // stride  # slices along `dim` that do not fit
    step = max(1, size - surplus)
    stop = box.offsets[dim] + size
    for at in range(box.offsets[dim], stop, step):
        yield from parts(narrow(box, dim, at, min(at + step, stop)), outer, limit)


def check_tiling(boxes: Iterable[Box], shape: Sequence[int]) -> None:
    """Raise ValueError unless the boxes cover the shape exactly once."""
    shards = [shardplug.ShardMetadata(*box) for box in boxes]
    if shards or 0 not in shape:
        spec = shardplug.EnumerableShardingSpec(shards)
        spec.build_metadata(torch.Size(shape), shardplug.TensorProperties())
