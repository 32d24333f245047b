"""Turns a plan for dense weights into one for their integers and scales."""

import math
import re
from collections import Counter
from dataclasses import dataclass, replace

from torch import Tensor, nn

import shardplug
from shardplug import (
    EnumerableShardingSpec,
    Layout,
    Ranks,
    Sharder,
    ShardingPlan,
    ShardingSpec,
    ShardMetadata,
)
from shardplug_quant import _cuts, _torchao
from shardplug_quant._layers import STORED, Quantized, convert, shallow_copy
from shardplug_quant._linear import BLOCK
from shardplug_quant._packing import width_of


@dataclass
class Weight:
    """The weight of a layer that this plugin or torchao has quantized."""

    layer: nn.Module
    stored: dict[str, Tensor]
    """Its integers, scales and any offsets. For torchao's, meta tensors stand for them."""
    can_be_split: bool = True

    @property
    def shape(self) -> tuple[int, int]:
        return self.stored["qweight"].shape[0], width_of(self.stored["qweight"])

    @property
    def multiple(self) -> int:
        """What its columns are cut at. With one scale for a row, only the kernel cares."""
        width, groups = self.shape[1], self.stored["scales"].shape[1]
        return width // groups if groups > 1 else math.gcd(width, BLOCK)


def weights_of(root: nn.Module) -> dict[str, Weight]:
    """The quantized weights, by the paths that they would have as parameters."""
    owners = Counter(id(x) for each in root.modules() for x in each._parameters.values())
    weights = {}
    for path, layer in root.named_modules(remove_duplicate=False):
        if isinstance(layer, Quantized):
            stored, can_be_split = [getattr(layer, name) for name in STORED], True
        elif _torchao.is_readable(layer):
            stored = list(_torchao.describe(layer.weight))
            # Its layer has to be replaced, which neither the root nor a tie would survive.
            can_be_split = bool(path) and owners[id(layer.weight)] == 1
        else:
            continue
        named = {name: x for name, x in zip(STORED, stored, strict=True) if x is not None}
        weights[f"{path}.weight".lstrip(".")] = Weight(layer, named, can_be_split)
    return weights


def rewrite(root: nn.Module, plan: ShardingPlan, ranks: Ranks) -> ShardingPlan:
    """The plan, with each spec for a quantized `weight` replaced by what carries it out."""
    if not (weights := {path: x for path, x in weights_of(root).items() if x.can_be_split}):
        return plan
    tensors = dict[str, Tensor](root.named_parameters(remove_duplicate=False))
    tensors.update(root.named_buffers(remove_duplicate=False))
    hidden = {path.removesuffix("weight") + name for path in weights for name in STORED}
    shapes = {path: tuple(x.shape) for path, x in tensors.items() if path not in hidden}
    shapes |= {path: weight.shape for path, weight in weights.items()}

    entries, layouts = dict(plan.plan), dict[str, Layout]()
    for key, spec in plan.plan.items():
        for path in _matches(key, shapes) if isinstance(spec, ShardingSpec) else ():
            entries.pop(key, None)
            try:
                layout = Layout.of(spec, shapes[path], ranks)  # type: ignore[arg-type]
            except ValueError as error:
                raise ValueError(f"cannot shard {path!r}: {error}") from error
            if layouts.setdefault(path, layout).bare is not layout.bare:
                raise ValueError(f"cannot shard {path!r}: two keys give it different specs")
    if not (multiples := {path: weights[path].multiple for path in layouts if path in weights}):
        return plan

    specs: dict[str, ShardingSpec] = {}
    for path, layout in _cuts.aligned(root, layouts, multiples).items():
        if path not in weights:
            specs[path] = _spec(layout, layouts[path])
        for name, x in weights[path].stored.items() if path in weights else ():
            if part := _cuts.scaled(layout, x.shape):
                specs[path.removesuffix("weight") + name] = _spec(part, layouts[path])
    for path in multiples:
        if not isinstance(weights[path].layer, Quantized):
            prefix = path.removesuffix("weight")
            own = {
                name: specs.pop(prefix + name)
                for name in (*STORED, "bias")
                if prefix + name in specs
            }
            entries[prefix[:-1]] = FromTorchao(own)
    return replace(plan, plan=specs | entries)


def _matches(key: str, paths: dict[str, tuple[int, ...]]) -> list[str]:
    if "*" not in key:
        return [key] if key in paths else []
    pattern = r"\.".join("[^.]+" if part == "*" else re.escape(part) for part in key.split("."))
    return [path for path in paths if re.fullmatch(pattern, path)]


def _spec(layout: Layout, planned: Layout) -> ShardingSpec:
    """A spec for `layout`, on the devices that the plan named."""
    if layout is planned:
        return planned.sharding_spec
    places = {shard.placement.rank(): shard.placement for shard in planned.shards}
    return EnumerableShardingSpec(
        [
            ShardMetadata(x.shard_offsets, x.shard_sizes, places[x.placement.rank()])
            for x in layout.shards
            if math.prod(x.shard_sizes)
        ]
    )


@dataclass
class FromTorchao(Sharder):
    """Replaces a layer of torchao's with one of ours, and shards that."""

    specs: dict[str, ShardingSpec]

    def shard(self, module: nn.Module) -> nn.Module:
        with shardplug.group_of(self.process_group).agreeing("reading torchao's weight"):
            stored = _torchao.read(module.weight)
        layer = shallow_copy(module)  # if the plan fails later, the original is put back
        convert(layer, *(x if x is None else nn.Parameter(x, False) for x in stored))
        return shardplug.shard_module(layer, ShardingPlan(self.specs), 0, self.process_group)

    def __repr__(self) -> str:
        cut = str(ShardingPlan({"": self.specs["qweight"]})).split(maxsplit=1)[1]
        return f"torchao's integers, {cut}"
