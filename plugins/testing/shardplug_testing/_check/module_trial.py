"""Takes a sharded module and a dense one through the same steps, and compares them after each."""

import copy
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import shardplug
from shardplug import Group, ShardingPlan
from shardplug.errors import CollectiveError
from shardplug.rules import replace_tensors
from shardplug_testing._calls import to_differentiate
from shardplug_testing._check.samples import Inputs, doubled
from shardplug_testing._flaws import Difference, first_flaw, named_leaves, snapshot
from shardplug_testing._report import name_ranks

#: What a step showed, as plain values under readable names.
_Seen = dict[str, Any]

PATH = "module"  # a sharder cannot take the root, so each module gets a parent
_LEARNING_RATE = 0.01


class RefusalError(Exception):
    """The sharder said that it cannot shard this module, which does not fail the check."""


@dataclass
class ModuleTrial:
    """One call of a module, and a plan for the module's parent."""

    call: partial[Any]
    plan: ShardingPlan
    group: Group
    rank_local: bool
    own_batch: partial[Any]
    """The same call with inputs that differ by rank, as a rank-local module gets."""
    gradients: bool = False
    """Whether any gradient has been compared."""

    def compare(self, double: bool = False, tolerance: float | None = None) -> None:
        """Raise `Difference` on every rank, at the first step that differs on any."""
        module: Any = copy.deepcopy(self.call.func)
        # In eval mode, because a module that takes its place would start in train mode.
        parent = nn.ModuleDict({PATH: module.double() if double else module}).eval()
        root = copy.deepcopy(parent)
        try:
            shardplug.shard_module(root, self.plan, process_group=self.group.process_group)
        except (NotImplementedError, ValueError) as error:
            raise RefusalError(f"{type(error).__name__}: {error}".splitlines()[0]) from error
        local = self.rank_local or bool(shardplug.rank_local_modules(root))
        call = self.own_batch if local else self.call
        inputs = call.args, call.keywords
        inputs = replace_tensors(inputs, doubled) if double else inputs
        # A parameter that the sharder has renamed shows its gradient through the optimizer's step.
        shapes = {name: x.shape for name, x in root[PATH].named_parameters()}
        names = [name for name, x in module.named_parameters() if shapes.get(name) == x.shape]
        dense = _Model("dense", parent, inputs, names, self.group if local else None)
        sharded = _Model("sharded", root, inputs, names, dense.replicas)

        for when, step in _steps(copy.deepcopy(module.state_dict())).items():
            expected, found = (model.take(step, when) for model in (dense, sharded))
            self.gradients |= any(
                name.startswith("the gradient") and x is not None for name, x in expected.items()
            )
            flaws = self.group.exchange(first_flaw(found, expected, tolerance, tolerance))
            if flaw := next(filter(None, flaws), ""):
                ranks = name_ranks(itertools.compress(self.group.ranks, flaws))
                raise Difference(f"{when}, {flaw}\nIt showed on {ranks}.{_layouts(root[PATH])}")

    def is_rounding(self) -> bool:
        """Whether a difference is small and vanishes in float64, as rounding would."""
        try:
            self.compare(tolerance=1e-2)
            self.compare(double=True)
        except CollectiveError:
            raise
        except Exception:  # a difference, or a module that cannot run in float64
            return False
        return True


def _steps(start: dict[str, Any]) -> dict[str, Callable[["_Model"], _Seen]]:
    """What is done to both modules, in order. `start` is the dense module's first state."""
    return {
        "just after sharding": _Model.state,
        "in eval mode, in which it was sharded": _Model.forward_and_backward,
        "in train mode": lambda model: model.set_training(True).forward_and_backward(),
        "after a step of SGD": lambda model: model.optimize().state(),
        "in eval mode under no_grad, after a step of SGD": _Model.infer,
        "after loading the dense state_dict": lambda model: model.load(start),
        "after loading its own state_dict": lambda model: model.load(model.trained),
    }


