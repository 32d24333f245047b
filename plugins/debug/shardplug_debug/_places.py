"""Finds the line of the user's program that is running."""

import linecache
import sys
import sysconfig
import traceback
from types import FrameType
from typing import NamedTuple

# Python's own files, and the code that torch.fx writes.
_STANDARD = (sysconfig.get_path("stdlib"), "<frozen", "<eval_with_key>")


def is_ours(frame: FrameType) -> bool:
    """Whether a frame runs torch, shardplug or a plugin that is named `shardplug_*`."""
    package = _package(frame)
    return package in ("torch", "contextlib") or package.partition("_")[0] == "shardplug"


def _package(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def in_compiled_module() -> bool:
    """Whether a module that was given to `compile_module` is running."""
    frames = traceback.walk_stack(sys._getframe()) if "shardplug_compile" in sys.modules else ()
    return any(_package(frame) == "shardplug_compile" for frame, _ in frames)


class Place(NamedTuple):
    """A line of the user's, and the line of an installed library through which it made a call."""

    file: str
    line: int
    library: tuple[str, int] | None = None

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def quoted(self) -> str:
        """Indented lines for an error message, with their source."""
        places = {"at": self[:2]} | ({"in": self.library} if self.library else {})
        return "\n".join(
            f"  {word} {file}:{line}\n      {linecache.getline(file, line).strip()}".rstrip()
            for word, (file, line) in places.items()
        )


def here() -> Place:
    """The nearest caller that is not installed, or failing that, the nearest library's line."""
    frame: FrameType | None = sys._getframe()
    library = None
    while frame:
        file = frame.f_code.co_filename
        installed = "site-packages" in file or "dist-packages" in file
        if not is_ours(frame) and (installed or not file.startswith(_STANDARD)):
            if not installed or _package(frame) == "__main__":
                return Place(file, frame.f_lineno, library)
            library = library or (file, frame.f_lineno)
        frame = frame.f_back
    # An accelerator's backward pass runs in a thread that has no frame of the user's.
    return Place(*library or ("<backward>", 0))
