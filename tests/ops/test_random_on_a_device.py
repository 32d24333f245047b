"""On an accelerator, a rank draws only its own part of a counter-based stream."""

import math
import shutil
import subprocess
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from tests.mesh import meshes
from torch import distributions, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import shardplug
from shardplug import ChunkShardingSpec, ShardingPlan, full_tensor, rules
from shardplug.testing import sample_specs, sim
from shardplug_creation import philox

on_a_device = pytest.mark.ranks(3, device="sim")

# Counter, key and result, from the file kat_vectors of Random123.
KNOWN_ANSWERS = [
    "00000000 00000000 00000000 00000000 00000000 00000000 6627e8d5 e169c58d bc57ac4c 9b00dbd8",
    "ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 408f276d 41c83b0e a20bc7c6 6d5451fd",
    "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1",
]


@pytest.mark.parametrize("line", KNOWN_ANSWERS)
def test_philox_gives_the_published_values(line):
    numbers = torch.tensor([int(word, 16) for word in line.split()])
    low, high, _, *expected = numbers.int().view(torch.int64)
    assert philox._in_torch_ops(numbers[4:6], low, high).tolist() == expected


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_the_cuda_kernels_source_gives_the_same_words(tmp_path):
    assert philox._cuda_kernel().kernel_name == "shardplug_philox"
    key, row, start = [0xA4093822, 0x299F31D0], 2**62 + 5, 2**33 - 3
    call = f"shardplug_philox<long long>({start} + i, {row}, {key[0]}, {key[1]})"
    main = f'int main() {{ for (int i = 0; i < 6; i++) __builtin_printf("%lld ", {call}); }}'
    (tmp_path / "main.cpp").write_text(philox.CUDA_SOURCE + main)
    subprocess.run(["c++", "main.cpp"], cwd=tmp_path, check=True)
    printed = subprocess.check_output(tmp_path / "a.out").split()
    expected = philox.words(torch.tensor(key), torch.tensor(row), start, start + 6)
    assert list(map(int, printed)) == expected.tolist()


def ones(device, *shape, dim=0, dtype=None):
    spec = ChunkShardingSpec(dim, shardplug.group_of().ranks)
    return shardplug.reshard(torch.ones(shape, dtype=dtype, device=device), spec)


def drawn(draw, x, seed=5):
    """The values, and the next number from the device's generator."""
    torch.manual_seed(seed)
    return full_tensor(draw(x)).cpu(), torch.rand((), device=x.device).item()


def assert_same(one, other):
    # The CPU under the simulation rounds differently in a kernel's vector and scalar loops.
    torch.testing.assert_close(one, other)


DRAWS = {
    "uniform_": lambda x: x.clone().uniform_(-1, 2),
    "doubles": lambda x: torch.randn_like(x, dtype=torch.float64),
    "complex": lambda x: torch.randn_like(x, dtype=torch.complex64),
    "integers": lambda x: torch.randint_like(x, 3, 9),
    "transposed": lambda x: F.dropout(x.mT, 0.3),
    "channels": lambda x: F.dropout1d(x, 0.5),
}


@on_a_device
@pytest.mark.parametrize("name", DRAWS)
def test_values_do_not_depend_on_the_layout(name, device):
    x = torch.ones(3, 4, 7, device=device)
    alone = shardplug.reshard(x, ChunkShardingSpec(0, [0]))
    expected = drawn(DRAWS[name], alone)
    specs = list(sample_specs(x.shape).values())
    for spec in specs[list(DRAWS).index(name) :: len(DRAWS)]:
        assert_same(drawn(DRAWS[name], shardplug.reshard(x, spec)), expected)


@pytest.mark.ranks(4, device="sim")
def test_a_mesh_gives_the_values_of_one_rank(device):
    x = torch.ones(3, 4, 7, device=device)
    torch.manual_seed(5)
    expected = rules.random_like(x, torch.Tensor.uniform_).cpu()
    for dims, kind in [((0, 2), "uneven"), ((2, 2), "strided"), ((1, None), "empty")]:
        assert torch.equal(drawn(torch.rand_like, meshes.cut(x, dims, kind))[0], expected)


@on_a_device
def test_a_rank_draws_only_its_part_and_does_not_wait(device):
    shape = 4, 2**16
    spec = ChunkShardingSpec(1, [0] * 13 + [1] * 3)  # and rank 2 has nothing
    x = shardplug.reshard(torch.ones(shape, device=device), spec)
    with sim.record() as seen, mock.patch.object(philox, "words", wraps=philox.words) as words:
        nn.init.normal_(x)
    count = sum(rows.numel() * (b - a) * 2 for _, rows, a, b in (c.args for c in words.mock_calls))
    assert count == x.local_tensor().numel()
    assert seen.largest <= max(x.local_tensor().nbytes, 16)
    assert (seen.waits, seen.collectives) == ([], [])
    # Rank 0 took several steps, which must join up.
    torch.manual_seed(1)
    whole = full_tensor(torch.rand_like(x))
    torch.manual_seed(1)
    assert torch.equal(whole, full_tensor(torch.rand_like(ones(device, *shape))))


