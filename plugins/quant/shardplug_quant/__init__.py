"""int8 and int4 weights, stored as ordinary sharded tensors."""

from collections.abc import Iterator
from typing import Any

from torch import nn

import shardplug
from shardplug_quant import _linear, _plans, _samples
from shardplug_quant._layers import QuantizedEmbedding, QuantizedLinear
from shardplug_quant._linear import linear
from shardplug_quant._quantize import quantize, quantize_for_loading
from shardplug_quant._sharder import QuantizedSharder

__all__ = ["QuantizedEmbedding", "QuantizedLinear", "linear", "quantize"]

shardplug.require_api("1.1")


@shardplug.hookimpl
def shardplug_ops() -> list[Any]:
    return [_linear.sharded_linear]


@shardplug.hookimpl
def shardplug_sharders() -> list[type[shardplug.Sharder]]:
    return [QuantizedSharder]


@shardplug.hookimpl(optionalhook=True)
def shardplug_rewrite_plan(
    module: nn.Module, plan: shardplug.ShardingPlan, group: shardplug.Group
) -> shardplug.ShardingPlan:
    return _plans.rewrite(module, plan, group)


@shardplug.hookimpl(optionalhook=True)
def shardplug_quantize(module: nn.Module, scheme: str) -> Any:
    return quantize_for_loading(module, scheme)


@shardplug.hookimpl
def shardplug_samples() -> Iterator[Any]:
    return _samples.calls()


@shardplug.hookimpl
def shardplug_sample_modules() -> Iterator[Any]:
    return _samples.modules()


@shardplug.hookimpl
def shardplug_status() -> str:
    if _linear.KERNEL:
        return f"compiled, with the {_linear.KERNEL} kernel for the CPU"
    return "no compiled kernel, so the CPU decodes slowly. Reinstall it with a C compiler"
