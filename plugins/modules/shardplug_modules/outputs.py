"""The forward hook that takes a module's pending sums, and reshards its output as planned."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Size, Tensor, nn

from shardplug._collectives.group import Group
from shardplug._layout.caches import cached
from shardplug._layout.layout import Layout
from shardplug._layout.specs import ShardingSpec
from shardplug._tensor.nested import replace_tensors
from shardplug._tensor.partial import PartialTensor
from shardplug._tensor.sharded import ShardedTensor, from_layout, to_local, unwrapped

_ATTRIBUTE = "_shardplug_output"


@dataclass(frozen=True, eq=False)  # hashed by identity, since a user's spec may be unhashable
class _Rule:
    """Reshard to `spec`, if any. With `local`, then return this rank's part."""

    spec: ShardingSpec | None = None
    group: Group | None = None
    local: bool = False

    def __deepcopy__(self, memo: object) -> "_Rule":
        return self  # a group cannot be copied


def watch_output(module: nn.Module, **changes: Any) -> None:
    """Reduce the module's pending sums as it returns, and apply these fields of a `_Rule`."""
    if _ATTRIBUTE not in vars(module):
        module.register_forward_hook(_finish)
    vars(module)[_ATTRIBUTE] = replace(vars(module).get(_ATTRIBUTE, _Rule()), **changes)


def _finish(module: nn.Module, args: object, output: Any) -> Any:
    rule: _Rule = vars(module)[_ATTRIBUTE]
    if type(output) is Tensor and rule.spec is None:
        return output

    def convert(x: Tensor) -> Tensor:
        # Plain tensors beside others, such as a loss or a mask, are not what the spec is for.
        if rule.spec is not None and (x is output or isinstance(x, ShardedTensor | PartialTensor)):
            layout = _layout_for(rule, x.shape)
            local = to_local(x, layout).to(layout.local_device(x.device))
            x = unwrapped(from_layout(local, layout), x)
        elif isinstance(x, PartialTensor):
            return x.reduce()
        return x.local_tensor() if rule.local and isinstance(x, ShardedTensor) else x

    return replace_tensors(output, convert)


@cached
def _layout_for(rule: _Rule, shape: Size) -> Layout:
    assert rule.spec is not None
    return Layout.of(rule.spec, shape, rule.group)
