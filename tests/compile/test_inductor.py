"""The default compiler, with which all-reduces and products of a few rows run in C++."""

import itertools
import os
import signal

import pytest
import torch
import torch.nn.functional as F
from tests.compile.test_models import pair
from tests.compile.test_modules import Block, assert_trains_alike, blocks, pytestmark  # noqa: F401
from tests.transformers.test_generating import PROMPT

import shardplug
from shardplug.errors import CollectiveError, FallbackWarning
from shardplug.testing import RankPool

SLOW = 600  # seconds; the first use of inductor compiles torch's headers


def counting_python_all_reduces(monkeypatch):
    calls, transport = [], shardplug.group_of().transport
    all_reduce = transport.all_reduce
    monkeypatch.setattr(transport, "all_reduce", lambda x: calls.append(all_reduce(x)))
    return calls


def residual(block, x):
    return x + block.down(block.up(block.norm(x)).tanh())


@torch.library.custom_op("compile_tests::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    if x.isnan().any():
        raise FloatingPointError("it got a NaN")
    return x / 2


halve.register_fake(torch.empty_like)


@pytest.mark.ranks(2, timeout=SLOW)
def test_dropout_and_a_softmax_over_the_split_dim():
    def forward(block, x):
        return x + block.down(F.dropout(block.up(block.norm(x)).softmax(-1)))

    assert_trains_alike(*blocks(forward, backend="inductor", fullgraph=True))


@pytest.mark.ranks(2, timeout=SLOW)
@torch.no_grad()
def test_an_error_of_an_op_in_python_keeps_its_class():
    dense, sharded = blocks(lambda block, x: halve(residual(block, x)), backend="inductor")
    x = torch.ones(3, 4).double()
    torch.testing.assert_close(sharded(x), dense(x))
    with pytest.raises(FloatingPointError, match="it got a NaN"):
        sharded(x * torch.nan)


@pytest.mark.ranks(2, timeout=SLOW)
def test_a_training_step_sums_without_python(monkeypatch):
    dense, sharded = blocks(residual, backend="inductor", fullgraph=True)
    assert_trains_alike(dense, sharded)
    calls, group = counting_python_all_reduces(monkeypatch), shardplug.group_of()
    with shardplug.count_collectives() as count:
        turn = group.position[0]
        sharded(torch.ones(3, 4).double().requires_grad_()).sum().backward()
    assert calls == [] and count.kinds["all_reduce"] >= 2
    assert group.position[0] - turn == count.calls + count.checks


@pytest.mark.ranks(2, timeout=SLOW)
def test_decoding_gives_the_dense_logits(monkeypatch):
    model, dense = (each.float() for each in pair("llama", backend="inductor"))
    mask = torch.ones_like(PROMPT)
    mask[1, :2] = 0
    options = {"output_logits": True, "return_dict_in_generate": True, "attention_mask": mask}
    options |= {"cache_implementation": "static", "max_new_tokens": 6}
    found, expected = (each.generate(PROMPT, **options) for each in (model, dense))
    assert found.sequences.tolist() == expected.sequences.tolist()
    logits = [shardplug.full_tensor(x) for x in found.logits]
    torch.testing.assert_close(logits, list(expected.logits), rtol=1e-4, atol=1e-4)
    calls, counts = counting_python_all_reduces(monkeypatch), []
    for tokens in (2, 6):
        model.generate(PROMPT, **options | {"max_new_tokens": tokens})
        counts.append(len(calls))
    assert counts[1] == 2 * counts[0]  # only the prompts'


def compiled_block():
    """The graph of an earlier test, which inductor's cache has."""
    shardplug.group_of().spot_checks = None  # or a check would be the first to wait
    sharded = blocks(residual, backend="inductor", fullgraph=True)[1]
    x = torch.ones(3, 4).double().requires_grad_()
    sharded(x).sum().backward()
    return sharded, x


def peer_fails_alone():
    sharded, x = compiled_block()
    loss, group = sharded(x).sum(), shardplug.group_of()
    if group.rank:
        group.report_error(ValueError("a bad batch"))
        return
    with pytest.raises(CollectiveError, match="rank 1 failed alone with ValueError: a bad batch"):
        loss.backward()
    with pytest.raises(CollectiveError, match="cannot be used any more"):
        sharded(x)


def peer_never_comes():
    sharded, x = compiled_block()
    if not shardplug.group_of().rank:
        os.environ["SHARDPLUG_TIMEOUT"] = "0.5"
        with pytest.raises(CollectiveError, match=r"timed out after 0.5 s .* waiting for rank 1"):
            sharded(x)


def interrupted():
    sharded, x = compiled_block()
    if not shardplug.group_of().rank:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 1)
        with pytest.raises(KeyboardInterrupt):
            sharded(x)


