"""Calls for `shardplug check`, of the ops for which torch's OpInfo database has none."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, randint, randn


def calls() -> Iterator[partial[Any]]:
    yield from _conversions()
    yield from _arithmetic()
    yield from _images()
    yield from _random()
    yield from _optimizers()


def _conversions() -> Iterator[partial[Any]]:
    x, counts = randn(5, 3), randint(1, 4, (5, 3))
    for op in (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.cpu, torch.detach_copy):
        yield partial(op, x)
    for name in ("__bool__", "__int__", "__float__", "__complex__"):
        yield partial(getattr(Tensor, name), torch.tensor([[2.5]]))
    yield partial(torch.is_nonzero, torch.tensor([[2.5]]))
    yield partial(Tensor.__index__, torch.tensor([2]))
    for value in (3, 7):
        yield partial(Tensor.__contains__, counts, value)
    yield partial(Tensor.type, x, torch.float64)
    yield partial(Tensor.type_as, x, randn(3).double())
    yield partial(Tensor.new, x, [1.0, 2.0])
    yield partial(Tensor.new_tensor, counts, [1, 2])
    yield partial(Tensor.module_load, x, randn(5, 3))
    yield partial(Tensor.copy_, x, randn(3))
    yield partial(torch.select_copy, x, 0, 3)
    yield partial(torch.split_copy, x, 2)
    yield partial(torch.nn.init.constant_, x, 2.0)
    writes: Any = [(3, 1.5), (slice(1, 4), randn(3)), (torch.tensor([4, 0]), randn(2, 3))]
    for index, value in writes:
        yield partial(Tensor.__setitem__, x, index, value)
    yield partial(Tensor.__setitem__, x, counts > 1, 0.0)


def _arithmetic() -> Iterator[partial[Any]]:
    yield partial(Tensor.float_power_, torch.rand(5, 3).double(), 2.5)
    if grouped := getattr(torch, "_grouped_mm", None):
        ends = torch.tensor([1, 1, 5], dtype=torch.int32)
        yield partial(grouped, randn(5, 8), randn(3, 8, 12), offs=ends)
    for op in (Tensor.__rfloordiv__, Tensor.__rlshift__, Tensor.__rrshift__):
        yield partial(op, randint(1, 4, (5, 3)), 50)


def _images() -> Iterator[partial[Any]]:
    for dims in (1, 2, 3):
        x = randn(3, 2, *[5] * dims)
        yield partial(getattr(F, f"lp_pool{dims}d"), x, 2, 2)
        yield partial(getattr(torch, f"max_pool{dims}d"), x, 2)
    yield partial(F.fold, randn(3, 8, 6), (3, 4), 2)
    yield partial(F.affine_grid, randn(3, 2, 3), [3, 1, 4, 5], align_corners=False)
    yield partial(torch.grid_sampler, randn(3, 2, 4, 5), randn(3, 3, 3, 2), 0, 0, False)


def _random() -> Iterator[partial[Any]]:
    x = randn(3, 5, 4)
    for name in ("dropout_", "alpha_dropout_", "feature_dropout", "feature_dropout_"):
        yield partial(getattr(torch, name), x, 0.4, True)
    yield partial(torch.native_dropout, x, 0.4, True)
    yield partial(torch.feature_alpha_dropout_, x, 0.4, True)
    yield partial(F.dropout1d, x, 0.4)
    yield partial(F.gumbel_softmax, x)
    yield partial(Tensor.random_, randint(9, (5, 3)), 100)
    yield partial(torch.nn.init.kaiming_uniform_, x)


def _optimizers() -> Iterator[partial[Any]]:
    def lists(count: int) -> Any:
        return [[torch.rand(5, 3), torch.rand(4)] for _ in range(count)]

    steps = [torch.tensor(1.0), torch.tensor(1.0)]
    common = {"lr": 0.1, "weight_decay": 0.1, "maximize": False}
    sgd = {"momentum": 0.9, "dampening": 0.0, "nesterov": False, "is_first_step": False}
    adam = {"beta1": 0.9, "beta2": 0.99, "eps": 1e-8, "amsgrad": True}
    yield partial(torch._foreach_copy_, *lists(2))
    yield partial(torch._fused_sgd_, *lists(3), **common, **sgd)
    yield partial(torch._fused_adam_, *lists(5), steps, **common, **adam)
    yield partial(torch._fused_adamw_, *lists(5), steps, **common, **adam)
    yield partial(torch._fused_adagrad_, *lists(3), steps, **common, lr_decay=0.1, eps=1e-8)
    overflowed = [torch.tensor([1, 2, 3, 4, torch.inf]), randn(4)]
    unscale = torch._amp_foreach_non_finite_check_and_unscale_
    yield partial(unscale, overflowed, torch.zeros(1), torch.tensor([0.5]))
