"""The private names of torch that this package uses."""

import torch
from torch import Tensor

# In this context, ops do not call the `__torch_function__` of a tensor subclass.
ignoring_subclasses = torch._C.DisableTorchFunctionSubclass


def swap_tensors(one: Tensor, other: Tensor) -> None:
    """Swap the data, class and attributes of two tensors. Raises RuntimeError if one is in use."""
    with ignoring_subclasses():
        torch.utils.swap_tensors(one, other)
        # Each object keeps its dicts of hooks. Assigning them connects them to its new data.
        for tensor in (one, other):
            for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
                if (hooks := getattr(tensor, name)) is not None:
                    setattr(tensor, name, hooks)
