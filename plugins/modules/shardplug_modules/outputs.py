"""The forward hook that reduces a module's partial outputs, and reshards them as planned.

Pickled modules refer to `_Rule`, `_finish` and the attribute below, so these keep their names.
"""

from dataclasses import dataclass, replace
from typing import Any

from torch import Size, Tensor, nn

import shardplug
from shardplug import Group, Layout, PartialTensor, ShardedTensor, ShardingSpec
from shardplug.rules import cached, replace_tensors
from shardplug_modules import axes

_ATTRIBUTE = "_shardplug_output"


@dataclass(frozen=True, eq=False)  # hashed by identity, since a user's spec may be unhashable
class _Rule:
    """An output is resharded over `group` to `spec`, or with no spec is gathered over it.

    With `local`, its local tensor is returned.
    """

    spec: ShardingSpec | None = None
    group: Group | None = None
    local: bool = False

    def __deepcopy__(self, memo: object) -> "_Rule":
        return self  # a group cannot be copied


def watch_output(module: nn.Module, **changes: Any) -> None:
    """Give the module the hook, if it lacks it, and change these fields of its `_Rule`."""
    if _ATTRIBUTE not in vars(module):
        module.register_forward_hook(_finish)
    vars(module)[_ATTRIBUTE] = replace(vars(module).get(_ATTRIBUTE, _Rule()), **changes)


def _finish(module: nn.Module, args: object, output: Any) -> Any:
    rule: _Rule = vars(module)[_ATTRIBUTE]
    if type(output) is Tensor and rule.spec is None:
        return output

    def convert(x: Tensor) -> Tensor:
        # The spec is not meant for plain tensors inside a container, such as a loss or a mask.
        if rule.spec is not None and (x is output or isinstance(x, ShardedTensor | PartialTensor)):
            x = _resharded(x, _layout_for(rule, x.shape, shardplug.layout_of(x)))
        elif isinstance(x, PartialTensor):
            return x.reduce()
        elif groups := (*shardplug.pending_groups(x), *_gathered_over(rule, x)):
            x = shardplug.unshard(x, *groups)
        return x.local_tensor() if rule.local and isinstance(x, ShardedTensor) else x

    return replace_tensors(output, convert)


def _gathered_over(rule: _Rule, x: Tensor) -> list[Group]:
    return [group for group in shardplug.groups_of(x) if group is rule.group]


def _resharded(x: Tensor, layout: Layout) -> Tensor:
    """Return `x` in this layout: an alias if no data has to move, and otherwise a copy."""
    own = shardplug.layout_of(x)
    if own and own.bare is layout.bare and layout.local_device(x.device) == x.device:
        return shardplug.from_layout(shardplug.to_local(x, layout), layout)
    return shardplug.reshard(x, layout)


@cached
def _layout_for(rule: _Rule, shape: Size, before: Layout | None) -> Layout:
    assert rule.spec is not None and rule.group is not None
    return axes.with_cut(before, Layout.of(rule.spec, shape, rule.group))
