"""Convolution, pooling and resampling: by batch or by channel, with the spatial dims whole."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardplug import rules
from shardplug.rules import Dims, Label
from shardplug_ops._checks import fallible
from shardplug_ops._family import Family, Op, is_autocast
from shardplug_ops._labels import apart_from, if_channels_last, is_split_on, leading, present
from shardplug_ops._local import unviewed

family = Family()


def _is_transposed(op: Op) -> bool:
    return "transpose" in op.__name__


def _convolve(op: Op, input: Tensor, weight: Tensor, bias: Any, *args: Any, **kwargs: Any) -> Any:
    return op(input, weight, bias, *args, **kwargs)


def _convolve_dims(
    op: Op, input: Tensor, weight: Tensor, bias: Any, *args: Any, **kwargs: Any
) -> Dims:
    batch: list[Label] = ["batch"] * (input.ndim == weight.ndim)
    like = if_channels_last(input, weight) if batch else None
    if kwargs["groups"] != 1:
        return Dims({input: batch}, batch, like=like, pad=True)
    channels: list[Label] = ["in", "out"] if _is_transposed(op) else ["out", "in"]
    inputs = present((input, [*batch, "in"]), (weight, channels), (bias, ["out"]))
    return Dims(inputs, [*batch, "out"], summed=["in"], added=[bias], like=like, pad=True)


def _convolve_groups(
    op: Op, input: Tensor, weight: Tensor, bias: Any, *args: Any, **kwargs: Any
) -> Any:
    """Convolve operands whose channels are unflattened into groups, which may then be split."""
    dim, groups = int(input.ndim == weight.ndim), len(weight)
    flat = (
        input.flatten(dim, dim + 1),
        weight.flatten(0, 1),
        bias if bias is None else bias.flatten(),
    )
    return op(*flat, *args, **kwargs, groups=groups).unflatten(dim, (groups, -1))


def _groups_dims(
    op: Op, input: Tensor, weight: Tensor, bias: Any, *args: Any, **kwargs: Any
) -> Dims:
    labels: list[Label] = ["batch", "group"] if input.ndim == weight.ndim else ["group"]
    return Dims(present((input, labels), (weight, ["group"]), (bias, ["group"])), labels, pad=True)


def _conv_dims(
    op: Op, input: Tensor, weight: Tensor, bias: Any = None, *args: Any, **kwargs: Any
) -> Dims:
    """With groups, each group's channels go together."""
    groups = args[3] if len(args) > 3 else kwargs.get("groups", 1)
    if groups == 1:
        return _convolve_dims(op, input, weight, bias, groups=1)
    batch: list[Label] = ["batch"] * (input.ndim == weight.ndim)
    rows = rules.Ratio("group", len(weight) // groups)
    taken = rules.Ratio("group", input.shape[len(batch)] // groups)
    made = rules.Ratio("group", weight.shape[1]) if _is_transposed(op) else rows
    inputs = present((input, [*batch, taken]), (weight, [rows]), (bias, [made]))
    return Dims(inputs, [*batch, made], added=[bias])


_by_channel = rules.lift(_convolve, _convolve_dims)
_by_group = rules.lift(_convolve_groups, _groups_dims)


@family.serves(
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d", dims=_conv_dims
)
def _conv(
    op: Op, input: Tensor, weight: Tensor, bias: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if bias is not None and bias.dtype is not input.dtype and not is_autocast(input):
        return NotImplemented  # torch picks its kernel by size, and only some kernels refuse this
    names = ["stride", "padding", "output_padding" if _is_transposed(op) else "dilation", "groups"]
    options = {**dict(zip([*names, "dilation"], args, strict=False)), **kwargs}
    groups, dim = options.pop("groups", 1), int(input.ndim == weight.ndim)
    by_group = groups > 1 and (is_split_on(input, [dim]) or is_split_on(weight, [0]))
    if not by_group or not input.numel():
        return _by_channel(op, input, weight, bias, **options, groups=groups)
    input, weight = input.unflatten(dim, (groups, -1)), weight.unflatten(0, (groups, -1))
    bias = bias if bias is None else bias.unflatten(0, (groups, -1))
    out = _by_group(op, input, weight, bias, **options).flatten(dim, dim + 1)
    return unviewed(out) if dim else out  # torch removes the batch dim that it added by a view


def _spatial(core: int, input: Tensor, *args: Any, **kwargs: Any) -> Dims:
    """The last `core` dims stay whole, in the input and in the indices of an unpooling."""
    labels = leading(input, core)
    alike = [x for x in rules.tensors_in((input, args, kwargs)) if x.ndim == input.ndim]
    like = if_channels_last(input) if len(labels) == 2 else None
    return Dims(dict.fromkeys(alike, labels), labels, like=like, pad=True)


_POOLS = """
    F.adaptive_avg_pool{0}d F.adaptive_max_pool{0}d F.adaptive_max_pool{0}d_with_indices
    F.avg_pool{0}d F.lp_pool{0}d F.max_pool{0}d F.max_pool{0}d_with_indices max_pool{0}d
"""
for _core, _others in {
    1: "adaptive_max_pool1d max_pool1d_with_indices",
    2: "F.fold",
    3: "F.unfold pixel_shuffle pixel_unshuffle",
}.items():
    family.describes(f"{_POOLS.format(_core)} {_others}")(functools.partial(_spatial, _core))
# These reject an index that lies outside the result.
for _core, _names in {
    1: "F.max_unpool1d",
    2: "F.max_unpool2d nn.max_unpool2d",
    3: "F.max_unpool3d nn.max_unpool3d",
}.items():
    family.rule(
        fallible(rules.labelled, only_on_cpu=True), _names, functools.partial(_spatial, _core)
    )


@family.describes("F.interpolate")
def _interpolate(input: Tensor, *args: Any, **kwargs: Any) -> Dims:
    return _spatial(input.ndim - 2, input)


@family.describes("channel_shuffle native_channel_shuffle")
def _across_channels(input: Tensor, *args: Any, **kwargs: Any) -> Dims:
    labels = apart_from(input, [1])
    return Dims({input: labels}, labels, pad=True)


@family.describes(
    "F.local_response_norm",
    otherwise=lambda input, *args, **kwargs: NotImplemented if input.numel() else input,
    mesh=True,
)
def _response(input: Tensor, *args: Any, **kwargs: Any) -> Dims | None:
    """Torch returns an empty input as it is."""
    return _across_channels(input) if input.numel() or input.ndim < 3 else None


@family.describes("F.grid_sample grid_sampler grid_sampler_2d grid_sampler_3d")
def _grid_sample(input: Tensor, grid: Tensor, *args: Any, **kwargs: Any) -> Dims:
    points = leading(grid, 1)[1:]
    inputs = present((input, ["batch", "channel"]), (grid, ["batch", *points]))
    return Dims(inputs, ["batch", "channel", *points], pad=True)


def _own_grids(theta: Tensor, size: Any, align_corners: Any = None) -> Tensor:
    return F.affine_grid(theta, [len(theta), *size[1:]], align_corners)


@family.describes("F.affine_grid", local=_own_grids)
def _affine_grid(theta: Tensor, size: Any, align_corners: Any = None) -> Dims | None:
    return Dims({theta: [0]}, [0], pad=True) if len(theta) == size[0] else None


def _pool_at(op: Op, input: Tensor, samples: Tensor, *args: Any, **kwargs: Any) -> Any:
    return op(input, *args, **kwargs, _random_samples=samples)


def _pool_at_dims(op: Op, input: Tensor, samples: Tensor, *args: Any, **kwargs: Any) -> Dims:
    labels = leading(input, samples.shape[-1])
    return Dims({input: labels, samples: [None, *labels][-2:]}, labels, pad=True)


_pool_by_samples = rules.lift(_pool_at, _pool_at_dims)


@family.serves("""
    F.fractional_max_pool2d F.fractional_max_pool2d_with_indices
    F.fractional_max_pool3d F.fractional_max_pool3d_with_indices
""")
def _fractional(
    op: Op, input: Tensor, *args: Any, _random_samples: Any = None, **kwargs: Any
) -> Any:
    if _random_samples is None:
        core = 3 if "3d" in op.__name__ else 2
        shape = (1, *input.shape[:-core])[-2:]
        _random_samples = torch.rand(*shape, core, dtype=input.dtype, device=input.device)
    return _pool_by_samples(op, input, _random_samples, *args, **kwargs)
