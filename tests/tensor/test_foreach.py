"""Optimizers and clipping take the path that they take for dense tensors, with the same values."""

import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

from shardplug import (
    ChunkShardingSpec,
    Layout,
    from_layout,
    full_tensor,
    group_of,
    reshard,
    shard_tensor,
    to_dtensor,
)
from shardplug.errors import AliasError
from shardplug.testing import assert_collectives

ROWS, COLUMNS = ChunkShardingSpec(0, [0, 1]), ChunkShardingSpec(1, [0, 1])
WAYS = [{}, {"foreach": True}, {"fused": True}]


def parameter(spec=ROWS):
    new = nn.Parameter(shard_tensor(torch.ones(3, 4), spec))
    new.grad = torch.ones_like(new)
    return new


def count_calls(monkeypatch, name):
    """How many tensors each call of one of torch's list ops took."""
    counts, kernel = [], getattr(torch, name)
    monkeypatch.setattr(
        torch, name, lambda xs, *a, **k: counts.append(len(xs)) or kernel(xs, *a, **k)
    )
    return counts


def of_every_kind(two_groups, dtypes):
    """Dense parameters, and sharded and plain copies of them."""
    dense = [torch.randn(3, 37) for _ in range(5)] + [torch.randn(()), torch.randn(5)]
    world, other = group_of(), dist.new_group() if two_groups else None
    scalar = dense[5].clone() if world.rank == 1 else torch.empty(0)
    split = [
        shard_tensor(dense[0], ROWS),
        shard_tensor(dense[1], COLUMNS),
        shard_tensor(dense[2], ChunkShardingSpec(0, [1])),
        shard_tensor(dense[3], ROWS, process_group=other),
        reshard(dense[4].t(), ROWS).t(),  # its memory is in another order
        from_layout(scalar, Layout.owned([], 1, world)),
        dense[6].clone(),
    ]
    dense += [torch.randn(3, 37).to(dtype) for dtype in dtypes]
    split += [shard_tensor(x, ROWS) for x in dense[7:]]
    return list(map(nn.Parameter, dense)), list(map(nn.Parameter, split))


def give_gradients(dense, sharded):
    for x, y in zip(dense, sharded, strict=True):
        x.grad = torch.randn_like(x)
        y.grad = x.grad.clone()


@pytest.mark.ranks(2)
def test_the_default_path_is_that_of_dense_tensors(monkeypatch):
    names = "_fused_adamw_", "_foreach_addcdiv_", "_foreach_norm", "_foreach_clamp_min_"
    fused, foreach, norms, clamps = (count_calls(monkeypatch, name) for name in names)
    params = [parameter(), nn.Parameter(torch.ones(2))]
    params[1].grad = torch.ones(2)
    nn.utils.clip_grad_norm_(params, 1)
    nn.utils.clip_grad_value_(params, 1)
    optim.AdamW(params).step()
    assert (fused, foreach, norms, clamps) == ([], [], [2], [2])
    # On an accelerator, optimizers default to foreach too.
    devices = "_get_foreach_kernels_supported_devices"
    monkeypatch.setattr(sys.modules["torch.optim.optimizer"], devices, lambda: ["cpu"])
    optim.AdamW(params).step()
    assert (fused, foreach) == ([], [2])


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("two_groups", [False, True])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.Adam, {}),
        (optim.AdamW, {"amsgrad": True, "maximize": True, "weight_decay": 0.1}),
        (optim.SGD, {"momentum": 0.9}),
    ],
)
def test_parameters_of_every_kind_in_one_optimizer_follow_dense(kind, options, way, two_groups):
    dtypes = [torch.float64] if "fused" in way else [torch.float64, torch.bfloat16, torch.complex64]
    dense, sharded = of_every_kind(two_groups, dtypes)
    optimizers = [kind(params, lr=0.1, **options, **way) for params in (dense, sharded)]
    for step in range(3):
        give_gradients(dense, sharded)
        for optimizer in optimizers:
            optimizer.step()
        if step == 0:  # state that is cut otherwise, as after a reshard of the parameter
            state = optimizers[1].state[sharded[0]]
            state.get("exp_avg", state.get("momentum_buffer")).reshard(COLUMNS)
    torch.testing.assert_close(list(map(full_tensor, sharded)), dense)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("two_groups", [False, True])