@on_a_device
def test_no_random_op_waits_or_communicates(device):
    x = ones(device, 3, 2, 4, 4) / 2
    with sim.record() as seen:
        F.alpha_dropout(x, 0.5, True), F.rrelu(x, training=True), torch.native_dropout(x, 0.5, True)
        F.dropout2d(x), torch.bernoulli(x), torch.normal(x, x), nn.init.kaiming_uniform_(x)
        F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
    assert (seen.waits, seen.collectives) == ([], [])


COUNT = 3 * 2**13
LAWS = {
    "uniform_": (lambda x: x.uniform_(-1, 2), distributions.Uniform(-1, 2)),
    "normal_": (lambda x: x.normal_(1, std=2), distributions.Normal(1, 2)),
    "doubles": (lambda x: x.double().normal_(), distributions.Normal(0, 1)),
    "complex": (lambda x: x.cfloat().normal_(1).imag, distributions.Normal(1, 0.5**0.5)),
    "log_normal_": (lambda x: x.log_normal_(), distributions.LogNormal(1, 2)),
    "exponential_": (lambda x: x.exponential_(3), distributions.Exponential(3)),
    "cauchy_": (lambda x: x.cauchy_(1, 2), distributions.Cauchy(1, 2)),
    "rrelu": (lambda x: -F.rrelu(-x, 0.1, 0.4, True), distributions.Uniform(0.1, 0.4)),
    "two steps": (lambda x: rules.random_like(x, lambda y: y.uniform_().mul_(2)), None),
}


