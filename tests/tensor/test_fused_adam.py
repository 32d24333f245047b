"""Adam and AdamW step shards in one kernel, wherever that gives what the loop would."""

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

from shardplug import ChunkShardingSpec, full_tensor, reshard, shard_tensor
from shardplug.errors import AliasError

ROWS, COLUMNS = ChunkShardingSpec(0, [0, 1]), ChunkShardingSpec(1, [0, 1])


def parameter(spec=ROWS, dtype=torch.float32, **options):
    new = nn.Parameter(shard_tensor(torch.ones(3, 4, dtype=dtype), spec, **options))
    new.grad = torch.ones_like(new)
    return new


def count_fused(monkeypatch):
    """How many parameters each call of the fused kernel took."""
    counts, kernel = [], torch._fused_adamw_

    def counting(params, *args, **kwargs):
        counts.append(len(params))
        kernel(params, *args, **kwargs)

    monkeypatch.setattr(torch, "_fused_adamw_", counting)
    return counts


@pytest.mark.ranks(2)
def test_only_an_open_choice_on_a_sharded_model_is_changed(monkeypatch):
    fused = count_fused(monkeypatch)
    plain = nn.Parameter(torch.ones(2))
    plain.grad = torch.ones(2)
    for options in ({"foreach": False}, {"fused": False}, {"lr": torch.tensor(0.1)}):
        optim.AdamW([parameter(), plain], **options).step()
    optim.AdamW([plain]).step()
    assert fused == []
    optimizer = optim.AdamW([parameter(), plain, parameter(dtype=torch.bfloat16)])
    optimizer.step()
    assert fused == [2]
    assert optimizer.state_dict()["param_groups"][0]["fused"] is None


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("kind", [optim.Adam, optim.AdamW])
@pytest.mark.parametrize("options", [{}, {"amsgrad": True, "maximize": True, "weight_decay": 0.1}])
def test_parameters_of_every_kind_in_one_optimizer_follow_dense(kind, options):
    other_group = dist.new_group()
    dtypes = [torch.float32] * 5 + [torch.float64, torch.bfloat16, torch.complex64]
    dense = [nn.Parameter(torch.randn(3, 37).to(dtype)) for dtype in dtypes]
    specs = [ROWS, COLUMNS, ChunkShardingSpec(0, [1]), ROWS, ROWS, ROWS, ROWS, ROWS]
    split = [shard_tensor(x.detach(), spec) for x, spec in zip(dense, specs, strict=True)]
    split[3] = shard_tensor(dense[3].detach(), ROWS, process_group=other_group)
    split[4] = reshard(dense[4].detach().t(), ROWS).t()  # its memory is in another order
    dense.append(nn.Parameter(torch.randn(5)))
    sharded = [nn.Parameter(x) for x in (*split, dense[-1].detach().clone())]
    optimizers = [kind(params, lr=0.1, **options) for params in (dense, sharded)]
    for step in range(3):
        for x, y in zip(dense, sharded, strict=True):
            y.grad = (grad := torch.randn_like(x)).clone()
            x.grad = grad
        for optimizer in optimizers:
            optimizer.step()
        if step == 0:  # state that is cut otherwise, as after a reshard of the parameter
            optimizers[1].state[sharded[0]]["exp_avg"].reshard(COLUMNS)
    torch.testing.assert_close(list(map(full_tensor, sharded)), dense)


@pytest.mark.ranks(2)
def test_a_step_counts_as_a_write(monkeypatch):
    fused = count_fused(monkeypatch)
    weight = parameter(COLUMNS)
    loss, copy = (weight * weight).sum(), weight.data.view(4, 3)
    optim.AdamW([weight]).step()
    assert fused == [1]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(AliasError):
        copy.sum()


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("case", ["listed twice", "lazy zeros", "lazy negation", "integer count"])
def test_what_the_kernel_cannot_take_is_left_to_the_loop(case):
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
