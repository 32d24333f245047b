"""auto_plan with example inputs, on modules that no sharder knows."""

import copy

import pytest
import torch
import torch.nn.functional as F
from tests.sharding.helpers import assert_close, assert_same_gradients
from torch import Tensor, nn

import shardplug
from shardplug import auto_plan, rules
from shardplug.errors import PlanError
from shardplug.testing import assert_collectives

X = torch.linspace(-1, 1, 2 * 5 * 8).view(2, 5, 8)


class Bare(nn.Module):
    """Parameters of these shapes, and a function of the input and of them."""

    def __init__(self, function, *shapes):
        super().__init__()
        self.function = function
        self.w = nn.ParameterList(torch.randn(shape) / 3 for shape in shapes)

    def forward(self, x):
        return x + self.function(x, *self.w)


def by_matmul(x, down, up):
    return (x @ up).relu() @ down.T


def by_einsum(x, qkv, out):
    q, k, v = (torch.einsum("bte,ehd->bhtd", x, each) for each in qkv)
    return torch.einsum("bhtd,hde->bte", (q @ k.mT).softmax(-1) @ v, out)


def by_convolution(x, first, scale, depthwise, last):
    x = F.group_norm(F.conv1d(x.mT, first, padding=1), 5, scale)
    return F.conv1d(F.conv1d(F.silu(x), depthwise, padding=1, groups=10), last).mT


def by_halves(x, fused, down):
    return F.linear(F.glu(F.linear(x, fused.float())), 2 * down)


def cut_dims(plan, model):
    shapes = {path: x.shape for path, x in model.named_parameters()}
    return {
        path: next(d for d, n in enumerate(shapes[path]) if spec.shards[0].shard_sizes[d] != n)
        for path, spec in plan.plan.items()
    }


def assert_trains_alike(dense, plan, all_reduce=None):
    model = shardplug.shard_module(copy.deepcopy(dense), plan)
    if all_reduce is not None:
        with assert_collectives(all_reduce=all_reduce):
            model(X)
    found, expected = model(X), dense(X)
    assert_close(found, expected)
    for y in (found, expected):
        y.sin().sum().backward()
    assert_same_gradients(model, dense)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize(
    ("function", "shapes", "dims"),
    [
        (by_matmul, [(8, 14), (8, 14)], [1, 1]),
        (by_einsum, [(3, 8, 7, 2), (7, 2, 8)], [2, 0]),
        (by_convolution, [(10, 8, 3), (10,), (10, 1, 3), (8, 10, 1)], [0, 0, 0, 1]),
        (by_halves, [(28, 8), (8, 14)], [0, 1]),
    ],
)
def test_parameters_that_are_used_directly(function, shapes, dims):
    dense = Bare(function, *shapes)
    plan = auto_plan(dense, example_inputs=X)
    assert list(cut_dims(plan, dense).values()) == dims
    assert_trains_alike(dense, plan, all_reduce=1)


@pytest.mark.ranks(2)
def test_torchs_own_attention_is_traced_through_its_body():
    dense = nn.TransformerEncoderLayer(8, 4, 16, dropout=0, batch_first=True)
    plan = auto_plan(dense, example_inputs={"src": X})
    assert plan.plan == auto_plan(dense).plan
    assert_trains_alike(dense, plan, all_reduce=2)


@pytest.mark.ranks(2)
def test_a_rule_makes_its_op_plannable():
    @torch.library.custom_op("planned::project", mutates_args=())
    def project(x: Tensor, weight: Tensor) -> Tensor:
        return x @ weight

    dense = Bare(lambda x, up, down: project(project(x, up).relu(), down), (8, 14), (14, 8))
    unknown = auto_plan(dense, example_inputs=X)
    assert not unknown.plan
    assert "no rule says" in unknown.notes["w.0"]
    shardplug.register_plugin(rules.einsum(project, "...i,io->...o"), "project")
    try:
        plan = auto_plan(dense, example_inputs=X)
        assert cut_dims(plan, dense) == {"w.0": 1, "w.1": 0}
        model = shardplug.shard_module(copy.deepcopy(dense), plan)
        with torch.no_grad(), assert_collectives(all_reduce=1):
            assert_close(model(X), dense(X))
    finally:
        shardplug.unregister_plugin("project")