@on_a_device
@pytest.mark.parametrize("name", LAWS)
def test_continuous_distributions(name, device):
    """Kolmogorov and Smirnov's test, and one of independence, at about the 0.1% level."""
    draw, law = LAWS[name]
    values = drawn(draw, ones(device, 96, COUNT // 96))[0].double()
    ranks = (law or distributions.Uniform(0, 2)).cdf(values)
    gap = (ranks.flatten().sort().values - torch.arange(COUNT) / COUNT).abs().max()
    assert gap * math.sqrt(COUNT) < 1.95
    for dim, shift in [(0, 1), (0, 32), (1, 1), (1, 2), (1, 4)]:
        correlation = 12 * ((ranks - 0.5) * (ranks.roll(shift, dim) - 0.5)).mean()
        assert correlation.abs() * math.sqrt(COUNT) < 4


CHANCES = {
    "bernoulli_": (lambda x: x.bool().bernoulli_(0.2), {0: 0.8, 1: 0.2}),
    "never or always": (lambda x: x.bernoulli(0.0) + x.bernoulli(1.0), {1: 1}),
    "probabilities": (lambda x: torch.bernoulli(x / 4), {0: 0.75, 1: 0.25}),
    "geometric_": (lambda x: x.long().geometric_(0.5).clamp(max=3), {1: 0.5, 2: 0.25, 3: 0.25}),
    "from and to": (lambda x: x.char().random_(-1, to=2), dict.fromkeys([-1, 0, 1], 1 / 3)),
    "bools": (lambda x: x.bool().random_(), {0: 0.5, 1: 0.5}),
    "63 bits": (lambda x: x.long().random_() >> 62, {0: 0.5, 1: 0.5}),
    "64 bits": (lambda x: x.long().random_(-(2**63), None) >> 63, {-1: 0.5, 0: 0.5}),
    "dropout": (lambda x: F.dropout(x.bfloat16(), 0.75, inplace=True), {0: 0.75, 4: 0.25}),
    "native_dropout": (lambda x: sum(torch.native_dropout(x, 0.75, True)), {0: 0.75, 5: 0.25}),
}


@on_a_device
@pytest.mark.parametrize("name", CHANCES)
def test_discrete_distributions(name, device):
    draw, chances = CHANCES[name]
    values = drawn(draw, ones(device, COUNT))[0].double()
    assert set(values.unique().tolist()) == set(chances)
    for value, p in chances.items():
        assert abs((values == value).sum() - p * COUNT) <= 4 * math.sqrt(p * (1 - p) * COUNT)


@on_a_device
def test_rounding_never_reaches_the_upper_bound(device):
    values = drawn(torch.rand_like, ones(device, COUNT, dtype=torch.bfloat16))[0]
    assert values.max() == 1 - 2**-8
    assert abs(values.double().mean() - 0.5) < 0.01


@on_a_device
def test_bad_arguments_raise_on_every_rank(device):
    x = ones(device, 2)  # rank 2 has nothing
    for call in (lambda: x.uniform_(1, 0), lambda: x.normal_(0, -1), lambda: x.long().normal_()):
        with pytest.raises(RuntimeError):
            call()
    with pytest.raises(RuntimeError, match="device"):
        x.uniform_(generator=torch.Generator())
    assert x.tolist() == [1, 1]


@on_a_device
def test_seeds_and_saved_states(device):
    x, module = ones(device, 6, 5), torch.get_device_module(device)
    first, host = drawn(torch.rand_like, x)[0], torch.get_rng_state()
    state = module.get_rng_state()
    second = full_tensor(torch.rand_like(x)).cpu()
    module.set_rng_state(state)
    assert torch.equal(full_tensor(torch.rand_like(x)).cpu(), second)
    assert torch.equal(host, torch.get_rng_state())
    assert (first != second).all()
    assert (first != drawn(torch.rand_like, x, seed=6)[0]).all()


@on_a_device
def test_factories_and_meta_modules(device):
    def made(dim, ranks):
        spec = ChunkShardingSpec(dim, [f"rank:{rank}/{device}" for rank in ranks])
        torch.manual_seed(torch.distributed.get_rank())
        layer = nn.Linear(7, 5, bias=False, device="meta")
        shardplug.shard_module(layer, ShardingPlan({"weight": spec}))
        return [full_tensor(x).detach().cpu() for x in (layer.weight, shardplug.randn(spec, 5, 7))]

    weight, normal = made(0, [0])
    assert_same(made(1, [2, 0, 1]), [weight, normal])
    assert weight.unique().numel() == normal.unique().numel() == 35
    assert weight.abs().max() <= 7**-0.5


def attend(x, p=0.5, **options):
    """With equal scores and these values, the result is the mask over the number of keys."""
    eye = torch.eye(x.shape[-1], device=x.device).expand(x.shape)
    values = shardplug.reshard(eye, shardplug.layout_of(x))
    return F.scaled_dot_product_attention(x * 0, x * 0, values, dropout_p=p, **options)


@on_a_device
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_masks(reentrant, device):
    def block(x):
        return F.dropout(F.scaled_dot_product_attention(x, x, x, dropout_p=0.5), 0.5).square()

    def gradient(run):
        def draw(x):
            run(x := x.detach().requires_grad_()).sum().backward()
            return x.grad

        return drawn(draw, ones(device, 2, 3, 4, 4, dim=1))

    assert_same(gradient(lambda x: checkpoint(block, x, use_reentrant=reentrant)), gradient(block))


@on_a_device
def test_each_replay_of_a_graph_draws_anew(device):
    x = ones(device, 3, 2, 8, 8)
    with sim.capture() as graph:
        results = F.dropout(x), attend(x)
    before = [full_tensor(each).cpu() for each in results]
    graph.replay()
    assert not any(map(torch.equal, before, (full_tensor(each).cpu() for each in results)))


@on_a_device
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_attention_dropout_is_one_kernel_call_with_independent_masks(dim, device):
    x = ones(device, 3, 3, 24, 24, dim=dim)
    with torch.profiler.profile(acc_events=True) as profile:
        out, after = drawn(attend, x)
    assert [e.name for e in profile.events()].count("aten::scaled_dot_product_attention") == 1
    assert_same(out.unique(), torch.tensor([0, 2 / 24]))
    parts = (out > 0).double().mul(2).sub(1).movedim(dim, 0).reshape(3, -1)
    assert parts.mean(1).abs().max() < 0.1
    assert (parts @ parts.T / parts.shape[1] - torch.eye(3)).abs().max() < 0.1
    assert not torch.equal(out, full_tensor(attend(x)).cpu())
    # The masks belong to the parts and not to the ranks. The generator's step belongs to neither.
    assert_same(
        drawn(attend, shardplug.reshard(x, ChunkShardingSpec(dim, [2, 0, 1]))), (out, after)
    )
    assert drawn(attend, shardplug.reshard(x, ChunkShardingSpec(0, [1])))[1] == after


@pytest.mark.ranks(4, device="sim")
def test_replicas_get_one_attention_mask(device):
    out = attend(meshes.cut(torch.ones(2, 3, 8, 8, device=device), (1, None)), is_causal=True)
    assert len(set(meshes.axes()[1].exchange(shardplug.checksum(out.local_tensor().cpu())))) == 1


@on_a_device
def test_the_math_backend_makes_attention_dropout_independent_of_the_layout(device):
    with sdpa_kernel(SDPBackend.MATH):
        assert_same(*(drawn(attend, ones(device, 3, 3, 4, 4, dim=dim)) for dim in (0, 1)))


@on_a_device
@pytest.mark.parametrize("fused", [False, True])
def test_context_parallelism_repeats_the_mask_in_backward(fused, device):
    class Attention(nn.Module):
        def forward(self, x):
            return F.scaled_dot_product_attention(x * 0, x * 0, x, dropout_p=0.5)

    x = torch.eye(6, device=device)[None].requires_grad_()
    try:
        with sdpa_kernel([SDPBackend.MATH] + [SDPBackend.FLASH_ATTENTION] * fused):
            out = shardplug.parallelize(Attention(), context=3)(x)
        out.sum().backward()
    finally:
        shardplug.unregister_plugin("context")
    assert_same(x.grad[..., 0].cpu(), full_tensor(out).detach().sum(1).cpu())


@on_a_device
def test_verify_raises_no_false_alarm(device):
    x = ones(device, 3, 2, 4, 4).requires_grad_()
    with shardplug.verify() as report:
        F.dropout(F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)).sum().backward()
    assert len(report.skipped) == 2
