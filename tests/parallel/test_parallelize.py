"""The arguments of `parallelize`, and the cutting of a root's inputs."""

import copy
import dataclasses

import pytest
import torch
import torch.distributed as dist
from tests.parallel.data_helpers import assert_runs_alike, pair
from tests.sharding.helpers import assert_close, assert_same_state, built_on, chunks
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import shardplug
from shardplug import ShardingPlan, layout_of, parallelize
from shardplug.errors import MismatchError
from shardplug_parallel import Data, axes_of


class Calls(nn.Module):
    """Passes its arguments to a function, and keeps them."""

    def __init__(self, function=lambda *_, **__: None):
        super().__init__()
        self.function = function

    def forward(self, x=None, other=None, *rest, **named):
        self.got = [x, other, *rest, *named.values()]
        return self.function(x, other)


def cut_dim(x):
    return layout_of(x) and layout_of(x).dim


def hooks(model):
    return [
        [*each._forward_pre_hooks, *each._forward_hooks, *vars(each)] for each in model.modules()
    ]


WRONG = [
    ({"data": 3}, ValueError, "data=3 x context=1 makes 3 ranks, but the job has 2"),
    ({"data": 2, "tensor": 2}, ValueError, "makes 4 ranks, but the job has 2"),
    ({"tensor": 1}, ValueError, "makes 1 rank"),
    ({"data": 0}, ValueError, "data counts ranks"),
    ({"tensor": 2.0}, ValueError, "tensor counts ranks"),
    ({"fully_shard": "yes"}, TypeError, "True or False"),
    ({"data": 2, "mesh": "dp"}, ValueError, "either a mesh or the sizes"),
    ({"mesh": (2,)}, TypeError, "must be a DeviceMesh"),
    ({"data": 2, "inputs": ["input"]}, TypeError, "must be a dict"),
    ({"data": 2, "inputs": {"x": None}}, ValueError, r"arguments of Linear.forward are \['input"),
    ({"data": 2, "inputs": {"input": 1}}, ValueError, "It takes None, or the dim"),
    ({"data": 2, "inputs": {"input": {"tensor": 1}}}, ValueError, "It takes None, or the dim"),
]


@pytest.mark.ranks(2)
def test_wrong_arguments_change_nothing():
    model = built_on(dist.get_rank(), lambda: nn.Linear(3, 4))
    before, generator = copy.deepcopy(model), torch.get_rng_state()
    for options, kind, text in WRONG:
        with pytest.raises(kind, match=text):
            parallelize(model, **options)
    with pytest.raises(MismatchError, match="data"):
        parallelize(model, data=1 + dist.get_rank())
    with pytest.raises(ValueError, match="select those"):
        parallelize(model, mesh=init_device_mesh("cpu", (2,), mesh_dim_names=("dp",)))
    with pytest.raises(TypeError, match=r"expected an nn\.Module"):
        parallelize(model if dist.get_rank() else "model", data=2)
    with pytest.raises(ValueError, match="was not given to parallelize"):
        axes_of(model)
    assert_same_state(model, before)
    assert hooks(model) == hooks(before) and torch.equal(torch.get_rng_state(), generator)
    with pytest.raises(ValueError, match="'0' is already parallelized"):
        parallelize(nn.Sequential(parallelize(model, data=2)), data=2)


@pytest.mark.ranks(2)
def test_modules_that_do_not_fit_the_mesh_are_refused():
    plan = ShardingPlan({"weight": chunks(0)})
    model = shardplug.shard_module(nn.Linear(3, 4), plan, process_group=dist.new_group())
    with pytest.raises(ValueError, match="'weight' is already sharded"):
        parallelize(model, data=2)
    model = nn.Sequential(nn.Linear(3, 4))
    model[0].rank_local = True
    with pytest.raises(ValueError, match="'0' takes a batch of its own"):
        parallelize(model, data=2)


