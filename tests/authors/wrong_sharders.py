"""A plugin of sharders with one fault each, and of some that a careless check would misjudge."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import shardplug
from shardplug import ChunkShardingSpec, ShardingPlan, full_tensor


class Right(shardplug.Sharder):
    """Splits a module's own parameters on dim 0, and then lets a subclass spoil the module."""

    module_types = (nn.Linear,)

    def __init_subclass__(cls):
        cls.name = cls.__name__

    def shard(self, module):
        self.group = shardplug.group_of(self.process_group)
        for name, _ in list(module.named_parameters(recurse=False)):
            spec = ChunkShardingSpec(0, self.group.ranks)
            shardplug.shard_parameter(module, name, spec, self.src_rank, self.process_group)
        return self.spoil(module) or module

    def spoil(self, module):
        pass


class ZeroesAWeight(Right):
    def spoil(self, module):
        module.weight.detach().zero_()


class DropsTheBias(Right):
    def spoil(self, module):
        module.forward = lambda x: F.linear(x, module.weight)


class DoublesAGradient(Right):
    def spoil(self, module):
        module.weight.register_hook(lambda grad: 2 * grad)


class DetachesItsInput(Right):
    def spoil(self, module):
        module.register_forward_pre_hook(lambda _, args: args[0].detach())


class LosesAKey(Right):
    def spoil(self, module):
        module.register_state_dict_post_hook(lambda _, state, *rest: state.__delitem__("bias"))


class RenamesAKey(Right):
    def spoil(self, module):
        return nn.Sequential(module).train(module.training)


class SavesItsShard(Right):
    def spoil(self, module):
        def localise(module, state, *rest):
            state["weight"] = state["weight"].local_tensor()

        module.register_state_dict_post_hook(localise)


class LoadsNothing(Right):
    def spoil(self, module):
        module.register_load_state_dict_pre_hook(
            lambda module, state, *rest: state.update(module.state_dict())
        )


class KeepsAnOldBias(Right):
    def spoil(self, module):
        old = module.bias.detach().clone()
        module.register_forward_hook(lambda _, args, y: y + (old - module.bias.detach()))


class NeedsEqualShards(Right):
    def spoil(self, module):
        kept = module.out_features // self.group.size * self.group.size
        module.register_forward_hook(lambda _, args, y: y * (torch.arange(y.shape[-1]) < kept))


class NeedsARowOnEachRank(Right):
    def spoil(self, module):
        if module.out_features < self.group.size:
            module.register_forward_hook(lambda _, args, y: y * torch.nan)


class Unfreezes(Right):
    def spoil(self, module):
        module.requires_grad_()


class CastsToFloat32(Right):
    def spoil(self, module):
        module.float()


class ForgetsEvalMode(Right):
    module_types = (nn.BatchNorm1d,)

    def spoil(self, module):
        module.train()


class NeverTrains(Right):
    module_types = (nn.BatchNorm1d,)

    def spoil(self, module):
        module.train = lambda mode=True: module


class UntiesWeights(Right):
    module_types = (nn.Sequential,)

    def spoil(self, module):
        module[-1].weight = nn.Parameter(module[-1].weight.detach().clone())


class SplitsTables(Right):
    """Right, also where a call changes the table."""

    module_types = (nn.Embedding,)


class ProposesAWrongPlan(Right):
    def propose(self, module, budget):
        return ShardingPlan({"": DropsTheBias()})


class AssumesRankZero(Right):
    def spoil(self, module):
        if 0 not in self.group.ranks:
            module.bias.detach().zero_()


class Crashes(Right):
    def spoil(self, module):
        module.forward = lambda x: x @ module.weight


class Gathering(nn.Linear):
    """A rank-local layer that gathers its weight, and sums the ranks' gradients times `scale`."""

    rank_local, scale = True, 1

    def forward(self, x):
        weight = shardplug.replicated(
            full_tensor(self.weight), shardplug.layout_of(self.weight).group
        )
        if weight.requires_grad:
            weight.register_hook(lambda grad: grad * self.scale)
        return F.linear(x, weight, self.bias)


class SumsLocalGradients(Right):
    rank_local = True

    def spoil(self, module):
        module.__class__ = Gathering
        if module.bias is not None:
            module.bias = nn.Parameter(full_tensor(module.bias.detach()))


class AveragesLocalGradients(SumsLocalGradients):
    def spoil(self, module):
        super().spoil(module)
        module.scale = 1 / self.group.size


class NeedsOneBatch(Right):
    rank_local = True  # which a layer that is split by its outputs is not


class Renamed(nn.Module):
    """A Linear whose weight has another name, but not in its `state_dict`."""

    def __init__(self, linear, scale):
        super().__init__()
        self.kernel, self.bias, self.scale = linear.weight, linear.bias, scale
        self.register_state_dict_post_hook(partial(self.rename, "kernel", "weight"))
        self.register_load_state_dict_pre_hook(partial(self.rename, "weight", "kernel"))

    @staticmethod
    def rename(old, new, module, state, *rest):
        state[new] = state.pop(old)

    def forward(self, x):
        weight = self.kernel.detach() + self.scale * (self.kernel - self.kernel.detach())
        return F.linear(x, weight, self.bias)


class RenamesAParameter(Right):
    """Right unless it is given a `scale`."""

    def __init__(self, process_group=None, src_rank=0, scale=1):
        super().__init__(process_group, src_rank)
        self.scale = scale

    def spoil(self, module):
        return Renamed(module, self.scale)


class WrongWithAnArgument(RenamesAParameter):
    module_types = ()


class Declines(Right):
    def propose(self, module, budget):
        return None


class SuitsNothing(Right):
    module_types = ("Unknown",)


class RefusesUnequalShards(Right):
    def spoil(self, module):
        if module.out_features % self.group.size:
            raise ValueError("the ranks must divide the outputs")


@shardplug.hookimpl
def shardplug_sharders():
    return [x for x in globals().values() if isinstance(x, type) and Right in x.__mro__[1:]]


@shardplug.hookimpl
def shardplug_sample_modules():
    yield WrongWithAnArgument(scale=2), partial(nn.Linear(3, 5), torch.randn(2, 3))
