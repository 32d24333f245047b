"""`quantize=`: another plugin quantizes the model, and its weights as they are read."""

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
    dtypes = {path: x.dtype for path, x in model.named_parameters(remove_duplicate=False)}
    for path, (weight, pack) in quantize(model, scheme).items():
        if weight in sources:  # of tied weights, the files have one
            sources[path] = _packed(
                sources[weight], dtypes[weight], model.get_parameter(path), pack
            )


def _packed(source: Stored, dtype: torch.dtype, like: Tensor, pack: _Packer) -> Stored:
    ratio = source.shape[1] // like.shape[1]

    def fill(out: Tensor, at: Sequence[int]) -> None:
        width = out.shape[1] * ratio
        step = max(1, _CHUNK // max(width, 1))
        for start in range(0, len(out) if width else 0, step):
            part = out[start : start + step]
            dense = torch.empty(len(part), width, dtype=dtype, device="cpu")
            source.fill(dense, [at[0] + start, at[1] * ratio])
            part.copy_(pack(dense))

    return replace(source, shape=like.shape, dtype=like.dtype, fill=fill)