@pytest.mark.parametrize("foreach", [None, False, True])
def test_clipping_gradients_of_every_kind_follows_dense(foreach, two_groups):
    dense, sharded = of_every_kind(two_groups, [torch.float64])
    for norm_type in (2, 1, 0.5, float("inf")):
        give_gradients(dense, sharded)
        results = []
        for params in (dense, sharded):
            twice = [*params, params[5]]
            norm = nn.utils.clip_grad_norm_(twice, 2, norm_type, foreach=foreach)
            scaled = [full_tensor(x.grad).clone() for x in params]
            nn.utils.clip_grad_value_(twice, 1e-3, foreach=foreach)
            results.append([norm, scaled, [full_tensor(x.grad) for x in params]])
        torch.testing.assert_close(*results)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("foreach", [None, False, True])
def test_clipping_takes_one_collective(foreach):
    params = [parameter(), parameter(COLUMNS), parameter()]
    with assert_collectives(all_gather=1):
        norm = nn.utils.get_total_norm((x.grad for x in params), foreach=foreach)
    with assert_collectives(all_gather=1):
        assert nn.utils.clip_grad_norm_(params, 1, foreach=foreach) == norm


@pytest.mark.ranks(2)
def test_clipping_plain_gradients_keeps_the_loop_that_it_is_asked_for(monkeypatch):
    parameter()  # this loads the plugins
    norms, plain = count_calls(monkeypatch, "_foreach_norm"), nn.Parameter(torch.ones(4))
    plain.grad = torch.ones(4)
    assert (nn.utils.clip_grad_norm_(plain, 1, foreach=False), norms) == (2, [])


@pytest.mark.ranks(2)
def test_clipping_takes_dtensors_beside_sharded_tensors():
    ours, theirs = parameter(), nn.Parameter(to_dtensor(parameter().detach()))
    theirs.grad = torch.ones_like(theirs)
    nn.utils.clip_grad_value_([ours, theirs], 0.5)
    assert full_tensor(ours.grad).eq(0.5).all() and theirs.grad.full_tensor().eq(0.5).all()


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("way", WAYS)
def test_a_step_counts_as_a_write(way):
    weight = parameter(COLUMNS)
    optimizer = optim.AdamW([weight], **way)
    optimizer.step()
    copies = [x.view(4, 3) for x in (weight.data, optimizer.state[weight]["exp_avg"])]
    loss = (weight * weight).sum()
    optimizer.step()
    for copy in copies:
        with pytest.raises(AliasError):
            copy.sum()
    if "fused" not in way:  # torch's fused kernel does not tell autograd
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("way", WAYS)
def test_a_step_on_a_guarded_copy_reaches_its_base(way):
    dense = torch.randn(3, 4)
    sharded, grad = shard_tensor(dense, COLUMNS), torch.randn(4, 3)
    for base in (dense, sharded):
        view, plain = base.view(4, 3), torch.ones(2)
        view.grad, plain.grad = grad.clone(), torch.ones(2)
        nn.utils.clip_grad_norm_([view, plain], 1)
        optim.AdamW([view, plain], lr=0.1, **way).step()
    torch.testing.assert_close(full_tensor(sharded), dense)


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("case", ["listed twice", "lazy zeros", "lazy negation", "integer count"])
def test_unusual_inputs_to_the_default_step_follow_dense(case):
    results = []
    for first in (nn.Parameter(torch.ones(3, 4)), parameter()):
        plain = nn.Parameter(torch.ones(2))
        optimizer = optim.AdamW([first, plain] * (1 + (case == "listed twice")), lr=0.1)
        for _ in range(2):
            optimizer.zero_grad()
            (first.sum() + (plain.sgn() if case == "lazy zeros" else plain).sum()).backward()
            if case == "lazy negation":
                plain.grad = torch._neg_view(plain.grad)
            optimizer.step()
            if case == "integer count":
                optimizer.state[first]["step"] = optimizer.state[first]["step"].long()
        results.append([full_tensor(first), plain])
    torch.testing.assert_close(*results)
