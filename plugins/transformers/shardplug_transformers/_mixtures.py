"""One all-reduce for a mixture that has shared experts.

Left to dispatch, the routed experts are summed over the ranks before they are weighted, with a row
for each token and expert, and the shared expert is summed apart. Here each rank runs the experts'
own code on its hidden features. The result is a pending sum, to which the model adds the other.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardplug import Layout, PartialTensor, Split, layout_of, to_local

# What the `forward` of Qwen's mixtures names. Any other code is left as it is.
_GATED = {"shape", "view", "shared_expert", "gate", "experts", "F", "sigmoid", "reshape"}
_GATED |= {"shared_expert_gate"}
_ADAPTED = "_shardplug_keeps_sums_pending"
_KERNELS = ("grouped_mm", "batched_mm", "auto", "eager", None)


def sum_mixtures_once(root: nn.Module) -> None:
    """Adapt the experts that are beside a shared one, or one level below it, as in Granite."""
    for block in root.modules():
        children = dict(block.named_children())
        if not any("shared" in name for name in children):
            continue
        for parent in (block, *children.values()):
            experts: Any = parent._modules.get("experts")
            if hasattr(experts, "has_gate") and _gates_by_feature(experts):
                _wrap(type(experts), _experts)
                vars(experts)[_ADAPTED] = True
        forward = type(block).forward
        names = set(getattr(getattr(forward, "__code__", None), "co_names", ()))
        if names == _GATED and forward.__module__.startswith("transformers.models."):
            _wrap(type(block), _gated_block)


def _gates_by_feature(experts: Any) -> bool:
    """Whether the experts' activation gives for some hidden features what it gives them in all."""
    from transformers.integrations import moe

    if type(experts)._apply_gate is getattr(moe, "_default_apply_gate", None):
        return True
    rows = torch.linspace(-2, 3, 16, dtype=torch.float32, device="cpu").view(2, 8)
    try:
        return torch.allclose(experts._apply_gate(rows)[:, ::2], experts._apply_gate(rows[:, ::2]))
    except (RuntimeError, ValueError):  # it needs the real width, or has weights
        return False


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
    """Run the experts on this rank's tokens and hidden features, which gives a term of the sum."""
    cuts = _hidden_cuts(experts)
    if cuts is None or len(args) != 3 or any(x.ndim != 2 for x in args):
        return None
    group = cuts["down_proj"].group
    layout = layout_of(args[0])
    by_token = [x for x in layout.cuts if x[0] == 0 and x[1].group is not group] if layout else []
    axes = [group, *(split.group for _, split in by_token)]
    part = copy.copy(experts)
    for name, cut in cuts.items():
        vars(part)[name] = to_local(getattr(experts, name), cut, sum_gradient_over=axes[1:])
    inputs = [
        to_local(x, Layout.from_cuts(x.shape, by_token), sum_gradient_over=axes) for x in args
    ]
    if not (count := len(inputs[0])):  # an idle rank must still pass gradients on
        inputs = [F.pad(x, (0, 0, 0, 1)) for x in inputs]
    term = _with_a_kernel_that_fits(part, forward, *inputs)[:count]
    return PartialTensor.from_local(term, group, Layout.from_cuts(args[0].shape, by_token))


def _with_a_kernel_that_fits(
    part: Any, forward: Callable[..., Tensor], hidden: Tensor, *routing: Tensor
) -> Tensor:
    """The grouped kernel takes only rows of whole 16 bytes. For others, run the eager loop."""
    weight = part.down_proj
    size = weight.shape[1 if part.is_transposed else 2] * weight.itemsize
    if (size and not size % 16) or part.config._experts_implementation not in (
        "grouped_mm",
        "auto",
    ):
        return forward(part, hidden, *routing)
    with torch.autocast(hidden.device.type, enabled=False):  # as in the kernel
        out: Tensor = inspect.unwrap(forward)(part, hidden.to(weight.dtype), *routing)
    return out.to(hidden.dtype)


def _hidden_cuts(experts: Any) -> dict[str, Layout] | None:
    """The weights' cuts by hidden feature. None unless the result is a sum over those alone."""
    if _ADAPTED not in vars(experts) or getattr(experts, "has_post_expert_norm", False):
        return None
    first = "gate_up_proj" if experts.has_gate else "up_proj"
    tensors = dict(experts.named_parameters()) | dict(experts.named_buffers())
    if tensors.keys() != {first, "down_proj"}:
        return None
    up, down = (_working_cut(getattr(experts, name)) for name in (first, "down_proj"))
    if not (up and down):
        return None
    (up_dim, up_split), (down_dim, split) = *up.cuts, *down.cuts
    weight = tensors["down_proj"]
    dtypes = weight.dtype, torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    fits = (
        experts.config._experts_implementation in _KERNELS
        and (up_dim, down_dim) == ((2, 1) if experts.is_transposed else (1, 2))
        and up_split is Split([*split.runs()] * (1 + experts.has_gate), split.group)
        # On the CPU, dispatch redoes a float16 term that overflows, and this code would not.
        and not (weight.is_cpu and torch.float16 in dtypes)
    )
    return {first: up, "down_proj": down} if fits else None


def _working_cut(weight: Tensor) -> Layout | None:
    """The layout of the one cut that divides a weight's work, and not just its storage."""
    if (layout := layout_of(weight)) is None:
        return None
    cuts = [cut for cut in layout.cuts if layout.roles.get(cut[1].group) != "storage"]
    return Layout.from_cuts(weight.shape, cuts) if len(cuts) == 1 else None


def _gated_block(block: Any, forward: Callable[..., Tensor], hidden: Tensor) -> Tensor | None:
    """Scale the shared expert before its last product, since scaling its result takes its sum."""
    shared = block.shared_expert
    last = getattr(shared, "down_proj", None)
    if type(last) is not nn.Linear or last.bias is not None or not layout_of(last.weight):
        return None
    # Hooks would see scaled values.
    is_watched = shared._forward_hooks or last._forward_hooks or last._forward_pre_hooks
    if is_watched or _hidden_cuts(block.experts) is None:
        return None
    rows = hidden.view(-1, hidden.shape[-1])
    scale = block.shared_expert_gate(rows).sigmoid()
    with last.register_forward_pre_hook(lambda _, args: (args[0] * scale,)):
        common = shared(rows)
    _, weights, chosen = block.gate(rows)
    return (block.experts(rows, chosen, weights) + common).reshape(hidden.shape)