@pytest.mark.ranks(4)
def test_the_axes():
    rank = dist.get_rank()
    axes = axes_of(parallelize(nn.Identity(), data=2))
    assert [group.ranks for group in axes] == [
        (rank % 2, rank % 2 + 2),
        (rank,),
        (rank // 2 * 2, rank // 2 * 2 + 1),
    ]


@pytest.mark.ranks(4)
def test_a_mesh_of_some_of_the_ranks():
    mesh = DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("stage", "data"))
    rank = dist.get_rank()
    if rank >= 2:  # the others take no part
        dense = built_on(2, lambda: nn.Linear(3, 4))
        model = parallelize(built_on(rank, lambda: nn.Linear(3, 4)), mesh=mesh["data"])
        assert axes_of(model).data.ranks == (2, 3)
        assert_runs_alike(lambda each: each(torch.randn(3, 3)).sum().backward(), model, dense)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("with_values", [0, 1])
def test_a_model_on_the_meta_device(with_values):
    with torch.device("cpu" if dist.get_rank() < with_values else "meta"):
        model = built_on(dist.get_rank(), lambda: nn.Linear(3, 4))
    parallelize(model, data=2)
    torch.manual_seed(100 if with_values else 200)
    assert_same_state(model, nn.Linear(3, 4))


@dataclasses.dataclass
class Batch:
    tokens: torch.Tensor
    extra: dict


@pytest.mark.ranks(2)
def test_inputs_with_the_batchs_length_are_cut_wherever_they_are():
    model, x = parallelize(Calls(), data=2), torch.randn(3, 4)
    batch = Batch(x + 1, {"labels": torch.arange(3), "positions": torch.arange(4)})
    model(scale=torch.tensor(2), mask=x[:1], batch=[batch], x=x, other=x)
    cut, same, scale, mask, [nested] = model.got
    assert cut is same and torch.equal(cut, x)
    found = [cut, scale, mask, nested.tokens, *nested.extra.values()]
    assert list(map(cut_dim, found)) == [0, None, None, 0, 0, None]
    assert not any(map(layout_of, [batch.tokens, *batch.extra.values()]))
    model(x, None, "text", x.t(), x * 2)
    assert list(map(cut_dim, model.got)) == [0, None, None, None, 0]


@pytest.mark.ranks(2)
def test_named_inputs():
    inputs = {"x": {"data": -1}, "other": None, "memory": {"context": 0}}
    model, x = parallelize(Calls(), data=2, inputs=inputs), torch.randn(3, 3)
    model(x, x, memory=x, labels=x)
    assert list(map(cut_dim, model.got)) == [1, None, None, 0]
    with pytest.raises(ValueError, match="cannot cut the input 'x' on dim -1, as it has 0 dims"):
        model(torch.tensor(1))


@pytest.mark.ranks(2)
def test_inputs_that_cannot_be_cut():
    model = parallelize(Calls(), data=2)
    with pytest.raises(ValueError, match="there is no tensor among them"):
        model(["a", "b"])
    with pytest.raises(ValueError, match="'x' has 0 dims"):
        model(torch.tensor(1))
    with pytest.raises(TypeError, match=r"'other', which is a torch.sparse_coo tensor.*inputs="):
        model(torch.ones(2), torch.eye(2).to_sparse())
    assert "got" not in vars(model)
    model(torch.ones(2))  # the group still works


@pytest.mark.ranks(2)
@pytest.mark.parametrize("rows", [(4, 4), (4, 3)])
def test_a_batch_that_differs_by_rank_raises(rows):
    model, rank = parallelize(nn.Linear(2, 2), data=2), dist.get_rank()
    for _ in range(6):
        model(torch.ones(4, 2))
    with pytest.raises(MismatchError, match="from_local"):
        model(torch.full((rows[rank], 2), 1.0 + rank))


