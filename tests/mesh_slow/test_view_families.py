"""Views, joins, indexing and random ops equal dense torch on the layouts of a 2 x 2 mesh."""

import functools

import pytest
import torch
import torch.nn.functional as F
from tests.ops.test_indexing import KEYS
from tests.ops.test_random import DRAWS, DROPOUTS, and_the_next_number
from tests.ops.test_views import OTHERS, VIEWS

from shardplug.testing import assert_equals_dense

pytestmark = pytest.mark.ranks(4)
on_mesh = functools.partial(assert_equals_dense, mesh=(2, 2), limit=8)

REARRANGED = {
    "cat": lambda a, b: (torch.cat([a, b, a]), torch.cat([torch.tensor([]), a, b[:, 1:]], 1)),
    "stack": lambda a, b: torch.stack([a, b], 1),
    "repeat": lambda a, b: (a.repeat(2, 1, 3), b.repeat(0, 1)),
    "interleave": lambda a, b: (a.repeat_interleave(2), b.repeat_interleave(torch.arange(3), 0)),
    "flip and roll": lambda a, b: (a.rot90(), b.roll((1, -2, 3), (0, 1, 1)), b.roll(5)),
    "pad": lambda a, b: (F.pad(a, (2, -1, -1, 1), value=3), F.pad(b, (1, 2), mode="reflect")),
    "triangles": lambda a, b: (a.tril(), (b * 1).triu_(1), a.diag_embed(1)),
    "select by mask": lambda a, b: (a.masked_select(b > 0), (a > 0).nonzero(), a[b > 0]),
    "write by mask": lambda a, b: a.masked_scatter(b > 0, b),
}
# Each takes a tensor, an index that is shorter on both dims, and values of that shape.
INDEXED = {
    "read": lambda x, i, v: (x[i], x[:, i], x[i, i[0]], (x > 0)[i], x.index_select(1, i[0])),
    "put": lambda x, i, v: x.index_put((i, i.flip(0)), v, accumulate=True),
    "gather": lambda x, i, v: (x.gather(0, i), x.gather(1, i), x.take(i * 3)),
    "scatter": lambda x, i, v: (x.scatter_add(0, i, v), (x * 1).scatter_(1, i, 2.0)),
    "reduce": lambda x, i, v: x.scatter_reduce(1, i, v, "amax"),
    "index_add": lambda x, i, v: (x * 1).index_add_(0, i[:, 0], F.pad(v, (0, 1))),
    "index_fill": lambda x, i, v: x.index_fill(1, i[0], v[0, 0]),
    "counts": lambda x, i, v: (F.one_hot(i), i.flatten().bincount(v.detach().flatten())),
}


@pytest.mark.parametrize("name", [*VIEWS, *OTHERS])
def test_views_and_writes_through_them(name):
    def read_and_write(x):
        base = x * 1
        if name in VIEWS:
            VIEWS[name](base).mul_(0 if name == "dtype" else 3)
        return (VIEWS | OTHERS)[name](x), base

    on_mesh(read_and_write, torch.randn(3, 4, 6), aliases=True)


@pytest.mark.parametrize("name", REARRANGED)
def test_joining_rearranging_and_masking(name):
    on_mesh(REARRANGED[name], torch.randn(3, 4), torch.randn(3, 4))


@pytest.mark.parametrize("name", KEYS)
def test_reads_and_writes_by_key(name):
    key, dense = KEYS[name], torch.randn(4, 5, 4)

    def read_and_write(x, value):
        written = x * 1
        written[key] = value
        return x[key], written

    on_mesh(read_and_write, dense, torch.randn_like(dense[key]))


@pytest.mark.parametrize("name", INDEXED)
def test_sharded_indices(name):
    index = torch.tensor([[3, 0, 3, 1], [2, 2, 0, 1], [1, 3, 0, 0]])
    on_mesh(INDEXED[name], torch.randn(4, 5), index, torch.randn(3, 4))


@pytest.mark.parametrize("draw", [*DRAWS.values(), *DROPOUTS])
def test_random_values(draw):
    on_mesh(and_the_next_number(draw), torch.randn(3, 4, 5), gradients=draw in DROPOUTS)