class _Model:
    """One of the two modules. With `replicas`, each of those ranks has a batch of its own."""

    def __init__(
        self, name: str, root: nn.ModuleDict, inputs: Inputs, names: list[str], replicas: Any
    ) -> None:
        self.name, self.module, self.inputs, self.replicas = name, root[PATH], inputs, replicas
        #: The parameters whose gradients are compared.
        self.names = names
        #: A copy of the state after the optimizer's step.
        self.trained: dict[str, Any] = {}

    def take(self, step: Callable[["_Model"], _Seen], when: str) -> _Seen:
        torch.manual_seed(0)
        try:
            return step(self)
        except Exception as error:
            error.add_note(f"This was the {self.name} module, {when}.")
            raise

    def state(self) -> _Seen:
        state = self.module.state_dict()
        # In order of keys, so that both modules name the same difference first.
        values = _plain(dict(sorted(state.items())), "state_dict()")
        # Copied now, because a call may change the state, as an Embedding with `max_norm` does.
        values = {name: snapshot(value) for name, value in values.items()}
        return {"the list of keys in state_dict()": sorted(state), **values}

    def set_training(self, mode: bool) -> "_Model":
        self.module.train(mode)
        return self

    def forward_and_backward(self) -> _Seen:
        given = _tensors(self.inputs).values()
        tracked = dict(zip(map(id, given), to_differentiate(given), strict=True))
        sources = _each_once(
            self.inputs, lambda x: x.detach().clone().requires_grad_(tracked[id(x)])
        )
        args, kwargs = _each_once(sources, Tensor.clone)  # a module may write to its inputs
        self.module.zero_grad()
        seen = _plain(self.module(*args, **kwargs), "output")
        generator = torch.Generator().manual_seed(self.replicas.rank if self.replicas else 0)
        if ends := [x for x in seen.values() if isinstance(x, Tensor) and x.requires_grad]:
            weights = [torch.randn(x.shape, dtype=x.dtype, generator=generator) for x in ends]
            torch.autograd.backward(
                ends, [w.to(x.device) for w, x in zip(weights, ends, strict=True)]
            )
        if self.replicas:
            self._average_gradients()
        parameters = dict(self.module.named_parameters())
        wanted = _tensors(sources) | {repr(name): parameters[name] for name in self.names}
        for name, x in wanted.items():
            grad = None if x.grad is None else shardplug.full_tensor(x.grad)
            seen[f"the gradient of {name}"] = grad
        return seen

    def _average_gradients(self) -> None:
        """Average those that `DistributedDataParallel` would. Shards are left to their module."""
        ranks = set(self.replicas.ranks)
        skipped = {
            id(x)
            for module in shardplug.rank_local_modules(self.module).values()
            if hasattr(module, "averages_gradients") and module.averages_gradients(ranks)  # type: ignore[operator]
            for x in module.parameters()
        }
        for x in self.module.parameters():
            if x.grad is not None and id(x) not in skipped and not shardplug.layout_of(x):
                x.grad = self.replicas.all_reduce(x.grad.to_dense().contiguous()) / len(ranks)

    def optimize(self) -> "_Model":
        if parameters := list(self.module.parameters()):
            torch.optim.SGD(parameters, _LEARNING_RATE).step()
        self.trained = copy.deepcopy(self.module.state_dict())
        return self

    def infer(self) -> _Seen:
        args, kwargs = _each_once(self.inputs, lambda x: x.detach().clone())
        with torch.no_grad():
            return _plain(self.module.eval()(*args, **kwargs), "output")

    def load(self, state: dict[str, Any]) -> _Seen:
        self.module.load_state_dict(copy.deepcopy(state))
        return self.state() | self.infer()


def _each_once(inputs: Inputs, change: Callable[[Tensor], Tensor]) -> Inputs:
    """Change each tensor once, since attention asks whether its query and key are one object."""
    changed = {id(x): change(x) for x in _tensors(inputs).values()}
    return replace_tensors(inputs, lambda x: changed[id(x)])


def _tensors(inputs: Inputs) -> dict[str, Tensor]:
    leaves = (*named_leaves(inputs[0], "args"), *named_leaves(inputs[1], "kwargs"))
    return {name: x for name, x in leaves if isinstance(x, Tensor)}


def _plain(value: Any, name: str) -> _Seen:
    """The whole tensors and simple values in `value`. Of any other object, only its class."""
    seen: _Seen = {}
    for key, x in named_leaves(value, name):
        if isinstance(x, Tensor):
            seen[key] = shardplug.full_tensor(x)
        else:
            seen[key] = x if isinstance(x, int | float | str | None) else f"a {type(x).__name__}"
    return seen


def _layouts(module: nn.Module) -> str:
    """A line for each of the first few sharded tensors."""
    tensors = (*module.named_parameters(), *module.named_buffers())
    layouts = [(name, layout) for name, x in tensors if (layout := shardplug.layout_of(x))]
    lines = [f"\n  {name}: {layout}" for name, layout in layouts[:8]]
    return f" The layouts were:{''.join(lines)}" if lines else ""
