"""Losses: each is found element by element where the data is, and then reduced."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from shardplug import full_tensor, groups_of, rules
from shardplug.rules import Dims
from shardplug_ops._checks import Axes, check_range
from shardplug_ops._family import Family, Op
from shardplug_ops._labels import each_element
from shardplug_ops._local import viewed
from shardplug_ops._reducing import cast
from shardplug_ops.scattering import pick

family = Family()
# These Python functions check global shapes and handle deprecated arguments, and then call the
# kernels below.
family.rule(
    rules.composite,
    """
    F.binary_cross_entropy F.binary_cross_entropy_with_logits F.cosine_embedding_loss
    F.cross_entropy F.ctc_loss F.gaussian_nll_loss F.hinge_embedding_loss F.huber_loss F.kl_div
    F.l1_loss F.margin_ranking_loss F.mse_loss F.multi_margin_loss F.multilabel_margin_loss
    F.multilabel_soft_margin_loss F.nll_loss F.poisson_nll_loss F.smooth_l1_loss F.soft_margin_loss
    F.triplet_margin_loss F.triplet_margin_with_distance_loss
    """,
)

_NONE, _MEAN, _SUM = range(3)
# Each kernel's place for `reduction`, and how many dims it needs whole in each of its first
# arguments. Later ones, such as class weights, stay whole.
_KERNELS = {
    "nn.binary_cross_entropy": (3, [0, 0, 0]),
    "binary_cross_entropy_with_logits": (4, [0, 0, 0, 0]),
    "cosine_embedding_loss": (4, [1, 1, 0]),
    "hinge_embedding_loss": (3, [0, 0]),
    "nn.huber_loss": (2, [0, 0]),
    "kl_div": (2, [0, 0]),
    "nn.l1_loss": (2, [0, 0]),
    "margin_ranking_loss": (4, [0, 0, 0]),
    "nn.mse_loss": (2, [0, 0]),
    "nn.multi_margin_loss": (5, [1, 0]),
    "nn.multilabel_margin_loss": (2, [1, 1]),
    "poisson_nll_loss": (5, [0, 0]),
    "nn.smooth_l1_loss": (2, [0, 0]),
    "nn.soft_margin_loss": (2, [0, 0]),
    "triplet_margin_loss": (7, [1, 1, 1]),
}
_BY_NAME = {name.removeprefix("nn."): facts for name, facts in _KERNELS.items()}


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()


@functools.cache
def _unreduced(op: Op) -> Op:
    def describe(*args: Any, **kwargs: Any) -> Dims:
        pairs = zip(args, _BY_NAME[op.__name__][1], strict=False)
        shapes = {x: x.shape[: max(x.ndim - core, 0)] for x, core in pairs if x is not None}
        output, labels = rules.broadcast(*shapes.values())
        return Dims(dict(zip(shapes, labels, strict=True)), output)

    return rules.lift(op, describe)


def _check_values(name: str, input: Tensor, target: Tensor, axes: Axes) -> None:
    """Raise on every rank for the bad values that the kernel would find on only one."""
    bounds = []
    if name == "binary_cross_entropy":
        bounds = [("input", input, 0, 1), ("target", target, 0, 1)]
    elif name in ("multi_margin_loss", "multilabel_margin_loss"):
        classes = input.shape[-1] if input.ndim else 1
        samples = target.shape if name == "multi_margin_loss" else target.shape[:-1]
        if samples.numel() != input.shape[:-1].numel():  # a rank's share could fit by chance
            shapes = f"{list(target.shape)} does not fit an input of shape {list(input.shape)}"
            raise RuntimeError(f"{name}: a target of shape {shapes}")
        bounds = [("target", target, -(name == "multilabel_margin_loss"), classes - 1)]
    for what, x, low, high in bounds:
        message = f"{name}: elements of {what} should be between {low} and {high}, but one is {{}}"
        check_range(name, x, low, high, axes, RuntimeError, message)


@family.serves(" ".join(_KERNELS))
def _loss(op: Op, *args: Any, **kwargs: Any) -> Any:
    at, _ = _BY_NAME[op.__name__]
    if len(args) <= at:
        return NotImplemented
    _check_values(op.__name__, args[0], args[1], groups_of(args, kwargs))
    return _reduced(_unreduced(op)(*args[:at], _NONE, *args[at + 1 :], **kwargs), args[at])


def _looked_up(target: Tensor, weight: Tensor) -> Tensor:
    # As an index, a 0-dim tensor would be read on the host.
    return weight[target] if target.ndim else weight.take(target)


_weights_of = rules.lift(_looked_up, each_element)


def _class_targets(
    input: Tensor, target: Tensor, ignore_index: int, axes: Axes
) -> tuple[Tensor, Tensor]:
    """Check the targets. Return them with class 0 in place of ignored ones, and a mask of those."""
    if input.ndim == 1 and target.shape == (1,):
        target = target.squeeze(0)
    wanted = (*input.shape[:1], *input.shape[2:]) if input.ndim > 1 else ()
    if target.shape != wanted:
        error = ValueError if target.shape[:1] != wanted[:1] else RuntimeError
        raise error(
            f"Expected a target of shape {list(wanted)} for an input of shape {list(input.shape)}, "
            f"but got {list(target.shape)}"
        )
    if target.dtype not in (torch.int64, torch.uint8):
        raise RuntimeError(f"expected class targets to be Long or Byte, but found {target.dtype}")
    target = cast(target, torch.int64)
    ignored = target == ignore_index
    target = target.masked_fill(ignored, 0)
    last = input.shape[input.ndim > 1] - 1
    check_range("the loss", target, 0, last, axes, IndexError, "Target {} is out of bounds.")
    return target, ignored


@family.serves("nn.cross_entropy_loss nn.nll_loss_nd")
def _classify(
    op: Op,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    smoothing: float = 0.0,
) -> Any:
    """Over split classes, only a few numbers for each sample travel."""
    dim = int(input.ndim > 1)
    if not input.ndim or not (classes := input.shape[dim]):
        return NotImplemented
    if weight is not None and weight.shape != (classes,):
        raise RuntimeError(
            f"weight tensor should be defined either for all {classes} classes or no classes, but "
            f"got weight tensor of shape: {list(weight.shape)}"
        )
    from_logits = op.__name__ == "cross_entropy_loss"
    soft = from_logits and target.shape == input.shape
    # On stand-ins, torch checks the other arguments and shows the dtype, under autocast too.
    model = op(
        input.new_zeros(1, 1),
        target.new_zeros(1, 1) if soft else input.new_zeros(1, dtype=torch.int64),
        weight if weight is None else weight.new_ones(1),
        *(reduction, ignore_index, smoothing)[: 2 + from_logits],
    )
    if not soft:
        axes = groups_of(input, target, weight)
        target, ignored = _class_targets(input, target, ignore_index, axes)
    scores = cast(input, torch.promote_types(model.dtype, torch.float32))
    scores = scores.log_softmax(dim) if from_logits else scores

    def over_classes(terms: Tensor) -> Tensor:
        if weight is not None:
            terms = terms * weight.view(classes, *[1] * (input.ndim - dim - 1))
        return terms.sum(dim)

    if soft:
        target = target * (1 - smoothing) + smoothing / classes if smoothing > 0 else target
        return _reduced(-over_classes(scores * target), reduction).to(model.dtype)
    losses, shares = -pick(scores, dim, target.unsqueeze(dim)).squeeze(dim), ~ignored
    if weight is not None:
        shares = _weights_of(target, weight).to(scores.dtype).masked_fill(ignored, 0)
        losses = losses * shares
    if smoothing > 0:
        losses = losses * (1 - smoothing) - over_classes(scores) * (smoothing / classes)
    losses = losses.masked_fill(ignored, 0)
    if reduction == _NONE:
        losses = losses.to(model.dtype)
        # The kernels take 2 dims or 4, and torch reshapes any other input around them.
        return losses if input.ndim in (1, 2, 4) or smoothing > 0 else viewed(losses)
    total = losses.sum()
    return (total / shares.sum() if reduction == _MEAN else total).to(model.dtype)


@family.serves("F.linear_cross_entropy", otherwise=rules.composite)
def _linear_cross_entropy(
    op: Op,
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    options: Any = None,
    **kwargs: Any,
) -> Any:
    if options is None:
        return NotImplemented
    # The options only choose a kernel that saves memory, and it needs all the classes.
    chunked = target.dtype is torch.int64 and linear_weight.ndim == 2
    chunked = chunked and not kwargs.get("label_smoothing")
    if chunked and kwargs.get("weight") is not None:
        kwargs["weight"] = kwargs["weight"].detach()  # that kernel gives it no gradient
    if chunked:  # and it takes the class weights and the bias in any dtype
        kwargs = rules.map_tensors(lambda x: x.to(input.dtype), kwargs)
    loss = op(input, linear_weight, target, **kwargs)
    return viewed(loss) if chunked and input.ndim == 1 else loss


def _ctc_dims(log_probs: Tensor, *args: Any) -> Dims:
    per_sample = dict.fromkeys(rules.tensors_in(args), (0,))
    return Dims({log_probs: [None, 0], **per_sample}, [0], pad=True)


_ctc_by_sample = rules.lift(torch.ctc_loss, _ctc_dims)


@family.serves("ctc_loss")
def _ctc_loss(
    op: Op,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: int = _MEAN,
    zero_infinity: bool = False,
) -> Any:
    if log_probs.ndim != 3:
        return NotImplemented
    axes = groups_of(log_probs, targets, input_lengths, target_lengths)
    frames, lengths = (
        full_tensor(x) if isinstance(x, Tensor) else torch.tensor(x, device="cpu")
        for x in (input_lengths, target_lengths)
    )
    if targets.ndim == 1:
        targets = pad_sequence(list(full_tensor(targets).split(lengths.tolist())), batch_first=True)
    for name, x, most in ("input", frames, len(log_probs)), ("target", lengths, targets.shape[1]):
        message = f"Expected {name}_lengths to be from 0 to {most}, but one is {{}}"
        check_range("ctc_loss", x, 0, most, axes, RuntimeError, message)
    losses = _ctc_by_sample(log_probs, targets, frames, lengths, blank, _NONE, zero_infinity)
    if reduction == _MEAN:
        losses = losses / lengths.clamp(min=1).to(losses.device)
    return _reduced(losses, reduction)
