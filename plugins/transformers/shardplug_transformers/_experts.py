"""A rule for the op that transformers runs experts with while it is traced, unless in bfloat16."""

from typing import Any

import torch
from torch import Tensor, nn

import shardplug
from shardplug import rules

_PLUGIN = "transformers-experts"


def serve_traced_experts(module: nn.Module) -> None:
    """The op exists only once transformers is imported, so it cannot be served from the start."""
    op = getattr(torch.ops.transformers, "grouped_mm_fallback", None)
    has_experts = any(shardplug.layout_of(x) and x.ndim == 3 for x in module.parameters())
    if op and has_experts and _PLUGIN not in shardplug.op_table().plugins:
        rule = rules.labelled(op, _describe, otherwise=_as_in_eager_mode, mesh=True)
        shardplug.register_plugin(rule, name=_PLUGIN)


def _describe(input: Tensor, weight: Tensor, offs: Tensor) -> rules.Dims | None:
    layout = shardplug.layout_of(weight)
    if layout and any(dim == 0 for dim, _ in layout.cuts):  # the experts are dealt to ranks
        return None
    operands: Any = {input: [None, "k"], weight: [None, "k", "j"], offs: [None]}
    return rules.Dims(operands, [None, "j"], summed={"k"})


def _as_in_eager_mode(input: Tensor, weight: Tensor, offs: Tensor) -> Tensor:
    return torch._grouped_mm(input, weight, offs)