def test_repeated_layers_are_traced_once():
    widths = []

    def counted(x, down, up):
        widths.append(up.shape[1])
        return by_matmul(x, down, up)

    model = nn.Sequential(*(Bare(counted, (8, n), (8, n)) for n in (14, 14, 6, 14, 6)))
    plan = auto_plan(model, world_size=2, example_inputs=X)
    assert widths == [14, 6]
    assert list(cut_dims(plan, model).values()) == [1] * 10


def test_a_repeat_keeps_its_plan_if_a_part_of_it_never_runs():
    class Layer(Bare):
        def __init__(self):
            super().__init__(by_matmul, (8, 99), (8, 99))
            self.unused = nn.ModuleList(nn.Linear(3, 3) for _ in range(2))

    plan = auto_plan(nn.Sequential(Layer(), Layer()), world_size=2, example_inputs=X)
    assert list(plan.plan) == ["0.w.0", "0.w.1", "1.w.0", "1.w.1"]


def test_kernels_are_split_only_to_save_memory():
    def model(width):
        shapes = (10, 8, 3), (10,), (10, 1, 3), (8, 10, 1)
        return nn.Sequential(Bare(by_convolution, *shapes), Bare(by_matmul, (8, width), (8, width)))

    plans = [auto_plan(model(n), world_size=2, example_inputs=X).plan for n in (200, 4)]
    assert ["0.w.0" in plan for plan in plans] == [False, True]


def test_layers_that_share_units_are_not_taken_for_repeats():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(3))
            self.layers = nn.ModuleList(Layer() for _ in range(2))

        def forward(self, x):
            for layer in self.layers:
                x = layer(x, torch.ones(5, 1) * self.scale)
            return x

    class Layer(Bare):
        def __init__(self):
            super().__init__(None, (8, 3), (3, 8))

        def forward(self, x, scale):
            return (x @ self.w[0] * scale) @ self.w[1]

    plan = auto_plan(Scaled(), world_size=2, example_inputs=X, speed_per_rank=[2, 1.9]).plan
    assert len({plan[f"layers.{i}.w.0"].shards[0].shard_sizes[1] for i in (0, 1)}) == 1


def test_of_lone_weights_those_that_send_least_are_split():
    def both(x, on_all, on_one):
        return (x @ on_all).softmax(-1) + (x[:1, :1] @ on_one).softmax(-1)

    def split(limit):
        return list(auto_plan(model, world_size=2, example_inputs=X, memory_per_rank=limit).plan)

    model = nn.Sequential(Bare(both, (8, 8), (8, 8)), Bare(by_matmul, (8, 64), (8, 64)))
    usual = 4 * (2 * 64 + 8 * 64)
    assert split(usual) == ["1.w.0", "1.w.1"]
    assert split(usual - 1) == ["0.w.1", "1.w.0", "1.w.1"]
    assert split(usual - 129) == ["0.w.0", "0.w.1", "1.w.0", "1.w.1"]


@pytest.mark.ranks(2, 3)
def test_a_lone_layer_that_widens_is_cut_by_outputs_and_gathered():
    dense = nn.Sequential(nn.Linear(8, 25), nn.Softmax(-1))
    plan = auto_plan(dense, example_inputs=X)
    assert (cut_dims(plan, dense), plan.output_plan) == ({"0.weight": 0, "0.bias": 0}, {"0": None})
    assert_trains_alike(dense, plan)
    model = shardplug.shard_module(dense, plan)
    with assert_collectives(all_gather=1):
        assert type(model[0](X)) is Tensor


@pytest.mark.ranks(2)
def test_an_mlp_of_grouped_convolutions_ends_in_one_gather():
    up, down = nn.Conv1d(8, 32, 1, groups=4), nn.Conv1d(32, 8, 1, groups=4)
    dense = nn.Sequential(nn.Flatten(), nn.Unflatten(1, (8, 5)), up, nn.GELU(), down, nn.Softmax(1))
    plan = auto_plan(dense, example_inputs=X)
    assert (len(plan.plan), plan.output_plan) == (4, {"4": None})
    assert_trains_alike(dense, plan)
    model = shardplug.shard_module(dense, plan)
    with assert_collectives(all_gather=1):
        model(X)


