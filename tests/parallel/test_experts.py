"""Expert parallelism, on small mixtures. tests/mesh_slow has transformers'."""

import copy

import pytest
import torch
import torch.nn.functional as F
from tests.parallel.token_helpers import assert_trains_alike, spread
from torch import nn

import shardplug
from shardplug_parallel import Experts

WIDTH, INNER = 32, 128


class Stacked(nn.Module):
    """Sorts the tokens by expert, for `grouped_mm`."""

    def __init__(self, count):
        super().__init__()
        self.up = nn.Parameter(torch.randn(count, WIDTH, INNER) / 6)
        self.down = nn.Parameter(torch.randn(count, INNER, WIDTH) / 12)

    def forward(self, x, chosen, gates):
        ids, order = chosen.flatten().sort(stable=True)
        ends = (ids[:, None] <= torch.arange(len(self.up))).sum(0, dtype=torch.int32)
        rows = F.grouped_mm(x[order // chosen.shape[1]], self.up, offs=ends).relu()
        rows = F.grouped_mm(rows, self.down, offs=ends)[order.argsort()]
        return (rows.view(*chosen.shape, -1) * gates[..., None]).sum(1)


class Routed(Stacked):
    """It says, as transformers' experts do, that it can run any subset of its experts."""

    has_gate, is_transposed = False, True

    def __init__(self, count):
        super().__init__(count)
        self.num_experts = count


class Listed(nn.ModuleList):
    def __init__(self, count):
        super().__init__(
            nn.Sequential(nn.Linear(WIDTH, INNER), nn.ReLU(), nn.Linear(INNER, WIDTH))
            for _ in range(count)
        )

    def forward(self, x, chosen, gates):
        out = torch.zeros_like(x)
        for at, expert in enumerate(self):
            token, slot = torch.where(chosen == at)
            if len(token):
                out.index_add_(0, token, expert(x[token]) * gates[token, slot, None])
        return out


class Mixture(nn.Module):
    def __init__(self, kind, count):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, count), kind(count)

    def forward(self, x):
        tokens = x.flatten(0, 1)
        gates, chosen = self.router(tokens).softmax(-1).topk(2)
        return (x + self.experts(tokens, chosen, gates=gates).view(x.shape)).square().mean()


MESHES = {
    "whole tokens": {},
    "tokens cut by the same axis": {"data": 4},
    "tokens cut by another axis": {"data": 2},
    "tokens cut by both": {"data": 2, "context": 2},
    "fully sharded": {"data": 2, "fully_shard": True},
}


@pytest.mark.ranks(4)
@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("kind", [Routed, Stacked, Listed])
def test_a_step_equals_dense_and_moves_no_expert(kind, mesh):
    dense = Mixture(kind, 3)
    model = spread(dense, expert_parallel=True, **MESHES[mesh])
    for shape in ((3, 3), (1, 1)):
        x = torch.randn(*shape, WIDTH, requires_grad=True)
        assert_trains_alike(model, dense, lambda each, x=x: each(x))
    with shardplug.count_collectives() as count:
        model(x)
    assert mesh == "fully sharded" or count.bytes < WIDTH * INNER * x.itemsize / 3


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", [Routed, Listed])
def test_the_ranks_take_turns_at_the_expert_that_is_left_over(kind):
    model = Experts().shard(nn.Sequential(Mixture(kind, 3), Mixture(kind, 3)))
    held = [sum(x.local_tensor().numel() for x in each.experts.parameters()) for each in model]
    assert sorted(held) == [min(held), 2 * min(held)]
    assert len(set(shardplug.group_of().exchange(sum(held)))) == 1


@pytest.mark.ranks(3)
def test_second_derivatives_on_a_copy_with_an_idle_rank():
    class Smooth(Routed):
        def forward(self, x, chosen, gates):
            hidden = torch.einsum("ti,tkij->tkj", x, self.up[chosen]).tanh()
            return torch.einsum("tkj,tkji,tk->ti", hidden, self.down[chosen], gates)

    def penalty(each):
        return torch.autograd.grad(each(x), x, create_graph=True)[0].square().sum()

    dense, x = Mixture(Smooth, 2), torch.randn(2, 2, WIDTH, requires_grad=True)
    model = spread(dense, data=3, expert_parallel=True)
    assert_trains_alike(copy.deepcopy(model), dense, penalty)


@pytest.mark.ranks(2)
def test_bad_input_raises_on_every_rank():
    model = nn.Sequential(nn.Linear(4, 32), nn.Linear(32, 4))
    with pytest.raises(ValueError, match="found no experts in this Sequential"):
        shardplug.parallelize(model, expert_parallel=True)
    assert not any(map(shardplug.layout_of, model.parameters()))
    experts = Experts().shard(Mixture(Routed, 3)).experts
    x = shardplug.from_local(torch.randn(1, WIDTH), 0)
    with pytest.raises(IndexError, match="none of the 3 experts"):
        experts(x, torch.tensor([[0], [-1]]), torch.ones(2, 1))
