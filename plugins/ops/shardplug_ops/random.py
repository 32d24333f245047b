"""Random fills and dropout, with the same values for every layout."""

from typing import Any

import torch
from torch import Tensor

from shardplug import Layout, ShardedTensor, from_layout, full_tensor, rules
from shardplug.rules import random_like
from shardplug_ops._checks import assert_on_device
from shardplug_ops._family import Family, Op, is_in_place
from shardplug_ops._shapes import cuts_of, sharded_layout

family = Family()
family.rule(
    rules.composite,
    """
    F.dropout F.dropout1d F.dropout2d F.dropout3d F.alpha_dropout F.feature_alpha_dropout F.rrelu
    init.uniform_ init.normal_ init.constant_ init.kaiming_uniform_
    """,
)

# The limit of SELU at minus infinity, negated, which alpha dropout puts in place of a value.
_SELU_FLOOR = 1.7580993408473766


def _require(condition: Tensor, message: str) -> None:
    """Raise on every rank unless all of `condition` is true, with no wait for an accelerator."""
    if not rules.is_readable(condition):
        local = condition.local_tensor() if isinstance(condition, ShardedTensor) else condition
        assert_on_device(local, message)
    elif not condition.all():
        raise RuntimeError(message)


@family.serves("uniform_ normal_ exponential_ cauchy_ log_normal_ geometric_ random_")
def _fill(op: Op, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    args, kwargs = rules.map_tensors(full_tensor, (args, kwargs))
    if type(input) is ShardedTensor and input.is_contiguous() and not torch.is_grad_enabled():
        # How parameters are initialised. A rank may have no room for a second copy of its shard.
        random_like(input, lambda block: op(block, *args, **kwargs), in_place=True)
        return input
    return input.copy_(random_like(input, lambda block: op(block, *args, **kwargs)))


@family.serves("rand_like randn_like randint_like", dims="alike")
def _like(op: Op, input: Tensor, *args: Any, generator: Any = None, **options: Any) -> Tensor:
    bounds = [*args, *(options.pop(name) for name in ("low", "high") if name in options)]
    requires_grad = options.pop("requires_grad", False)
    fill = {"rand_like": Tensor.uniform_, "randn_like": Tensor.normal_}.get(
        op.__name__, Tensor.random_
    )
    like = torch.empty_like(input, **options)
    drawn = random_like(like, lambda block: fill(block, *map(int, bounds), generator=generator))
    return drawn.requires_grad_(requires_grad)


@family.serves("bernoulli[_]")
def _bernoulli(op: Op, input: Tensor, p: Any = None, *, generator: Any = None) -> Tensor:
    in_place = op is not torch.bernoulli
    p = (0.5 if in_place else input) if p is None else p
    if isinstance(p, Tensor):
        if p.numel() and not p.is_floating_point():
            raise RuntimeError(f"bernoulli needs floating-point probabilities, not {p.dtype}")
        _require((p >= 0) & (p <= 1), "bernoulli expects all elements of p to be between 0 and 1")
        dtype = torch.promote_types(p.dtype, torch.float32)
        drawn = random_like(input, lambda block: block.uniform_(generator=generator), dtype) < p
    else:
        drawn = random_like(input, lambda block: block.bernoulli_(p, generator=generator))
    # As in dense torch, the result requires a gradient if the input does, and passes on zeros.
    return (input if in_place else input.clone()).copy_(drawn)


@family.serves("multinomial")
def _multinomial(op: Op, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    drawn = op(full_tensor(input.detach()), *args, **kwargs)
    # A token that differed between ranks would go unnoticed, so all take the first rank's.
    for group in sharded_layout(input).groups:
        drawn = group.broadcast(drawn, 0)
    return drawn


@family.serves("normal")
def _normal(op: Op, mean: Any, std: Any = 1.0, *, generator: Any = None) -> Tensor:
    valid = std >= 0 if isinstance(std, Tensor) else torch.tensor(std >= 0, device="cpu")
    _require(valid, "normal expects all elements of std to be >= 0")
    # As in dense torch, the result is in the graph, and passes on zero gradients.
    out = (mean + std).to((mean if isinstance(mean, Tensor) else std).dtype)
    noise = random_like(out.detach(), lambda block: block.normal_(generator=generator))
    return out.copy_((mean + std * noise).detach())


@family.serves(
    "dropout[_] feature_dropout[_] alpha_dropout[_] feature_alpha_dropout[_]", dims="alike"
)
def _dropout(op: Op, input: Tensor, p: float, train: bool) -> Tensor:
    if not 0 <= p <= 1:
        raise RuntimeError(f"dropout probability has to be between 0 and 1, but got {p}")
    if not (train and p and input.numel()):
        return input
    name = op.__name__
    multiply, add = (Tensor.mul_, Tensor.add_) if is_in_place(op) else (torch.mul, torch.add)
    if p == 1:
        return multiply(input, input.new_zeros(()))
    like = _one_for_each_channel(input) if "feature" in name else input
    if "alpha" not in name and not input.is_cpu:
        # As in the dense kernel, backward keeps a byte for each element, and the scale is exact.
        kept = random_like(like, lambda block: block.bernoulli_(1 - p), torch.bool)
        return multiply(input, kept).mul_(1 / (1 - p))
    kept = random_like(like, lambda block: block.bernoulli_(1 - p))
    if "alpha" not in name:
        return multiply(input, kept.div_(1 - p))
    scale = ((_SELU_FLOOR**2 * p + 1) * (1 - p)) ** -0.5
    return add(multiply(input, kept * scale), (kept - 1 + p) * (_SELU_FLOOR * scale))


def _one_for_each_channel(input: Tensor) -> Tensor:
    """A blank mask for feature dropout, whose samples and channels are cut as the input's are."""
    shape = input.shape[:2] + (1,) * (input.ndim - 2)
    layout = Layout.from_cuts(shape, [cut for cut in cuts_of(input) if cut[0] < 2])
    blank = input.new_empty(layout.local_shape if layout else shape)
    return from_layout(blank, layout) if layout else blank


@family.serves("native_dropout")
def _native_dropout(op: Op, input: Tensor, p: float, train: bool | None) -> Any:
    if train is False:
        return input.clone(), torch.ones_like(input, dtype=torch.bool)
    kept = random_like(input, lambda block: block.bernoulli_(1 - p), torch.bool)
    return (input * kept).mul_(0.0 if p == 1 else 1 / (1 - p)), kept


@family.serves("rrelu[_]")
def _rrelu(
    op: Op,
    input: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: Any = None,
) -> Any:
    if not training:
        return torch.nn.functional.leaky_relu(input, (lower + upper) / 2, op is torch.rrelu_)
    if input.is_cpu:
        return NotImplemented  # it draws only for negative elements, which cannot be replayed
    slopes = random_like(input, lambda block: block.uniform_(lower, upper, generator=generator))
    return (Tensor.mul_ if is_in_place(op) else torch.mul)(input, slopes.masked_fill_(input > 0, 1))
