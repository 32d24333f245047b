"""What several of these test files need."""

import torch

from shardplug import rules


def aliasing(result, inputs):
    """For each tensor in a result: whether it is a view, and which inputs it is or aliases."""
    given = list(rules.tensors_in(inputs))
    return [
        {
            "is a view": out._is_view(),
            "is the inputs": str([at for at, x in enumerate(given) if out is x]),
            "aliases the inputs": str([at for at, x in enumerate(given) if _aliases(out, x)]),
        }
        for out in rules.tensors_in(result)
    ]


def _aliases(out, x):
    """A guarded copy counts as an alias of its base, which writes to it reach."""
    while hasattr(out, "_guard"):
        out = out._guard.base
    with torch._C.DisableTorchFunctionSubclass():
        return torch._C._is_alias_of(out, x)
