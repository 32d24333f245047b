"""Refuses to run on a torch that goes around one of the wrappers, which would be silently wrong."""

import functools
from typing import NoReturn

import torch

from shardplug import _torch
from shardplug._layout.layout import Layout
from shardplug._layout.ranks import Ranks
from shardplug._patches.probes import PROBES, Probe, Reached
from shardplug._tensor.sharded import tag
from shardplug.errors import UnsupportedTorchError

SUPPORTED = "2.11 to 2.14"


class _Silent(Ranks):
    """Stands in for a Group of one rank, so that no process group is needed."""

    checking, spot_checks = False, None

    def __init__(self) -> None:
        super().__init__([0])

    def all_gather(self, *args: object) -> NoReturn:
        raise Reached

    def _process_group(self) -> None:
        return None

    report_error = all_gather


@functools.cache
def failures() -> list[str]:
    """The subject of each probe that fails. The probes run once, with any modes turned off."""
    with (
        _torch.with_dispatch(),
        _torch.without_dispatch_modes(),
        _torch.without_saved_tensor_hooks(),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        return list(filter(None, map(_failure, PROBES, PROBES.values())))


def _failure(what: str, probe: Probe) -> str | None:
    x = torch.ones(2, device="cpu", requires_grad=True)
    try:
        return None if probe(tag(x, Layout.owned([2], 0, _Silent()))) else what
    except Exception as error:
        return f"{what} ({type(error).__name__}: {error})"


def check_torch() -> None:
    """Raise `UnsupportedTorchError` if this torch goes around any of shardplug's wrappers.

    shardplug calls it before it first uses a process group. It needs no process group itself.
    """
    if failures():
        raise UnsupportedTorchError(
            f"shardplug cannot run on torch {torch.__version__}, where its results could be "
            f"silently wrong: its self-test found that it has no hold on {'; '.join(failures())}. "
            f"It supports torch {SUPPORTED}. Install one of those, or a newer shardplug. If you "
            "have one of those, another library has replaced the same part of torch"
        )
