"""Shares out the work of TRL's fused output head, which gives each token's log-probability.

It is a custom Function that writes tiles of logits into a plain buffer. Given sharded tensors,
every rank would gather every tile, and its Triton kernels would refuse sharded labels. So each rank
runs it on plain tensors instead: its own share of the tokens, and the whole weight.
"""

import functools
import inspect
from typing import Any

from torch import Tensor

import shardplug
from shardplug import Layout, Split
from shardplug.rules import replace_tensors

_BY_TOKEN = ("hidden", "targets", "support_ids", "score_ids")
_WHOLE = ("weight", "bias")


def split_by_token(kernels: Any) -> None:
    """Wrap the Function in the module `trl.kernels`, if this release of TRL has it."""
    if (function := getattr(kernels, "ChunkedLogProbFunction", None)) is None:
        return
    apply, names = function.apply, list(inspect.signature(function.forward).parameters)[1:]

    @functools.wraps(apply)
    def apply_to_own_tokens(*args: Any) -> Any:
        tensors = {name: x for name, x in zip(names, args, strict=False) if isinstance(x, Tensor)}
        groups = shardplug.groups_of(*tensors.values())
        if not groups or not tensors.keys() <= {*_BY_TOKEN, *_WHOLE}:
            return apply(*args)
        cuts = _token_cuts(tensors["hidden"], groups)

        def local(name: str, x: Any) -> Any:
            if name not in tensors:
                return x
            if name in _WHOLE:
                return shardplug.replicated(x, groups)
            return shardplug.to_local(x, Layout.from_cuts(x.shape, cuts))

        def whole(x: Tensor) -> Tensor:
            layout = Layout.from_cuts((len(tensors["hidden"]), *x.shape[1:]), cuts)
            assert layout is not None
            return shardplug.full_tensor(shardplug.from_layout(x, layout))

        return replace_tensors(apply(*map(local, names, args)), whole)

    function.apply = staticmethod(apply_to_own_tokens)


def _token_cuts(hidden: Tensor, groups: Any) -> list[tuple[int, Split]]:
    """Cuts of dim 0 over all the groups, which keep the ones that `hidden` has."""
    own = shardplug.layout_of(hidden)
    cuts = [(dim, split) for dim, split in (own.cuts if own else ()) if dim == 0]
    for group in groups:
        if (layout := Layout.from_cuts(hidden.shape, cuts)) is None:
            cuts.append((0, Split.even(len(hidden), group)))
        elif group not in layout.groups:
            cuts.append((0, layout.even_split(0, group)))
    return cuts
