"""A rule for the op that transformers runs experts with while it is traced, unless in bfloat16."""

import torch
from torch import Tensor, nn

import shardplug
from shardplug import rules

_PLUGIN = "transformers-experts"


def serve_traced_experts(module: nn.Module) -> None:
    """The op exists only once transformers is imported, so it cannot be served from the start."""
    op = getattr(torch.ops.transformers, "grouped_mm_fallback", None)
    has_experts = any(shardplug.layout_of(x) and x.ndim == 3 for x in module.parameters())
    if op and has_experts and _PLUGIN not in (table := shardplug.op_table()).plugins:
        # It takes the arguments of torch's own grouped product, and so has the same dims.
        dims = next((x.dims for x in table.implementations(torch._grouped_mm) if x.dims), None)
        if callable(dims):
            rule = rules.labelled(op, dims, otherwise=_as_in_eager_mode, mesh=True)
            shardplug.register_plugin(rule, name=_PLUGIN)


def _as_in_eager_mode(input: Tensor, weight: Tensor, offs: Tensor) -> Tensor:
    return torch._grouped_mm(input, weight, offs)
