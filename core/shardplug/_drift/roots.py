"""The hooks by which the spot checks hear of each call of a sharded root module."""

import sys
from collections.abc import Iterable

from torch import nn

from shardplug._collectives.group import Group
from shardplug._drift.checks import KNOWN, RootCall, read_all, this_thread
from shardplug._drift.parameters import KnownParameters


def watch_calls(root: nn.Module, group: Group, with_sharders: Iterable[str]) -> None:
    """Check the root's calls from now on. `with_sharders` are the paths that sharders took."""
    if group.spot_checks is None:
        return
    private = {path for top in with_sharders for path in _parameters_in(root, top)}
    if KNOWN in vars(root):
        private |= vars(root)[KNOWN].private
    else:
        root.register_forward_pre_hook(_start)
        root.register_forward_hook(_end, always_call=True)
        root.register_state_dict_pre_hook(_before_saving)
    known = vars(root)[KNOWN] = KnownParameters(private)
    known.accept_all(root)
    group.spot_checks.add_root(root)


def _parameters_in(root: nn.Module, top: str) -> Iterable[str]:
    return dict(root.get_submodule(top).named_parameters(top))


def _start(root: nn.Module, args: object) -> None:
    this_thread.calls.append(RootCall(root, sys.exception()))


def _end(root: nn.Module, args: object, output: object) -> None:
    calls = this_thread.calls
    if not calls or calls[-1].root is not root:  # an earlier hook raised
        return
    call = calls.pop()
    error = sys.exception()
    for checks in call.progress:
        checks.returned(call, None if error is call.handling else error)


def _before_saving(root: nn.Module, prefix: str, keep_vars: bool) -> None:
    read_all()
