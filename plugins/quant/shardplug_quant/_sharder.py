"""The sharder for any model with quantized layers. The other sharders plan its dense twin."""

from dataclasses import replace

import torch
from torch import nn

import shardplug
from shardplug import Budget, Layout, Ranks, ShardingPlan, ShardingSpec
from shardplug.errors import PlanError
from shardplug_quant import _plans, _torchao
from shardplug_quant._layers import NOTES, Quantized, as_dense, shallow_copy
from shardplug_quant._plans import FromTorchao, Weight


class QuantizedSharder(shardplug.Sharder):
    """Splits a model with quantized layers as the dense one would be split, between groups."""

    name = "quantized"
    priority = 100  # first, since the others look for a parameter called `weight`

    @classmethod
    def accepts(cls, module: nn.Module) -> bool:
        return any(isinstance(x, Quantized) or _torchao.is_readable(x) for x in module.modules())

    def propose(self, module: nn.Module, budget: Budget) -> ShardingPlan:
        weights, ranks = _plans.weights_of(module), Ranks(budget.ranks)
        dense = self._plan_dense(_dense_twin(module, weights), budget)
        whole = {path for path, weight in weights.items() if not weight.can_be_split}
        entries = {path: value for path, value in dense.plan.items() if path not in whole}
        plan = _plans.rewrite(module, replace(dense, plan=entries), ranks)
        notes = _notes(module, plan, weights)
        return replace(plan, notes=notes, bytes_per_rank=_bytes(module, plan, weights, ranks))

    def _plan_dense(self, twin: nn.Module, budget: Budget) -> ShardingPlan:
        size = len(budget.ranks) if self.process_group is None else None
        # A limit on packed bytes says little about the twin's, so a tight plan splits all it can.
        limit = 1 if budget.tight else None
        args, keywords = budget.example_inputs or ((), {})
        try:
            return shardplug.auto_plan(
                twin,
                self.process_group,
                world_size=size,
                memory_per_rank=limit,
                example_inputs=(keywords or args) if budget.example_inputs else None,
                speed_per_rank=budget.portions,
            )
        except PlanError as error:
            if error.closest is None:
                raise
            return error.closest

    def shard(self, module: nn.Module) -> nn.Module:
        group = shardplug.group_of(self.process_group)
        parent = nn.ModuleDict({"module": module})  # a layer of torchao's is replaced
        budget = Budget(group.ranks, [0] * group.size, tight=not list(module.children()))
        plan = QuantizedSharder(group.process_group).propose(parent, budget)
        return shardplug.shard_module(parent, plan, self.src_rank, group)["module"]


def _dense_twin(root: nn.Module, weights: dict[str, Weight]) -> nn.Module:
    """A copy of the model, with a weight on the meta device for each quantized one."""
    twins: dict[nn.Module, nn.Module] = {}
    stand_ins: dict[int, nn.Parameter] = {}
    for weight in weights.values():
        layer, like = weight.layer, weight.layer.weight
        stand_in = nn.Parameter(torch.empty(weight.shape, dtype=like.dtype, device="meta"))  # type: ignore[arg-type]
        vars(stand_in)["cut_multiples"] = 1, weight.multiple
        tie = id(layer.qweight if isinstance(layer, Quantized) else like)
        twins[layer] = as_dense(layer, stand_ins.setdefault(tie, stand_in))

    def twin_of(module: nn.Module) -> nn.Module:
        if module not in twins:
            twins[module] = shallow_copy(module)
            for name, child in module._modules.items():
                twins[module]._modules[name] = None if child is None else twin_of(child)
        return twins[module]

    return twin_of(root)


def _notes(root: nn.Module, plan: ShardingPlan, weights: dict[str, Weight]) -> dict[str, str]:
    """The dense plan's notes, for the parameters that the model really has."""
    tensors = dict(root.named_parameters(remove_duplicate=False))
    planned = {id(tensors[path]) for path in plan.plan if path in tensors}
    notes = dict(plan.notes)
    for path, weight in weights.items():
        if not weight.can_be_split:
            notes[path] = "torchao's weight is tied, or its layer is the root"
        elif isinstance(weight.layer, Quantized):
            note = notes.pop(path, "every part of a row needs it")
            whole = (name for name, x in weight.stored.items() if id(x) not in planned)
            notes |= {path.removesuffix("weight") + name: note for name in whole}
    for path, module in root.named_modules():
        for name, note in vars(module).get(NOTES, {}).items():
            notes[f"{path}.{name}".lstrip(".")] = note
    return {path: notes[path] for path, _ in root.named_parameters() if path in notes}


def _bytes(
    root: nn.Module, plan: ShardingPlan, weights: dict[str, Weight], ranks: Ranks
) -> list[int]:
    """What each rank will hold of the modules that the plan gives to sharders."""
    held = [0] * ranks.size
    for path, sharder in plan.plan.items():
        if isinstance(sharder, ShardingSpec):
            continue
        tensors: dict[str, torch.Tensor] = dict(root.get_submodule(path).named_parameters())
        specs = {}
        if isinstance(sharder, FromTorchao):
            del tensors["weight"]
            tensors, specs = tensors | weights[f"{path}.weight"].stored, sharder.specs
        for name, x in tensors.items():
            layout = Layout.of(specs[name], x.shape, ranks) if name in specs else None
            for rank in range(ranks.size):
                held[rank] += (layout.shape_on(rank) if layout else x.shape).numel() * x.itemsize
    return held