def test_tracing_needs_no_values_and_changes_nothing():
    def in_place(x, down, up):
        return by_matmul(x.mul_(2), down, up)

    model, x = Bare(in_place, (8, 14), (8, 14)), X.clone()
    plan = auto_plan(model, world_size=2, example_inputs=x)
    assert torch.equal(x, X)
    assert auto_plan(model.to("meta"), world_size=2, example_inputs=[X.to("meta")]) == plan


def test_inputs_that_the_module_refuses():
    model = Bare(by_matmul, (8, 14), (8, 14))
    with pytest.raises(PlanError, match="tracing Bare on example_inputs raised TypeError"):
        auto_plan(model, world_size=2, example_inputs=(X, X))
    with pytest.raises(PlanError, match="raised RuntimeError"):
        auto_plan(model, world_size=2, example_inputs=torch.ones(2, 7))
    with pytest.raises(TypeError, match="a tensor, a tuple of arguments or a dict"):
        auto_plan(model, world_size=2, example_inputs="text")


def layers():
    return nn.Sequential(*(nn.TransformerEncoderLayer(8, 4, 240, 0) for _ in range(3)))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("inputs", [None, X])
def test_shares_follow_the_speeds(inputs):
    dense = layers()
    plan = auto_plan(dense, example_inputs=inputs, speed_per_rank=[1, 3])
    rows = {"0.linear1.weight": [60, 180], "2.self_attn.in_proj_weight": [2, 6] * 3}
    for path, sizes in rows.items():
        assert [shard.shard_sizes[0] for shard in plan.plan[path].shards] == sizes
    assert_trains_alike(dense, plan, all_reduce=6)


@pytest.mark.parametrize("inputs", [None, X])
@pytest.mark.parametrize(
    ("limits", "speeds"),
    [
        ([15_000, 42_000], None),
        ([30_000, 8_000, 20_000], None),
        ([20_000, 10**9], [5, 1]),
        (30_000, [1, 0.1]),
        ([2_000, 10**6], None),
    ],
)
def test_each_rank_stays_within_its_own_limit(inputs, limits, speeds):
    count = len(speeds or limits)
    options = {"memory_per_rank": limits, "speed_per_rank": speeds, "example_inputs": inputs}
    held = auto_plan(layers(), world_size=count, **options).bytes_per_rank
    each = limits if isinstance(limits, list) else [limits] * count
    assert all(size <= limit for size, limit in zip(held, each, strict=True))
    if speeds:  # the fast rank takes nearly all that it can
        assert held[0] > 0.9 * each[0]


def test_limits_that_the_even_split_meets_leave_it_even():
    plan = auto_plan(layers(), world_size=2, memory_per_rank=[10**6, 10**9])
    assert plan == auto_plan(layers(), world_size=2)


def test_unequal_limits_that_cannot_be_met():
    with pytest.raises(PlanError, match=r"ranks of 10 kB, 30 kB.*too much") as caught:
        auto_plan(layers(), world_size=2, memory_per_rank=[10_000, 30_000])
    small, large = caught.value.closest.bytes_per_rank
    assert small < large / 2


@pytest.mark.parametrize("name", ["memory_per_rank", "speed_per_rank"])
@pytest.mark.parametrize("value", [[1], [1, 0], [1, "2"], [True, 1], [1, float("nan")], "11"])
def test_bad_numbers_by_rank(name, value):
    with pytest.raises(ValueError, match=name):
        auto_plan(layers(), world_size=2, **{name: value})


@pytest.mark.ranks(2)
def test_all_ranks_get_the_same_speeds():
    group = shardplug.group_of()
    speeds = shardplug.measure_speeds(seconds=0.01)
    assert group.exchange(speeds) == [speeds, speeds]
    assert (len(speeds), max(speeds)) == (2, 1) and min(speeds) > 0
    with pytest.raises(ValueError, match="seconds must be"):
        shardplug.measure_speeds(seconds=group.rank)


def test_hollow_mode_computes_small_tensors_and_only_the_shapes_of_large_ones():
    with shardplug.HollowMode():
        weight = torch.ones(2**16, 2**16, requires_grad=True)  # 17 GB, if it were written
        rows = torch.arange(6)[torch.arange(6) % 2 == 1]
        weight[rows].t().mul_(2).sum().backward()
    assert rows.tolist() == [1, 3, 5]
    assert weight.grad.shape == weight.shape
    assert weight[1, 0] == weight.grad[1, 0] == 0
