"""Rewrites the two ops that are slow on the CPU when there is one token: products and attention."""

from typing import Any

import torch
from torch import fx

from shardplug_compile.native import kernels

aten = torch.ops.aten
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
    fits = like.dtype in (torch.float32, torch.bfloat16) and like.t().is_contiguous()
    if fits and like.numel() and 0 < len(rows) <= _MOST_ROWS and not node.kwargs:
        add = node.graph.call_function
        out = add(kernels().linear.default, (input, add(aten.t.default, (matrix,))))
        _replace(node, add(aten.add.Tensor, (out, *bias)) if bias else out)


def _attention(node: Any) -> None:
    """For one query, products and sums fuse with the repeating of keys, which is then no copy."""
    query, key, value, *options = node.args
    (result, *others), shape = node.users, query.meta["like"].shape
    if shape[2] != 1 or any(options) or any(each.users for each in others):
        return
    if not key.meta["like"].numel() or not shape.numel():
        return
    add, like = node.graph.call_function, result.meta["like"]
    wide = torch.promote_types(like.dtype, torch.float32)
    batch, heads, _, width = shape
    shared = key.meta["like"].shape[1]  # how many heads of keys there are

    def grouped(x: fx.Node, *sizes: int) -> fx.Node:
        """Its heads in groups that share their keys: [batch, shared, group, keys, width]."""
        x = add(aten._to_copy.default, (x,), {"dtype": wide})
        return add(aten.reshape.default, (x, [batch, shared, *sizes]))

    def summed_product(one: fx.Node, other: fx.Node, dim: int) -> fx.Node:
        return add(aten.sum.dim_IntList, (add(aten.mul.Tensor, (one, other)), [dim], True))

    scale = node.kwargs.get("scale")
    query = add(
        aten.mul.Tensor, (grouped(query, -1, 1, width), width**-0.5 if scale is None else scale)
    )
    scores = summed_product(query, grouped(key, 1, -1, width), -1)
    if mask := node.kwargs.get("attn_mask"):
        length = key.meta["like"].shape[2]
        mask = add(aten.expand.default, (mask, [batch, heads, 1, length]))
        scores = add(aten.add.Tensor, (scores, grouped(mask, -1, length, 1)))
    weights = add(aten._safe_softmax.default, (scores, -2))
    out = summed_product(weights, grouped(value, 1, -1, like.shape[-1]), -2)
    out = add(aten._to_copy.default, (out,), {"dtype": like.dtype})
    _replace(result, add(aten.reshape.default, (out, list(like.shape))))
    for dead in (*others, node):
        node.graph.erase_node(dead)


def _replace(node: fx.Node, new: fx.Node) -> None:
    new.meta = node.meta
    node.replace_all_uses_with(new)
    node.graph.erase_node(node)


_REWRITES: dict[Any, Any] = {
    aten.mm.default: _product,
    aten.addmm.default: _product,
    aten._scaled_dot_product_flash_attention_for_cpu.default: _attention,
}
