"""Makes `torch.compile` break its graph at sharded ops, and leave them to ordinary dispatch.

Left alone, it would trace a ShardedTensor as the local tensor that it is. Its compiler takes
seconds to import, so it is told only once somebody else imports it.
"""

import inspect
from collections.abc import Sequence
from typing import Any

from shardplug import _torch
from shardplug._tensor.guards import GuardedTensor
from shardplug._tensor.partial import PartialTensor
from shardplug._tensor.sharded import PendingTensor, ShardedTensor


def keep_eager(package: str, api: Sequence[Any]) -> None:
    """Never trace our tensors, or anything that these functions and classes' methods call."""
    tensors = [ShardedTensor, GuardedTensor, PartialTensor, PendingTensor]
    classes = [*tensors, *filter(inspect.isclass, api)]
    members = [*api, *(member for cls in classes for member in vars(cls).values())]
    functions = filter(inspect.isfunction, (getattr(m, "__func__", m) for m in members))
    # A decorated function may run another library's code, which is not ours to mark.
    codes = [f.__code__ for f in functions if f.__globals__["__name__"].startswith(package)]

    # Unlike `torch.compiler.disable`, this adds nothing to the cost of an eager call.
    def exclude(dynamo: Any) -> None:
        dynamo.config.nontraceable_tensor_subclasses.update(tensors)
        dynamo.trace_rules.add(package)
        skip = dynamo.types.FrameExecStrategy(*[dynamo.types.FrameAction.SKIP] * 2)
        for code in codes:
            dynamo.eval_frame.set_code_exec_strategy(code, skip)

    _torch.when_imported("torch._dynamo", exclude)
