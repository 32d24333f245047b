"""The ring attention plugin, installed by pip into a folder of its own."""

import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from tests.packaging.test_example import install
from torch.utils.checkpoint import checkpoint

import shardplug
from shardplug import ChunkShardingSpec, Layout, Split
from shardplug.testing import RankPool

attend = functools.partial(F.scaled_dot_product_attention, is_causal=True)
# The (size, owner) runs of 11 tokens: unequal, empty, out of order, and zigzag.
SPLITS = [
    [(2, 0), (6, 1), (3, 2)],
    [(4, 2), (7, 0)],
    [(11, 1)],
    [(2, 0), (2, 1), (3, 2), (2, 1), (2, 0)],
]


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(install("ring", tmp_path_factory.mktemp("site")))
        pool = RankPool(3, env={"SHARDPLUG_FALLBACK": "error"})
        yield pool
        pool.close()


def cut(x, runs=SPLITS[0]):
    layout = Layout(x.shape, -2, Split(runs, shardplug.group_of()))
    return shardplug.reshard(x, layout)


def served_by(*args, **kwargs):
    with shardplug.trace() as trace:
        out = F.scaled_dot_product_attention(*args, **kwargs)
    return trace.steps[0].plugin, shardplug.full_tensor(out)


def two_derivatives(out, inputs):
    first = torch.autograd.grad(out.sin().sum(), inputs, create_graph=True)
    return out, first, torch.autograd.grad(sum(x.square().sum() for x in first), inputs)


def test_values_and_two_derivatives(pool):
    def check():
        inputs = [torch.randn(2, 11, 4, dtype=torch.double, requires_grad=True) for _ in range(3)]
        q, k, v = inputs
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            expected = two_derivatives(attend(*inputs, scale=0.7), inputs)
        with mock.patch("shardplug_ring.TILE", 3):
            for runs in SPLITS:
                plugin, out = served_by(cut(q, runs), cut(k), v, is_causal=True, scale=0.7)
                assert plugin == "ring"
                torch.testing.assert_close(two_derivatives(out, inputs), expected)

    pool.run(check)


def test_inside_a_checkpoint_and_with_frozen_inputs(pool):
    def check():
        for frozen in ([], [0], [1, 2]):
            inputs = [torch.randn(11, 4, requires_grad=at not in frozen) for at in range(3)]
            trained = [x for x in inputs if x.requires_grad]
            expected = torch.autograd.grad(attend(*inputs).square().sum(), trained)
            for runs in SPLITS:
                out = checkpoint(attend, *(cut(x, runs) for x in inputs), use_reentrant=False)
                found = torch.autograd.grad(out.square().sum(), trained)
                torch.testing.assert_close(found, expected)

    pool.run(check)


def test_half_precision_does_not_overflow(pool):
    def check():
        for dtype in (torch.float16, torch.bfloat16):
            inputs = [(200 * torch.randn(2, 11, 8)).to(dtype) for _ in range(3)]
            plugin, out = served_by(*map(cut, inputs), is_causal=True)
            assert plugin == "ring"
            torch.testing.assert_close(out, attend(*(x.double() for x in inputs)).to(dtype))

    pool.run(check)


def test_it_declines_what_it_does_not_serve(pool):
    def check():
        x, mask = torch.randn(2, 11, 4), torch.rand(11, 11) < 0.8
        heads = shardplug.shard_tensor(x, ChunkShardingSpec(0, [0, 1, 2]))
        for query, key, options in [
            (cut(x), x, {}),
            (cut(x), x, {"attn_mask": mask}),
            (cut(x), x[:, :5], {"is_causal": True}),
            (cut(x), x[:1], {"is_causal": True, "enable_gqa": True}),
            (heads, x, {"is_causal": True}),
        ]:
            plugin, out = served_by(query, key, key, **options)
            assert plugin == "ops"
            torch.testing.assert_close(out, F.scaled_dot_product_attention(x, key, key, **options))
        assert served_by(cut(x), x, x, dropout_p=0.5, is_causal=True)[0] == "ops"
        with torch.autocast("cpu"):
            assert served_by(cut(x), x, x, is_causal=True)[0] == "ops"

    pool.run(check)


def test_each_send_overlaps_a_blocks_work_in_both_passes(pool):
    def check():
        import shardplug_ring

        group, events = shardplug.group_of(), []
        start, work = group.transport.start_collective, shardplug_ring._attend

        def starting(*args):
            wait = start(*args)
            events.append("start")
            return lambda: (events.append("wait"), wait())

        def working(*args, **kwargs):  # the backward pass calls it again, to recompute
            events.append("work")
            return work(*args, **kwargs)

        zigzag = [(2, owner) for owner in (0, 1, 2, 2, 1, 0)]
        inputs = [cut(torch.randn(12, 4), zigzag).requires_grad_() for _ in range(3)]
        with (
            mock.patch.object(group.transport, "start_collective", starting),
            mock.patch.object(shardplug_ring, "_attend", working),
            shardplug.count_collectives() as count,
        ):
            out = attend(*inputs).local_tensor()
            assert events == ["start", "work", "wait"] * 2 + ["work"]
            events.clear()
            out.sum().backward()
            assert events == ["work"] + ["start", "work", "wait"] * 2
        block = 2 * 4 * 4 * 4  # the bytes of a rank's keys and values
        assert (count.kinds, count.bytes) == ({"all_to_all": 4}, 4 * block)

    pool.run(check)
