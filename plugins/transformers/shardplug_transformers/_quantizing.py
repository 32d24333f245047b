"""`quantize=`: another plugin quantizes the model, and its weights as they are read."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

import shardplug
from shardplug_transformers._stored import Stored

# The weights that are read and quantized at a time.
_CHUNK = 2**17

_Packer = Callable[[Tensor], Tensor]


def quantize(model: nn.Module, scheme: object) -> Mapping[str, tuple[str, _Packer]]:
    """Quantize a model that is on the meta device, and return what `shardplug_quantize` gives."""
    if not isinstance(scheme, str):
        raise TypeError(f"quantize must be a scheme such as 'int8' or 'int4', not {scheme!r}")
    hooks = shardplug.op_table().hooks("shardplug_quantize")
    for hook in hooks.values():
        if (made := hook(model, scheme)) is not None:
            return made
    raise ValueError(
        f"no plugin quantizes to {scheme!r}. shardplug-quant has 'int8' and 'int4', to which a "
        "group size can be added, as in 'int4-g64'" + ("" if hooks else ". Install it")
    )


def quantize_sources(model: nn.Module, scheme: object, sources: dict[str, Stored]) -> None:
    """Quantize the model, and add a source for each of its new tensors."""
    dense = {path: (x.shape, x.dtype) for path, x in model.named_parameters(remove_duplicate=False)}
    made, groups = quantize(model, scheme), dict[str, int]()
    for path, (weight, _) in made.items():
        ratio = dense[weight][0][1] // model.get_parameter(path).shape[1]
        groups[weight] = math.lcm(groups.get(weight, 1), ratio)
    for path, (weight, pack) in made.items():
        if weight in sources:  # of tied weights, the files have one
            source, like = (
                replace(sources[weight], dtype=dense[weight][1]),
                model.get_parameter(path),
            )
            sources[path] = _packed(source, like, pack, groups[weight])


def _packed(source: Stored, like: Tensor, pack: _Packer, group_size: int) -> Stored:
    ratio = source.shape[1] // like.shape[1]

    def fill(out: Tensor, at: Sequence[int]) -> None:
        # A box may end inside a group, as when it is fully sharded, but whole groups are packed.
        first = at[1] * ratio // group_size * group_size
        width = math.ceil((at[1] + out.shape[1]) * ratio / group_size) * group_size - first
        step = max(1, _CHUNK // max(width, 1))
        for start in range(0, len(out) if out.numel() else 0, step):
            part = out[start : start + step]
            dense = torch.empty(len(part), width, dtype=source.dtype, device="cpu")
            source.fill(dense, [at[0] + start, first])
            part.copy_(pack(dense).narrow(1, at[1] - first // ratio, part.shape[1]))

    return replace(source, shape=like.shape, dtype=like.dtype, fill=fill)
