"""Ops on shards make the host wait for an accelerator only where dense torch does."""

import math
import os
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from tests.devices.hardware import DEVICE, ENV

import shardplug
from shardplug import rules
from shardplug.testing import assert_equals_dense, sample_specs, sim

pytestmark = [
    pytest.mark.ranks(2, device="sim", cpu_backend=False, env=ENV, timeout=900),
    pytest.mark.skipif(DEVICE != "sim", reason="these rely on the simulation's list of waits"),
]

IDS, OFFSETS, ROWS = [4, 0, 2, 2, 1, 4, 2, 3], [0, 0, 2, 4, 7, 8], [3, 0, 4]


def chunks(dim):
    return shardplug.ChunkShardingSpec(dim, [0, 1])


def written(x, key, value):
    x = x * 1
    x[key] = value
    return x


def pooled(mode, **options):
    return lambda x, i: F.embedding_bag(i(IDS), x, i(OFFSETS), mode=mode, **options)


# These take other paths on an accelerator. `x` is 5 x 3, and `i` gives indices on the device.
CALLS = {
    "embedding": lambda x, i: F.embedding(i(IDS).view(2, 4), x, padding_idx=2),
    "by frequency": lambda x, i: F.embedding(i(IDS), x, scale_grad_by_freq=True),
    "integers": lambda x, i: x.sum() * F.embedding(i(IDS), x.long() + 2**40).remainder(7),
    "sum": pooled("sum", include_last_offset=True),
    "mean": pooled("mean", padding_idx=2),
    "max": lambda x, i: pooled("max", padding_idx=1)(x.round(), i),
    "float16": lambda x, i: pooled("sum")(x.round().half(), i),
    "weighted": lambda x, i: F.embedding_bag(
        i(IDS).view(4, 2), x, mode="sum", per_sample_weights=x.flatten()[:8].view(4, 2)
    ),
    "beside infinity": lambda x, i: F.embedding_bag(
        i([1, 2, 4, 1]).view(2, 2), x.index_fill(0, i([0, 3]), math.inf), mode="sum"
    ),
    "cross_entropy": lambda x, i: F.cross_entropy(x.t(), i(ROWS), x[:, 0].detach().abs()),
    "one sample": lambda x, i: F.cross_entropy(x[:, 0], i([3])[0], x[:, 1].detach().abs()),
    "a number": lambda x, i: written(x, i(ROWS), 7),
    "rows": lambda x, i: written(x, i(ROWS), x[:3] * 2),
    "no first row": lambda x, i: written(x, i([-1, 1]), x[0] * 2),
    "one owner": lambda x, i: written(x, i([4]), x[0] * 2),
    "columns": lambda x, i: written(x, (slice(None), i([2, 0]).view(2, 1)), x[:, :2, None] * 2),
    "elements": lambda x, i: written(x, (i([0, 0, 3, 4]), i([-3, 1, 0, 2])), x[:4, 0] * 2),
    "a mask": lambda x, i: written(x, x > 0, 7),
    "a mask and a tensor": lambda x, i: written(x, x > 0, x.sum()),
    "accumulate": lambda x, i: x.index_put((i(IDS),), x[0], accumulate=True),
    "index_add": lambda x, i: x.index_add(0, i([0, 3, 0, 3, 4]), x.sin(), alpha=-2),
    "index_copy": lambda x, i: (x * 1).index_copy_(0, i(ROWS), source=x[:3].sin()),
    "index_fill": lambda x, i: x.index_fill(0, i([-2, 0]), 7),
    "index_reduce": lambda x, i: x.index_reduce(0, i([0, 3, 0, 3, 4]), x.sin(), "prod"),
    "without self": lambda x, i: x.index_reduce(0, i([1, 4]), x[:2], "mean", include_self=False),
    "masked_scatter": lambda x, i: x.masked_scatter(x > 0, x.sin().t()),
    "masked_select": lambda x, i: x.masked_select(x > 0),
    "by a mask": lambda x, i: x[x[:, 0] > 0],
    "nonzero": lambda x, i: x.sum() * x.relu().nonzero(),
    "counts": lambda x, i: x.repeat_interleave(i([2, 0, 1, 3, 0]), 0),
    "cumsum": lambda x, i: x.cumsum(0),
    "repeat_interleave": lambda x, i: x.repeat_interleave(2, 0),
    "nonzero_static": lambda x, i: x.sum() * x.relu().nonzero_static(size=12, fill_value=-2),
    "the fallback": lambda x, i: x[:1].expand(2, 3).unfold(1, 2, 1).sum() * x.unfold(0, 2, 1),
}


