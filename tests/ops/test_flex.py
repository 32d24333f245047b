"""`flex_attention` on shards. Even an eager call compiles, so these tests are among the slow."""

import functools
import types
from unittest import mock

import pytest
import torch
from tests.sharding.helpers import chunks
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

import shardplug
from shardplug import full_tensor, layout_of
from shardplug.errors import UnsupportedOpError
from shardplug.testing import assert_equals_dense, assert_raises_like_dense

pytestmark = [
    pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile"),
    pytest.mark.filterwarnings("ignore:return_lse is deprecated"),
    pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:torch"),
]
BATCH, HEADS = range(2)


def operands(batch=3, heads=6, groups=None, key_batch=None, tokens=8):
    key_shape = key_batch or batch, groups or heads, tokens, 16
    return torch.randn(batch, heads, tokens, 16), torch.randn(key_shape), torch.randn(key_shape)


def cut(tensors, dim):
    return [shardplug.reshard(x, chunks(dim)) for x in tensors]


def untraced():
    """Torch's own switch for debugging, which makes a call quick enough for sweeps of layouts."""
    return mock.patch.object(flex, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)


def with_backward():
    """Torch refuses backward on the CPU, since only its unfused code can do it there."""
    return mock.patch.object(flex, "_validate_device", lambda *_: None)


def by_place(score, b, h, q, kv):
    return score + (h + 1) * (kv - q) / 8 + (b * kv) % 3


def window(b, h, q, kv):
    return (q >= kv) & (q - kv <= b + 2 * h)


def blocks(batch, heads, mod=window, tokens=8, size=2):
    return create_block_mask(mod, batch, heads, tokens, tokens, "cpu", BLOCK_SIZE=size)


