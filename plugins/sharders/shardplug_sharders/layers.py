"""Sharders for tables, attention and transformer layers."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from shardplug_sharders._base import Block, BlockSharder, by_inputs, by_outputs


class Table(BlockSharder):
    """Splits an embedding table by rows. A look-up takes one all-reduce."""

    name = "embedding"
    module_types = (nn.Embedding, nn.EmbeddingBag)

    def blocks(self, module: Any) -> Iterator[Block]:
        if not module.sparse:  # a sharded parameter's gradient is dense
            yield Block(module.num_embeddings, {"weight": (0, 1)})


class Attention(BlockSharder):
    """Splits `MultiheadAttention` by heads."""

    name = "attention"
    module_types = (nn.MultiheadAttention,)

    def blocks(self, module: nn.Module) -> Iterator[Block]:
        yield _heads(module, "")


class TransformerLayer(BlockSharder):
    """Splits a transformer layer's attention by heads, and its feed-forward part by features."""

    name = "transformer-layer"
    module_types = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
    priority = -90

    def blocks(self, module: Any) -> Iterator[Block]:
        for name, child in module.named_children():
            if isinstance(child, nn.MultiheadAttention):
                yield _heads(child, f"{name}.")
        yield Block(module.linear1.out_features, by_outputs("linear1.") | by_inputs("linear2."))


def _heads(attention: Any, prefix: str) -> Block:
    """The parameters of a `MultiheadAttention`, in units of heads."""
    members = {"in_proj_bias": (0, 3), "bias_k": (2, 1), "bias_v": (2, 1), **by_inputs("out_proj.")}
    if attention.in_proj_weight is None:
        members |= {f"{name}_proj_weight": (0, 1) for name in "qkv"}
    else:
        members["in_proj_weight"] = 0, 3
    return Block(attention.num_heads, {prefix + name: cut for name, cut in members.items()})