@pytest.mark.filterwarnings("ignore::shardplug.errors.WaitWarning")
@pytest.mark.parametrize("fault", [peer_fails_alone, peer_never_comes, interrupted])
def test_a_wait_in_compiled_code_ends_as_an_eager_one_does(fault):
    with RankPool(2, timeout=SLOW) as pool:
        pool.run(fault)


@pytest.mark.ranks(1, timeout=SLOW)
def test_the_product_of_a_few_rows():
    from shardplug_compile.native import kernels

    sizes = itertools.product([1, 2, 5, 16], [1, 7, 32, 100], [1, 3, 4, 41, 400])
    for (rows, width, height), dtype in itertools.product(sizes, [torch.float32, torch.bfloat16]):
        x, weight = torch.randn(rows, width).to(dtype), torch.randn(height, width).to(dtype)
        weight[0, -1] = torch.inf if rows == 2 else torch.nan if rows == 5 else 1
        expected = F.linear(x.double(), weight.double()).to(dtype)
        torch.testing.assert_close(kernels().linear(x, weight), expected, equal_nan=True)


@pytest.mark.ranks(1, timeout=SLOW)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_of_one_query(dtype):
    from shardplug_compile import backend, decoding
    from shardplug_compile.rehearsal import rehearse

    def repeated(x):
        return x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)

    def attend(query, key, value, mask):
        overwritten = key.clone()
        copies = [repeated(x) for x in (overwritten, value)]
        overwritten.zero_()
        return (
            F.scaled_dot_product_attention(query, *copies, mask),
            F.scaled_dot_product_attention(query, repeated(key), repeated(value), scale=0.7),
            F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True),
        )

    width = 37  # some whole vectors, and a rest
    query, (key, value) = torch.randn(2, 6, 1, width), torch.randn(2, 2, 3, 5, width)
    mask = torch.rand(2, 1, 1, 5) > 0.3
    mask[0] = False  # torch gives zeros for a query that sees nothing
    given = [query.to(dtype), key.to(dtype), value.to(dtype), mask]
    recording = rehearse(attend, given)
    decoding.speed_up(recording.forward)
    assert "attention" not in backend.as_module(recording).code
    expected = [x.to(dtype) for x in attend(*(x.float() for x in given[:3]), mask)]
    found = backend.compile_recording(recording, given, {})(*given)
    torch.testing.assert_close(list(found), expected)


@pytest.mark.ranks(2, timeout=SLOW)
def test_if_inductor_fails_the_ops_run_as_recorded(monkeypatch):
    monkeypatch.setattr("shardplug_compile.backend.compile_recording", lambda *_: 1 / 0)
    model, dense = (each.float() for each in pair("llama", backend=None, fullgraph=False))
    options = {"cache_implementation": "static", "max_new_tokens": 5}
    with pytest.warns(FallbackWarning, match="the compiler failed: division by zero"):
        found = model.generate(PROMPT, **options)
    assert found.tolist() == dense.generate(PROMPT, **options).tolist()
