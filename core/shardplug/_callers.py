"""Finds the user's own line among the frames of a running call."""

import sys
from types import FrameType


def users_frame(skip_installed: bool = False) -> tuple[FrameType, FrameType]:
    """The nearest frame outside torch and shardplug, and the frame that it called.

    With `skip_installed`, it is also outside every other installed package.
    """
    called = frame = sys._getframe(1)
    while frame.f_back and (
        _is_library(frame.f_globals.get("__name__", ""))
        or (skip_installed and "site-packages" in frame.f_code.co_filename)
    ):
        called, frame = frame, frame.f_back
    return frame, called


def _is_library(module: str) -> bool:
    package = module.partition(".")[0]
    return package in ("torch", "shardplug", "contextlib") or package.startswith("shardplug_")
