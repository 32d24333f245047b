"""Normalisations. Torch's kernel runs where it can; else statistics are reduced across ranks."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shardplug import full_tensor, rules
from shardplug.rules import Dims
from shardplug_ops._family import Family, Op
from shardplug_ops._labels import apart_from, if_channels_last, is_split_on, leading, present
from shardplug_ops._local import unviewed, viewed
from shardplug_ops._reducing import crosses_ranks, widened

family = Family()
# These check their arguments against the global shape, and then call the ops below.
family.rule(
    rules.composite, "F.batch_norm F.group_norm F.instance_norm F.layer_norm F.normalize F.rms_norm"
)


def _moments(x: Tensor, dims: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The biased variance and the mean, with their dims kept."""
    if not dims:
        return torch.zeros_like(x), x
    return torch.var_mean(x, list(dims), correction=0, keepdim=True)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _one_element(*tensors: Tensor | None) -> list[Any]:
    """Make tiny operands, on which a kernel shows its dtypes and errors, under autocast too."""
    return [x if x is None else x.new_ones(1) for x in tensors]


def _layer_dims(input: Tensor, shape: Sequence[int], *args: Any) -> Dims:
    labels = leading(input, len(shape))
    return Dims({input: labels}, labels)


def _feature_dims(
    op: Op, input: Tensor, normalized_shape: Sequence[int], *args: Any, **kwargs: Any
) -> Dims:
    """The features may be split too, since only their statistics travel."""
    labels = range(input.ndim)
    features = labels[input.ndim - len(normalized_shape) :]
    affine = dict.fromkeys(rules.tensors_in((args, kwargs)), features)
    return Dims({input: labels, **affine}, labels, coupled=features)


def _channel_dims(op: Op, input: Tensor, *args: Any, **kwargs: Any) -> Dims:
    vectors = dict.fromkeys(rules.tensors_in((args, kwargs)), (1,))
    return Dims({input: [None, 1], **vectors}, [None, 1])