CALLS = {
    "no functions": ({}, dict),
    "scores": ({}, lambda: {"score_mod": by_place, "scale": 0.5}),
    "a mask for each": ({}, lambda: {"block_mask": blocks(3, 6)}),
    "a mask for all": ({}, lambda: {"block_mask": blocks(None, None)}),
    "groups": ({"groups": 2}, lambda: {"score_mod": by_place, "enable_gqa": True}),
    "one group": ({"groups": 1}, lambda: {"block_mask": blocks(1, 6), "enable_gqa": True}),
    "shared keys": ({"key_batch": 1}, lambda: {"block_mask": blocks(3, 1)}),
    "lse": ({}, lambda: {"score_mod": by_place, "return_lse": True}),
    "aux": ({}, lambda: {"block_mask": blocks(3, 6), "return_aux": AuxRequest(lse=True)}),
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", CALLS)
def test_every_layout(name):
    sizes, options = CALLS[name]
    with untraced():
        call = functools.partial(flex_attention, **options())
        assert_equals_dense(call, *operands(**sizes), gradients=False, limit=12)


@pytest.mark.ranks(4)
def test_on_a_mesh():
    mask = blocks(3, 6)

    def call(query, key, value, bias):
        def biased(score, b, h, q, kv):
            return by_place(score, b, h, q, kv) + bias[b, h, kv]

        return flex_attention(query, key, value, biased, mask, None, True, True)

    inputs = *operands(groups=3), torch.randn(3, 6, 8)
    with untraced():
        assert_equals_dense(call, *inputs, gradients=False, mesh=(2, 2), limit=16)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("dim", [BATCH, HEADS])
def test_nothing_moves_and_each_rank_has_its_own_blocks(dim):
    dense, mask, bias = operands(groups=3), blocks(3, 6), torch.randn(3, 6, 8, 8)
    *sharded, own_bias = cut([*dense, bias], dim)
    with (
        untraced(),
        mock.patch.object(flex, "flex_attention_hop", wraps=flex.flex_attention_hop) as kernel,
        shardplug.count_collectives() as count,
    ):
        out = flex_attention(
            *sharded, lambda s, b, h, q, kv: s + own_bias[b, h, q, kv], mask, enable_gqa=True
        )
    assert count.calls == 0
    assert layout_of(out).bare is layout_of(sharded[0]).bare
    rows = [x for x in kernel.call_args.args[4] if isinstance(x, torch.Tensor)]
    expected = [x for x in mask.as_tuple() if isinstance(x, torch.Tensor)]
    torch.testing.assert_close(rows, [x.local_tensor() for x in cut(expected, dim)])


@pytest.mark.ranks(3)
def test_gradients_reach_captured_tensors():
    mask = blocks(2, 4)

    def call(query, key, value, slopes, table):
        holder = types.SimpleNamespace(slopes=slopes)

        def scored(score, b, h, q, kv):
            return score * holder.slopes.exp()[h] + table[b, (q - kv + h) % 5]

        options = {"enable_gqa": True, "return_lse": True}
        return flex_attention(query, key, value, scored, mask, **options)

    inputs = *operands(2, 4, 2), torch.randn(4), torch.randn(2, 5)
    specs = [  # two samples or groups leave one rank idle
        [chunks(HEADS, [2, 0])] * 3 + [chunks(0, [2, 0]), None],
        [chunks(BATCH, [1, 2])] * 3 + [None, chunks(0, [1, 2])],
        [None] * 3 + [chunks(0, [0, 1]), None],
    ]
    with with_backward():
        assert_equals_dense(call, *inputs, specs=specs)


@pytest.mark.ranks(3)
def test_under_activation_checkpointing():
    def call(query, key, value, slopes):
        return flex_attention(query.sin(), key, value, lambda s, b, h, q, kv: s * slopes[h])

    def checkpointed(*inputs):
        return (
            checkpoint(call, *inputs, use_reentrant=False)
            if layout_of(inputs[0])
            else call(*inputs)
        )

    with with_backward():
        specs = [[chunks(HEADS, [2, 0])] * 3 + [None]]
        assert_equals_dense(checkpointed, *operands(2, 4), torch.randn(4), specs=specs)


class Biases(torch.nn.Module):
    """Reaches its tensors through attributes, and uses many spellings of ops."""

    def __init__(self, table, limits):
        super().__init__()
        self.table, self.limits = table, limits

    def scored(self, score, b, h, q, kv, cap):
        near = ~((q - kv).abs() // 2 > self.limits[b]) | q.new_zeros((), dtype=torch.bool)
        score = cap * torch.tanh(score / cap) + (1 - 2.0**-h).to(score.device, score.dtype)
        score = score - 1 / (1 + (5 % (kv + 1)) + 7 // (q + 1) + (1 << h) + (3 & kv))
        score += self.table[h][0][kv] ** 2 * self.table.sum()
        return torch.where(near, score, torch.finfo(score.dtype).min)


@pytest.mark.ranks(3)
def test_a_recorded_function_does_what_the_users_does():
    def call(query, key, value, *captured):
        return flex_attention(query, key, value, functools.partial(Biases(*captured).scored, cap=3))

    inputs = *operands(), torch.randn(6, 1, 8) / 4, torch.arange(3)
    assert_equals_dense(
        call, *inputs, specs=[[chunks(HEADS)] * 3 + [chunks(0)] * 2], gradients=False
    )


@pytest.mark.ranks(3)
def test_a_mask_from_a_sharded_tensor():
    def call(query, key, value, documents):
        mask = blocks(3, None, lambda b, h, q, kv: documents[b, q] == documents[b, kv])
        return flex_attention(query, key, value, block_mask=mask), mask.to_dense()

    with untraced():
        assert_equals_dense(call, *operands(), torch.randint(3, (3, 8)), gradients=False, limit=12)


BAD_CALLS = {
    "groups without enable_gqa": ({"groups": 2}, dict),
    "groups that do not divide": ({"groups": 4}, lambda: {"enable_gqa": True}),
    "shared keys without a mask": ({"key_batch": 1}, dict),
    "a short mask": ({}, lambda: {"block_mask": blocks(3, 6, tokens=4)}),
    "a sliced mask": ({}, lambda: {"block_mask": blocks(3, 6)[:, :]}),
    "a function of too little": ({}, lambda: {"score_mod": lambda score: score}),
    "a branch on the head": ({}, lambda: {"score_mod": lambda s, b, h, q, kv: s if h else -s}),
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", BAD_CALLS)
def test_bad_calls_raise_on_every_rank(name):
    sizes, options = BAD_CALLS[name]
    with untraced():
        call = functools.partial(flex_attention, **options())
        assert_raises_like_dense(call, *operands(**sizes), limit=6)


@pytest.mark.ranks(3)
def test_a_hidden_backward_is_refused():
    slopes = torch.ones(6, requires_grad=True)

    def scored(score, b, h, q, kv):
        with torch.no_grad():
            shift = score.tanh()
        return score * slopes[h] + shift

    with pytest.raises(UnsupportedOpError, match="turns gradients off"):
        flex_attention(*cut(operands(), HEADS), scored)


@pytest.mark.ranks(3)
def test_the_callers_compiler_gets_each_ranks_kernel_once():
    graphs = []

    def backend(graph, inputs):
        graphs.append([node.name for node in graph.graph.nodes])
        return graph.forward

    def call(attend, slopes, *inputs):
        return attend(*inputs, lambda s, b, h, q, kv: s + slopes[h] * kv, mask)

    compiled, mask = torch.compile(flex_attention, backend=backend), blocks(3, 6)
    for _ in range(3):
        dense, slopes = operands(), torch.randn(6)
        out = call(compiled, *cut([slopes], 0), *cut(dense, HEADS))
        with untraced():
            torch.testing.assert_close(full_tensor(out), call(flex_attention, slopes, *dense))
    assert sum("flex_attention" in names for names in graphs) == 1


@pytest.mark.ranks(3)
def test_one_graph_serves_plain_tensors_and_refuses_shards():
    compiled = torch.compile(flex_attention, backend="eager", fullgraph=True)
    dense = operands()
    with untraced():
        expected = flex_attention(*dense, by_place)
    torch.testing.assert_close(compiled(*dense, by_place), expected)
    with pytest.raises(torch._dynamo.exc.Unsupported):
        compiled(*cut(dense, HEADS), by_place)


@pytest.mark.ranks(3)
def test_verify_agrees():
    dense, slopes = operands(), torch.randn(6)
    sharded, (slopes,) = cut(dense, HEADS), cut([slopes], 0)
    with untraced(), shardplug.verify() as report:
        flex_attention(*sharded, lambda s, b, h, q, kv: s + slopes[h] * kv, blocks(3, 6))
    assert (report.forward, report.skipped) == (1, {})
