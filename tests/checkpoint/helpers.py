"""What the checkpoint tests share."""

import hashlib
import json
import re
from pathlib import Path

import torch
import torch.distributed as dist
from tests.sharding.helpers import chunks

import shardplug
from shardplug import Layout, Split, collectives


def cut(x, spec=None, group=None):
    return shardplug.shard_tensor(x, spec or chunks(), None, group)


def same(x, expected):
    """Whether a tensor of any kind has exactly this dtype, shape and values."""
    x = shardplug.full_tensor(x)
    return x.dtype == expected.dtype and torch.equal(x, expected)


def barrier():
    shardplug.group_of().exchange(None)


def on_first_rank(action):
    barrier()
    if dist.get_rank() == 0:
        action()
    barrier()


def replicas():
    """On 4 ranks: the group of this rank's pair, and its ranks."""
    rank = dist.get_rank()
    pairs = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
    return pairs[rank // 2], [rank // 2 * 2, rank // 2 * 2 + 1]


def two_axes():
    """On 4 ranks: the groups of this rank's row and column."""
    return collectives.grid(shardplug.group_of(), 2, 2)


def mesh_layouts(shape):
    """On 4 ranks: layouts of a matrix with two axes, with either one, and over the whole job."""
    (row, column), (rows, columns) = two_axes(), shape

    def even(dim, group):
        return dim, Split.even(shape[dim], group)

    def dealt(dim, group):
        return dim, Split([(1, at % 2) for at in range(shape[dim])], group)

    outer = Layout(shape, *even(0, column))
    cuts = {
        "blocks": [even(0, row), even(1, column)],
        "crossed": [even(1, row), even(0, column)],
        "nested": [even(0, column), (0, outer.even_split(0, row))],
        "diagonal": [even(0, row), even(0, column)],  # two ranks hold nothing
        "dealt": [dealt(0, row), dealt(1, column)],
        "one holds all": [(0, Split([(rows, 1)], row)), (1, Split([(columns, 0)], column))],
        "rows": [even(0, row)],
        "columns": [dealt(1, column)],
        "job": [even(0, shardplug.group_of())],
    }
    return {name: Layout.from_cuts(shape, each) for name, each in cuts.items()}


def blank(layout, dtype=None):
    return shardplug.from_layout(torch.zeros(layout.local_shape, dtype=dtype), layout)


def cut_and_pending(x):
    """On 4 ranks: `x`, cut over one axis, as a sum that is still to be taken over the other."""
    row, column = two_axes()
    layout = Layout(x.shape, 0, Split.even(len(x), row))
    term = shardplug.to_local(x, layout) * (2 if column.rank else -1)
    return shardplug.PartialTensor.from_local(term, column, layout)


def shard_files(folder):
    return sorted(Path(folder).glob("*.safetensors"))


def manifest_of(folder):
    return json.loads((Path(folder) / "manifest.json").read_text())


def strays(folder):
    """The files that are no part of the folder's checkpoint."""
    own = {"manifest.json", ".shardplug-lock", *manifest_of(folder)["files"]}
    return sorted({path.name for path in Path(folder).iterdir()} - own)


def forge(folder, edit):
    """Change the manifest's text, and give it the right checksum, as the docs define it."""
    path = Path(folder) / "manifest.json"
    text = re.sub(r"[0-9a-f]{64}", "0" * 64, edit(path.read_text()), count=1)
    path.write_text(text.replace("0" * 64, hashlib.sha256(text.encode()).hexdigest(), 1))


def flip(path, position, bit=0):
    data = bytearray(Path(path).read_bytes())
    data[position] ^= 1 << bit
    Path(path).write_bytes(data)
