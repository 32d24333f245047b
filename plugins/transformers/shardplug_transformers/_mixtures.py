"""One all-reduce for a mixture that has shared experts.

Left to dispatch, the routed experts are summed over the ranks before they are weighted, with a row
for each token and expert, and the shared expert is summed apart. Here the sums stay pending.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import shardplug
from shardplug import PartialTensor, Split, layout_of

# What the `forward` of Qwen's mixtures names. Any other code is left as it is.
_GATED = {"shape", "view", "shared_expert", "gate", "experts", "F", "sigmoid", "reshape"}
_GATED |= {"shared_expert_gate"}
_ADAPTED = "_shardplug_keeps_sums_pending"


def sum_mixtures_once(root: nn.Module) -> None:
    for block in root.modules():
        children = dict(block.named_children())
        is_mixture = hasattr(children.get("experts"), "has_gate")
        if is_mixture and any("shared" in name for name in children):
            _wrap(type(children["experts"]), _experts)
            forward = type(block).forward
            names = set(getattr(getattr(forward, "__code__", None), "co_names", ()))
            if names == _GATED and forward.__module__.startswith("transformers.models."):
                _wrap(type(block), _gated_block)


def _wrap(kind: Any, replacement: Callable[..., Tensor | None]) -> None:
    """Have `replacement` serve the calls that it can. It returns None for the others."""
    if hasattr(original := kind.forward, _ADAPTED):
        return

    @functools.wraps(original)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        usual = kwargs or torch.compiler.is_compiling()
        result = None if usual else replacement(self, original, *args)
        return original(self, *args, **kwargs) if result is None else result

    vars(forward)[_ADAPTED] = True
    kind.forward = forward


def _experts(experts: Any, forward: Callable[..., Tensor], *args: Any) -> Tensor | None:
    """Run the experts on this rank's hidden features, which gives a term of their weighted sum."""
    split = _hidden_split(experts)
    if split is None or len(args) != 3 or any(map(layout_of, args)):
        return None
    hidden, chosen, weights = args
    part = copy.copy(experts)
    vars(part).update({name: x.local_tensor() for name, x in experts.named_parameters()})
    hidden, weights = (shardplug.replicated(x, split.group) for x in (hidden, weights))
    return PartialTensor.from_local(forward(part, hidden, chosen, weights), split.group)


def _hidden_split(experts: Any) -> Split | None:
    """How the hidden features are split, if that is all and the result is a sum over them."""
    from transformers.integrations import moe

    first = "gate_up_proj" if experts.has_gate else "up_proj"
    tensors = dict(experts.named_parameters()) | dict(experts.named_buffers())
    if tensors.keys() != {first, "down_proj"} or getattr(experts, "has_post_expert_norm", False):
        return None
    up, down = (layout_of(getattr(experts, name)) for name in (first, "down_proj"))
    if not (up and down and len(up.cuts) == len(down.cuts) == 1):
        return None
    (up_dim, up_split), (down_dim, split) = *up.cuts, *down.cuts
    weight = tensors["down_proj"]
    device = weight.device.type
    autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    fits = (
        experts.config._experts_implementation in ("grouped_mm", "batched_mm", "auto")
        and type(experts)._apply_gate is getattr(moe, "_default_apply_gate", None)
        and (up_dim, down_dim) == ((2, 1) if experts.is_transposed else (1, 2))
        and up_split is Split([*split.runs()] * (1 + experts.has_gate), split.group)
        and "storage" not in (*up.roles.values(), *down.roles.values())
        # The kernel takes rows of whole 16 bytes, and in float16 a term could overflow.
        and all(size and not size * weight.itemsize % 16 for size in split.sizes)
        and torch.float16 not in (weight.dtype, autocast and torch.get_autocast_dtype(device))
    )
    return split if fits else None


def _gated_block(block: Any, forward: Callable[..., Tensor], hidden: Tensor) -> Tensor | None:
    """Scale the shared expert before its last product, since scaling its result takes its sum."""
    shared = block.shared_expert
    last = getattr(shared, "down_proj", None)
    if type(last) is not nn.Linear or last.bias is not None or not layout_of(last.weight):
        return None
    # Hooks would see scaled values.
    is_watched = shared._forward_hooks or last._forward_hooks or last._forward_pre_hooks
    if is_watched or layout_of(hidden) or _hidden_split(block.experts) is None:
        return None
    rows = hidden.view(-1, hidden.shape[-1])
    scale = block.shared_expert_gate(rows).sigmoid()
    with last.register_forward_pre_hook(lambda _, args: (args[0] * scale,)):
        common = shared(rows)
    _, weights, chosen = block.gate(rows)
    return (block.experts(rows, chosen, weights) + common).reshape(hidden.shape)