@pytest.mark.filterwarnings("ignore:index_reduce", "ignore::shardplug.errors.FallbackWarning")
@pytest.mark.parametrize("name", CALLS)
def test_values_and_gradients(name):
    made, counts = {}, []  # the dense call comes first

    def indices(values):
        if (key := tuple(values)) not in made:
            made[key] = torch.tensor(values, device="sim")
        return made[key]

    def call(x):
        with sim.record() as seen:
            out = CALLS[name](x, indices)
            torch.autograd.grad(out, x, torch.ones_like(out), retain_graph=True)
        counts.append(len(seen.waits))
        assert counts[-1] <= counts[0], seen.waits
        return out

    x = torch.randn(5, 3).to("sim").requires_grad_()
    CALLS[name](x, indices)
    specs = sample_specs(x.shape)
    cuts = [[spec] for way, spec in specs.items() if way.startswith(("dim 0", "dim 1, uneq"))]
    assert_equals_dense(call, x, specs=cuts)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, bad: F.embedding(bad, x),
        lambda x, bad: F.embedding_bag(bad.clamp(max=4), x, bad.flip(0)),
        lambda x, bad: F.cross_entropy(x.t()[:2], bad),
        lambda x, bad: x[bad],
        lambda x, bad: x.index_select(0, bad.int() - 1),
        lambda x, bad: x.index_add(0, bad, x[:2]),
        lambda x, bad: x.gather(0, bad[:, None]),
        lambda x, bad: x.masked_scatter(x > 0, bad.float()),
    ],
)
def test_a_bad_value_fails_an_assertion_on_the_device(call):
    x = shardplug.shard_tensor(torch.ones(5, 3, device="sim"), chunks(0))
    bad = torch.tensor([0, 5], device="sim")
    with sim.record() as seen:
        call(x, bad)
    assert seen.waits == []
    with pytest.raises(torch.AcceleratorError, match=r"out of range|offsets must|source <"):
        torch.accelerator.synchronize()


def test_an_id_that_one_rank_has_fails_there():
    ids = shardplug.shard_tensor(torch.tensor([0, 5], device="sim"), chunks(0))
    F.embedding(ids, shardplug.shard_tensor(torch.ones(5, 3, device="sim"), chunks(0)))
    if torch.distributed.get_rank() == 1:
        with pytest.raises(torch.AcceleratorError, match=r"embedding: .* from 0 to 4"):
            torch.accelerator.synchronize()


def extra_waits(sample):
    """The places where some cuts of an OpInfo sample wait, if that is more often than dense."""

    def waits(specs):
        cuts = iter(specs)

        def place(x):
            moved, spec = x.detach().to("sim"), next(cuts)
            moved = shardplug.shard_tensor(moved, spec, src_rank=None) if spec else moved
            return moved.requires_grad_(x.requires_grad).clone()

        inputs = rules.map_tensors(place, sample.inputs)
        with sim.record() as seen:
            ends = [x for x in rules.tensors_in(sample.call(*inputs)) if x.requires_grad]
            if sample.gauge:
                torch.autograd.backward(ends, list(map(torch.ones_like, ends)))
        return seen.waits

    def cut(x, dim):
        return chunks(dim) if x.ndim else None

    first, *others = sample.tensors
    try:
        dense = waits([None] * len(sample.tensors))
    except (RuntimeError, TypeError):  # such as an op that only the CPU has
        return
    for specs in (
        [cut(first, 0), *[None] * len(others)],
        [cut(x, -1) for x in sample.tensors],
        [None, *(cut(x, 0) for x in others)],
    ):
        if any(specs) and len(found := waits(specs)) > len(dense):
            yield from (wait.place for wait in found)


# All of OpInfo takes minutes. The default is the ops that read indices, masks or targets.
SWEPT = os.environ.get(
    "WAITS_OF",
    r"index|scatter|gather|put|take|item|embedding|loss|entropy|masked_|nonzero|where|repeat"
    r"|^a?(arg)?(max|min)\b|topk|sort|^cum|unpool|unfold$",
)
# docs/gpus.md explains these.
EXCEPTIONS = re.compile(
    r"(linalg\.)?(cholesky(_inverse)?|eig|eigh|eigvalsh?|svd|svdvals|pinv|pinverse|lstsq|cond)\b"
    r"|linalg\.matrix_(rank|power)|norm\.nuc|nn\.functional\.ctc_loss"
    r"|(masked\.)?(cum)?prod|index_fill|repeat_interleave"
)


def test_a_sweep_of_opinfo():
    from tests.opinfo import entries

    found, count = {}, 0
    with warnings.catch_warnings(action="ignore"):
        # `resize_` refuses shards.
        for name in filter(re.compile(SWEPT).search, sorted({*entries.names()} - {"resize_"})):
            if not isinstance(samples := entries.choose(name, 2, 0), str):
                count += 1
                if places := {place for x in samples[:2] for place in extra_waits(x)}:
                    found[name] = places
    assert count
    assert {name: places for name, places in found.items() if not EXCEPTIONS.match(name)} == {}
    if "WAITS_OF" not in os.environ:
        assert "cumprod" in found  # so the sweep can fail
