"""The private names of torch that compiling needs."""

from typing import Any

import torch
from torch import Tensor
from torch._dynamo import exc

# What `torch.compile` raises when it cannot make a function one graph.
TRACING_ERRORS = exc.TorchDynamoException, exc.FailOnRecompileLimitHit
has_dispatch_modes = torch._C._len_torch_dispatch_stack
shares_storage = torch._C._is_alias_of  # type: ignore[attr-defined]
set_data: Any = torch._C.TensorBase.data.__set__  # type: ignore[attr-defined]


def guarding_hooks() -> Any:
    """A context in which the compiler notices hooks that a module gets later, or alone has."""
    return torch._dynamo.config.patch(skip_nnmodule_hook_guards=False)


def is_symbolic(node: Any) -> bool:
    """Whether a traced node's value, or its shape, may differ from call to call."""
    value = node.meta.get("example_value")
    leaves = torch.utils._pytree.tree_leaves(value)
    facts = (fact for x in leaves for fact in (x.shape if isinstance(x, Tensor) else [x]))
    return any(isinstance(fact, torch.SymInt | torch.SymFloat | torch.SymBool) for fact in facts)


def skips_dispatch(target: Any) -> bool:
    """Whether this is what the compiler records for `.data` or a `torch.func` transform."""
    module = getattr(target, "__module__", None) or ""
    return module.startswith(("torch._C._autograd", "torch._C._functorch", "torch._functorch"))


def without_memory(shape: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor that has only this metadata. Reading it would crash."""
    empty = torch.empty(0, dtype=dtype, device=device)
    return torch.ops.aten._reshape_alias(empty, shape, strides).detach()


def hooks_saved_tensors() -> bool:
    """Whether something, such as activation checkpointing, takes what autograd saves."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def has_hooks(tensor: Tensor) -> bool:
    """Whether gradient hooks are registered on the tensor."""
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def tensor_tables(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """The dicts that hold a module's own parameters and buffers."""
    return module._parameters, module._buffers
