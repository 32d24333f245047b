"""Rewrites the two ops that are slow on the CPU when there is one token: products and attention."""

from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload

from shardplug_compile.native import kernels

aten = torch.ops.aten
_DTYPES = torch.float32, torch.bfloat16
_MOST_ROWS = 16  # with more, a product is bound by arithmetic, at which BLAS is better


def speed_up(graph: fx.Graph) -> None:
    """Rewrite a recorded graph in place."""
    for node in list(graph.nodes):
        rewrite = _REWRITES.get(node.target)
        if rewrite and all(x.meta["device"].type == "cpu" for x in node.all_input_nodes):
            with graph.inserting_before(node):
                rewrite(node)


def _product(node: Any) -> None:
    *bias, input, matrix = node.args
    rows, like = input.meta["like"], matrix.meta["like"]
    fits = like.dtype in _DTYPES and like.t().is_contiguous()
    if fits and like.numel() and 0 < len(rows) <= _MOST_ROWS and not node.kwargs:
        add = node.graph.call_function
        out = add(kernels().linear.default, (input, add(aten.t.default, (matrix,))))
        _replace(node, add(aten.add.Tensor, (out, *bias)) if bias else out)


def _attention(node: Any) -> None:
    query, key, value, *options = node.args
    (result, *others), like = node.users, query.meta["like"]
    if like.shape[2] != 1 or any(options) or any(each.users for each in others):
        return
    if like.dtype not in _DTYPES or not key.meta["like"].numel() or not like.numel():
        return
    add, wide, scale = node.graph.call_function, {"dtype": torch.float32}, node.kwargs.get("scale")
    shape = [*like.shape[:3], key.meta["like"].shape[2]]
    if mask := node.kwargs.get("attn_mask"):
        mask = add(aten.expand.default, (add(aten._to_copy.default, (mask,), wide), shape))
    query = add(aten._to_copy.default, (query,), wide)
    query = add(aten.mul.Tensor, (query, like.shape[3] ** -0.5 if scale is None else scale))
    shared = [_before_repeating(x, node) for x in (key, value)]
    if shared[0].meta["like"].shape == shared[1].meta["like"].shape:
        key, value = shared
    mask = mask or add(aten.new_zeros.default, (query, shape))
    out = add(kernels().attend.default, (query, key, value, mask))
    _replace(result, add(aten._to_copy.default, (out,), {"dtype": like.dtype}))
    for dead in (*others, node):
        node.graph.erase_node(dead)


def _before_repeating(x: Any, reader: fx.Node) -> Any:
    """The keys of which `x` is a copy with each head repeated, or else `x`."""
    steps = [x]
    for op in (aten.view, aten.clone, aten.expand, aten.unsqueeze):
        if steps[-1].target is not op.default:
            return x
        steps.append(steps[-1].args[0])
    whole, _, repeated, widened, source = (each.meta["like"].shape for each in steps)
    if len(source) != 4 or widened != (*source[:2], 1, *source[2:]):
        return x
    if repeated[:2] + repeated[3:] != source or whole[:1] + whole[2:] != source[:1] + source[2:]:
        return x
    between = steps[1]
    while (between := between.next) is not reader:
        if isinstance(between.target, OpOverload) and between.target._schema.is_mutable:
            return x
    return steps[-1]


def _replace(node: fx.Node, new: fx.Node) -> None:
    new.meta = node.meta
    node.replace_all_uses_with(new)
    node.graph.erase_node(node)


_REWRITES: dict[Any, Any] = {
    aten.mm.default: _product,
    aten.addmm.default: _product,
    aten._scaled_dot_product_flash_attention_for_cpu.default: _attention,
}
