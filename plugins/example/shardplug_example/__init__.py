"""An example plugin: two ops, a spec, an override for that spec, and a sharder."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import shardplug
from shardplug import Layout, ShardedTensorMetadata, ShardMetadata, TensorProperties, rules


@torch.library.custom_op("shardplug_example::squared_relu", mutates_args=())
def squared_relu(x: Tensor) -> Tensor:
    """`relu(x) ** 2`, standing in for a fused kernel."""
    return x.relu().square()


def _save_input(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> Tensor:
    return 2 * ctx.saved_tensors[0].relu() * grad


squared_relu.register_fake(torch.empty_like)
squared_relu.register_autograd(_backward, setup_context=_save_input)

# A rule gives a whole implementation. Binding it to a name is what lets shardplug find it.
sharded_squared_relu = rules.elementwise(squared_relu)


@shardplug.sharded_op(torch.histc)
def histc(
    input: shardplug.ShardedTensor, bins: int = 100, min: float = 0, max: float = 0
) -> Tensor:
    """Each rank counts its own elements, and the counts are summed."""
    if min == max and input.numel():
        # Left to itself, each rank would take the range of its own shard.
        min, max = input.min().item(), input.max().item()
    counts = torch.histc(input.local_tensor(), bins, min, max)
    return shardplug.PartialTensor.from_local(counts, input.process_group)


@dataclass(frozen=True)
class DealtRows(shardplug.ShardingSpec):
    """Deals out rows like cards: `block` of them to each of `ranks` in turn, round and round."""

    ranks: Sequence[int]
    block: int = 1

    def __post_init__(self) -> None:
        if not self.ranks or self.block < 1:
            raise ValueError(f"{self} needs at least one rank, and a block of at least one row")

    def build_metadata(
        self, tensor_sizes: torch.Size, tensor_properties: TensorProperties
    ) -> ShardedTensorMetadata:
        rows, *rest = tensor_sizes
        shards = [
            ShardMetadata(
                shard_offsets=[start] + [0] * len(rest),
                shard_sizes=[min(self.block, rows - start), *rest],
                placement=self.ranks[turn % len(self.ranks)],
            )
            for turn, start in enumerate(range(0, max(rows, 1), self.block))
        ]
        return ShardedTensorMetadata(shards, tensor_sizes, tensor_properties)


@shardplug.sharded_op(F.linear, spec=DealtRows)
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """Each rank computes its own output features. The result is gathered, so it is plain."""
    # It is enough for any one argument to have the spec, so decline unless the weight does.
    layout = shardplug.layout_of(weight)
    if layout is None or not isinstance(layout.spec, DealtRows) or layout.split is None:
        return NotImplemented
    if weight.ndim != 2 or layout.dim != 0 or (bias is not None and bias.shape != weight.shape[:1]):
        return NotImplemented
    if bias is not None:
        bias = shardplug.to_local(bias, Layout(bias.shape, 0, layout.split))
    # `replicated` sums the input's gradient, of which each rank computes only a part.
    whole_input = shardplug.replicated(input, layout.group)
    features = F.linear(whole_input, shardplug.to_local(weight, layout), bias)
    result = Layout((*input.shape[:-1], weight.shape[0]), input.ndim - 1, layout.split)
    return shardplug.full_tensor(shardplug.from_layout(features, result))


class DealtLinear(shardplug.Sharder):
    """Deals a Linear's rows to all the ranks. Its output stays plain."""

    name = "dealt-linear"
    module_types = (nn.Linear,)
    # Below the default, so that installing an example never changes which sharder is picked.
    priority = -1000

    def shard(self, module: nn.Module) -> nn.Module:
        spec = DealtRows(shardplug.group_of(self.process_group).ranks, block=4)
        shardplug.shard_parameter(module, "weight", spec, self.src_rank, self.process_group)
        return module


@shardplug.hookimpl
def shardplug_sharders() -> list[type[shardplug.Sharder]]:
    return [DealtLinear]


@shardplug.hookimpl
def shardplug_samples() -> list[partial[Tensor]]:
    """For `shardplug check`. Torch has samples of its own ops."""
    return [partial(squared_relu, torch.randn(shape)) for shape in [(7,), (3, 5)]]


@shardplug.hookimpl
def shardplug_sample_specs(shape: tuple[int, ...], ranks: tuple[int, ...]) -> list[DealtRows]:
    return [DealtRows(ranks, block) for block in (1, 2, 3)] if shape else []