def _group_dims(op: Op, input: Tensor, num_groups: int, *args: Any, **kwargs: Any) -> Dims:
    """Each group's channels go together. One group is a norm over all of them."""
    if num_groups == 1:
        return replace(_channel_dims(op, input, *args, **kwargs), coupled=[1])
    channels = rules.Ratio("group", input.shape[1] // num_groups)
    vectors = dict.fromkeys(rules.tensors_in((args, kwargs)), (channels,))
    return Dims({input: [0, channels], **vectors}, [0, channels])


_LAYER_KERNELS = {
    op: rules.lift(op, _layer_dims)
    for op in (torch.layer_norm, torch.native_layer_norm, torch.rms_norm)
}


def _split_features(input: Tensor, shape: Sequence[int], *parameters: Any) -> list[int]:
    """The normalised dims, if one of them is split."""
    dims = list(range(input.ndim - len(shape), input.ndim))
    if not is_split_on(input, dims) or not input.numel():
        return []
    shapes = [input.shape[-len(shape) :], *(x.shape for x in parameters if x is not None)]
    if any(own != tuple(shape) for own in shapes):
        raise RuntimeError(
            f"Given normalized_shape={list(shape)}, the input must end in it and the weight "
            f"and bias must have it, but they have {', '.join(str(list(own)) for own in shapes)}"
        )
    return dims


@family.serves("layer_norm native_layer_norm", dims=_feature_dims)
def _layer_norm(
    op: Op,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Any:
    if not (dims := _split_features(input, normalized_shape, weight, bias)):
        return _LAYER_KERNELS[op](input, normalized_shape, weight, bias, eps)
    model = op(*_one_element(input), [1], *_one_element(weight, bias), eps)
    x = widened(input)
    var, mean = _moments(x, dims)
    scale = (var + eps).rsqrt()
    return _typed_as(
        model, _affine((x - mean) * scale, weight, bias), mean.detach(), scale.detach()
    )


def _typed_as(model: Any, out: Tensor, *statistics: Tensor) -> Any:
    """`out`, or for a `native_` op the statistics too."""
    if isinstance(model, Tensor):
        return out.to(model.dtype)
    values = out, *statistics
    return tuple(x.to(like.dtype) for x, like in zip(values, model, strict=True))


@family.serves("rms_norm", dims=_feature_dims)
def _rms_norm(
    op: Op,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    if not (dims := _split_features(input, normalized_shape, weight)):
        return _LAYER_KERNELS[op](input, normalized_shape, weight, eps)
    model = op(*_one_element(input), [1], *_one_element(weight), eps)
    x = widened(input)
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    scale = (x.square().mean(dims, keepdim=True) + eps).rsqrt()
    return _typed_as(model, _affine(x * scale, weight, None))


def _per_channel(input: Tensor, *vectors: Tensor | None) -> list[Any]:
    """Each vector, shaped to broadcast along the channels."""
    channels = input.shape[1]
    for x in vectors:
        if x is not None and x.shape != (channels,):
            raise RuntimeError(
                f"expected a vector with an element for each of {channels} channels, but got the "
                f"shape {list(x.shape)}"
            )
    return [x if x is None else x.view(channels, *[1] * (input.ndim - 2)) for x in vectors]


def _by_sample(input: Tensor, *args: Any) -> Dims:
    return Dims({input: [0]}, [0], like=if_channels_last(input))


def _group_kernel(input: Tensor, weight: Any, bias: Any, groups: int, eps: float) -> Any:
    sizes = input.shape[0], input.shape[1], math.prod(input.shape[2:])
    return torch.native_group_norm(input.contiguous(), weight, bias, *sizes, groups, eps)


_group_norm_locally = rules.lift(torch.group_norm, _by_sample)
_native_group_norm_locally = rules.lift(_group_kernel, _by_sample)


def _spans_ranks(input: Tensor) -> bool:
    """Whether a sample is spread over ranks."""
    return crosses_ranks(input, list(range(1, input.ndim)))


def _grouped(input: Tensor, weight: Any, bias: Any, groups: int, eps: float) -> tuple[Any, ...]:
    # Statistics are taken by channel and then merged, so no group need lie on one rank.
    batch, channels = input.shape[:2]
    if groups < 1 or channels % groups:
        raise RuntimeError(f"the {channels} channels are not divisible by num_groups={groups}")
    x = widened(input)
    variances, means = (y.reshape(batch, groups, -1) for y in _moments(x, range(2, x.ndim)))
    between, mean = _moments(means, [2])
    scale = (variances.mean(2, keepdim=True) + between + eps).rsqrt()
    shape = batch, channels, *[1] * (x.ndim - 2)
    shift, factor = (y.expand(means.shape).reshape(shape) for y in (mean, scale))
    out = _affine((x - shift) * factor, *_per_channel(x, weight, bias))
    return out, unviewed(mean.squeeze(2)), unviewed(scale.squeeze(2))


@family.serves("group_norm", dims=_group_dims)
def _group_norm(
    op: Op,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    if not _spans_ranks(input):
        return _group_norm_locally(input, num_groups, weight, bias, eps)
    model = op(input.new_ones(1, 1), 1, *_one_element(weight, bias))
    return _typed_as(model, *_grouped(input, weight, bias, num_groups, eps))


@family.serves("native_group_norm")
def _native_group_norm(
    op: Op, input: Tensor, weight: Any, bias: Any, N: int, C: int, HxW: int, group: int, eps: float
) -> Any:
    if input.shape[:2] != (N, C) or math.prod(input.shape[2:]) != HxW:
        return NotImplemented
    if not _spans_ranks(input):
        return _native_group_norm_locally(input, weight, bias, group, eps)
    model = op(input.new_ones(1, 1), *_one_element(weight, bias), 1, 1, 1, 1, eps)
    return _typed_as(model, *_grouped(input, weight, bias, group, eps))


def _by_channel(
    input: Tensor, weight: Any, bias: Any, mean: Any, var: Any, training: bool, *args: Any
) -> Dims:
    labels = [None, 1] if training else apart_from(input, [])
    vectors = present(*((x, [1]) for x in (weight, bias, mean, var)))
    return Dims({input: labels, **vectors}, labels, like=if_channels_last(input), pad=True)


_batch_norm_locally = rules.lift(torch.batch_norm, _by_channel)


def _by_own_statistics(
    input: Tensor,
    dims: Sequence[int],
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalise each channel over `dims`, and update the running statistics."""
    weight, bias, *_ = _per_channel(input, weight, bias, running_mean, running_var)
    x = widened(input)
    var, mean = _moments(x, dims)
    count = math.prod(x.shape[dim] for dim in dims)
    with torch.no_grad():
        for running, value in (running_mean, mean), (running_var, var * count / (count - 1)):
            if running is not None:
                value = value.flatten(1).mean(0)
                running.copy_(running * (1 - momentum) + value * momentum)
    scale = (var + eps).rsqrt()
    out = _affine((x - mean) * scale, weight, bias)
    return out, mean.flatten().detach(), scale.flatten().detach()


@family.serves("batch_norm instance_norm native_batch_norm", dims=_channel_dims)
def _batch_norm(
    op: Op,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool = True,
) -> Any:
    vectors = weight, bias, running_mean, running_var
    native = op is torch.native_batch_norm
    if input.ndim < 2 and op is torch.batch_norm and not input.numel():
        return input.clone()
    if input.ndim < 2 or (running_mean is None) != (running_var is None):
        return NotImplemented
    if op is torch.instance_norm:
        input = input.contiguous()  # as torch does, so that the result is too
    if training and input.numel():
        settings = (True, momentum, eps) if native else (True, momentum, eps, cudnn_enabled)
        model = op(input.new_ones(1, 1, 2), *_one_element(*vectors), *settings)
        dims = [0] * (op is not torch.instance_norm) + list(range(2, input.ndim))
        out = _typed_as(model, *_by_own_statistics(input, dims, *vectors, momentum, eps))
        return viewed(out) if op is torch.instance_norm else out
    if training and (native or op is torch.instance_norm):
        return NotImplemented
    # Given a contiguous input, as a shard may be, the backward kernel ignores the vectors' strides.
    vectors = rules.map_tensors(Tensor.contiguous, vectors)
    out = _batch_norm_locally(input, *vectors, training, momentum, eps, cudnn_enabled)
    if not native:
        return viewed(out) if op is torch.instance_norm else out
    # What the kernel saves when it is not training depends on the device.
    running = rules.map_tensors(full_tensor, (running_mean, running_var))
    _, *saved = op(input.new_ones(1, input.shape[1]), None, None, *running, False, momentum, eps)
    return out, *saved