def changes(x, state):
    x[0] = 5  # which only one rank holds
    state["hidden"] = state["hidden"] + x
    state["past"].append(x * 2)
    state["batch"].tokens = x + 1
    state["cache"].data.mul_(2)
    del state["once"]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_changes_to_the_inputs_reach_the_caller(mode):
    def program(model):
        with mode():
            x, hidden, past, cache = (torch.randn(2, 3) for _ in range(4))
            state = {"hidden": hidden, "past": [past], "cache": cache, "once": past}
            state["batch"] = batch = Batch(hidden, {})
            model(x, state)
            assert state["past"][0] is past and state["cache"] is cache and "once" not in state
            return [x, state["hidden"], *state["past"], cache, batch.tokens]

    assert_runs_alike(program, *pair(Calls(changes)))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("tracked", [False, True])
def test_a_write_to_an_input_that_needs_a_gradient(tracked):
    def scale(x, _):
        with torch.set_grad_enabled(tracked):
            x.mul_(3)
        return x.square()

    def program(model):
        leaf = torch.randn(3, 2, requires_grad=True)
        x = leaf.clone() if tracked else leaf
        (model(x).sum() + x.sum()).backward()
        return [x, leaf.grad]

    assert_runs_alike(program, *pair(Calls(scale)))


@pytest.mark.ranks(2)
def test_a_pending_sum_as_an_input():
    model = parallelize(Calls(lambda x, _: x + 1), data=2)
    term = torch.full((3, 2), 1.0 + dist.get_rank())
    assert_close(model(shardplug.PartialTensor.from_local(term)), torch.full((3, 2), 4.0))


@pytest.mark.ranks(2)
def test_the_model_may_make_an_input_require_a_gradient():
    def forces(x, _):
        x.requires_grad = True
        return torch.autograd.grad((x**3 * x.scale).sum(), x, create_graph=True)[0]

    def program(model):
        x = torch.randn(3, 2)
        x.scale = 2
        for _ in range(2):
            (model(x).square().sum() + x.sum()).backward()
        return [x.grad]

    assert_runs_alike(program, *pair(Calls(forces)))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("is_leaf", [False, True])
def test_the_model_may_differentiate_one_input_by_another(is_leaf):
    def program(model):
        leaf = torch.randn(3, 2, requires_grad=True)
        x = leaf if is_leaf else leaf * 2
        return model(x, x.sin().exp())

    model, dense = pair(Calls(lambda x, y: torch.autograd.grad((x * y).sum(), x)[0]))
    assert_runs_alike(program, model, dense)
    assert list(map(cut_dim, model.got)) == [None, 0]
    model(*(torch.ones(3, 4, requires_grad=True) * 2).chunk(2, 1))
    assert list(map(cut_dim, model.got)) == [0, 0]


@pytest.mark.ranks(2)
def test_changes_to_an_input_that_cannot_be_passed_back_raise():
    model, x = parallelize(Calls(lambda x, y: x.mul_(2) + y), data=2), torch.ones(3, 4)
    assert_close(model(x[:, :2], x[:, 2:]), torch.full((3, 2), 3.0))
    with pytest.raises(RuntimeError, match="shares memory with another"):
        model(x[:, :2], x[:, 1:3])
    model.function = lambda x, _: x.unsqueeze_(0)
    with pytest.raises(RuntimeError, match="an input's shape"):
        model(x)


@pytest.mark.ranks(2)
def test_the_groups_of_a_module():
    world, layer = shardplug.group_of(), nn.Linear(4, 4)
    assert shardplug.module_groups(shardplug.shard_module(layer, shardplug.ShardingPlan({}))) == []
    shardplug.shard_parameter(layer, "weight", shardplug.ChunkShardingSpec(0, world.ranks))
    assert shardplug.module_groups(nn.Sequential(layer)) == [world]
    layer.rank_local = True
    assert shardplug.module_groups(layer) == []
    assert shardplug.module_groups(Data().shard(nn.Linear(4, 4))) == [world]
    model = shardplug.parallelize(nn.LayerNorm(4))  # of which nothing is split
    assert shardplug.module_groups(model) == [axes_of(model).tensor]
