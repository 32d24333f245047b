"""Lays a test's inputs out in memory, and finds which of them a result aliases.

None of this calls an op on a sharded tensor, because the plugins that serve those are under test.
"""

from collections.abc import Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor

from shardplug import ShardedTensor, layout_of
from shardplug.errors import AliasError
from shardplug.rules import View

Strides = Literal["transposed", "sliced", "offset", "expanded"]


def writable(x: Tensor, strides: Strides | None = None) -> Tensor:
    """A differentiable copy that is neither a leaf nor a view. It may get unusual `strides`.

    For "expanded", `x` must already have the values that `as_expanded` gives it.
    """
    layout, shape = layout_of(x), x.shape
    if strides is None or not shape or not x.numel():
        if layout is None:
            return x.clone()
        form = layout.local_shape, layout.local_strides
        return View(layout.fresh, lambda local: local.new_empty_strided(*form).copy_(local))(x)

    def copy(local: Tensor) -> Tensor:
        result = local.clone()
        result.data = _restrided(local.detach(), strides, shape)
        return result

    if layout is None:
        return copy(x)
    whole = _restrided(torch.empty(shape, dtype=torch.bool, device="cpu"), strides, shape)
    return View(layout.with_strides(whole.stride()), copy)(x)


def as_expanded(x: Tensor) -> Tensor:
    """A plain tensor's first slice, repeated along its first dim that is longer than 1."""
    return _restrided(x.detach(), "expanded", x.shape).contiguous() if x.numel() > 1 else x


def _restrided(x: Tensor, strides: Strides, whole: Sequence[int]) -> Tensor:
    """The values of `x`, which is part of a tensor of the shape `whole`, in new memory."""
    if strides == "transposed":
        return x.new_empty(x.shape[::-1]).permute(*reversed(range(x.ndim))).copy_(x)
    if strides == "sliced":
        return x.new_zeros([*x.shape[:-1], 2 * x.shape[-1] + 1])[..., 1::2].copy_(x)
    if strides == "offset":
        return x.new_zeros(x.numel() + 1)[1:].view(x.shape).copy_(x)
    dim = next((dim for dim, length in enumerate(whole) if length > 1), 0)
    first = x.narrow(dim, 0, min(x.shape[dim], 1))
    return first.clone(memory_format=torch.contiguous_format).expand(x.shape)


def aliased(results: Mapping[str, Tensor], inputs: Mapping[str, Tensor]) -> dict[str, str | None]:
    """For each result, the input whose memory it shares, or "" if there is none.

    It is None where this rank holds no element, and so cannot tell. A guarded copy counts as an
    alias of its base. This marks the inputs as written, so it must follow the backward pass.
    """
    parts = {name: _local(x) for name, x in results.items() if x.layout is torch.strided}
    found: dict[str, str | None] = {name: "" if x.numel() else None for name, x in parts.items()}
    for source, given in inputs.items():
        if given.layout is not torch.strided:
            continue
        base = _local(given)
        torch.autograd.graph.increment_version(base)  # which outdates its guarded copies
        for name in (name for name, known in found.items() if known == ""):
            shares = parts[name].untyped_storage() is base.untyped_storage()
            if shares or _is_outdated(results[name]):
                found[name] = source
    return found


def _local(x: Tensor) -> Tensor:
    return x.local_tensor() if isinstance(x, ShardedTensor) else x


def _is_outdated(x: Tensor) -> bool:
    try:
        _local(x)
    except AliasError:
        return True
    return False
