"""One rank of `shardplug run`. It runs the script as Python would, and records any failure.

The arguments are the launcher's folder and process id, the options of `verify` as JSON or `null`,
`--` or `-m`, the script and its arguments.
"""

import contextlib
import io
import json
import os
import runpy
import shutil
import signal
import sys
import threading
import time
import traceback
import types
from pathlib import Path

import shardplug
from shardplug.errors import CollectiveError, MismatchError, VerificationError
from shardplug_cli._output import reader_has_left

# How long a failed rank may spend on its threads and exit handlers while the others wait for it.
_EXIT_SECONDS = 30
_INTERNAL = ("torch.", "shardplug.", "shardplug_", "contextlib")


def main() -> None:
    folder, launcher, is_module = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[4] == "-m"
    verify = json.loads(sys.argv[3])
    del sys.argv[:5]
    script = sys.argv[0]
    threading.Thread(target=_watch, args=(launcher, folder), daemon=True).start()
    pid, rank = os.getpid(), int(os.environ["RANK"])
    (folder / f"{pid}.pid").touch()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # whole lines, so that ranks do not mix theirs
            stream.reconfigure(line_buffering=True, write_through=False)
    # The launcher prints the traceback. Hooks added after this one still hear of the error.
    sys.excepthook = lambda *_: None
    try:
        with contextlib.nullcontext() if verify is None else shardplug.verify(**verify):
            _execute(script, is_module)
    except BaseException as error:
        if os.getpid() != pid:  # this is a process that the script forked
            sys.excepthook = sys.__excepthook__
        elif isinstance(error, BrokenPipeError) and reader_has_left():
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)
            signal.raise_signal(signal.SIGPIPE)
        elif status := _status(error):
            _record(folder, rank, status, error)
            timer = threading.Timer(_EXIT_SECONDS, os._exit, [status])
            timer.daemon = True
            timer.start()
        raise


def _execute(script: str, is_module: bool) -> None:
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(script)))
    if is_module:
        runpy.run_module(script, run_name="__main__", alter_sys=True)
        return
    # Not runpy, which takes `__main__` away again while the script's threads may still pickle.
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = os.path.abspath(script)
    exec(compile(Path(script).read_bytes(), module.__file__, "exec"), vars(module))


def _watch(launcher: int, folder: Path) -> None:
    """End this rank and its children if the launcher is killed before it can end them."""
    while os.getppid() == launcher:
        time.sleep(0.25)
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)


def _status(error: BaseException) -> int:
    """The status with which Python exits on this error."""
    if not isinstance(error, SystemExit):
        return 1
    return error.code % 256 if isinstance(error.code, int) else int(error.code is not None)


def _record(folder: Path, rank: int, status: int, error: BaseException) -> None:
    """Leave the failure in a file for the launcher, or print it if that cannot be done."""
    lines = traceback.format_exception_only(error)  # a SyntaxError's begin with its place, indented
    failure = {
        "rank": rank,
        "time": time.monotonic(),
        "status": status,
        "knock_on": isinstance(error, CollectiveError),
        "traceback": "" if isinstance(error, SystemExit) else _traceback(error),
        "summary": next(line for line in lines if not line.startswith(" ")).partition("\n")[0],
    }
    with contextlib.suppress(OSError):
        # Renamed into place, because this rank may be ended at any moment.
        draft = folder / f"{rank}.draft"
        draft.write_text(json.dumps(failure))
        draft.rename(draft.with_suffix(".failed"))
        return
    print(failure["traceback"], end="", file=sys.stderr)


def _traceback(error: BaseException) -> str:
    """The traceback from the script's own frames on."""
    frames = error.__traceback__
    while frames and any(frames.tb_frame.f_globals is own for own in (globals(), vars(runpy))):
        frames = frames.tb_next
    limit = None
    # The frames that found a difference do not help to explain it.
    if isinstance(error, MismatchError | VerificationError):
        names = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(frames)]
        theirs = (n for n, name in enumerate(names, 1) if not name.startswith(_INTERNAL))
        limit = max(theirs, default=None)
    return "".join(traceback.format_exception(type(error), error, frames, limit))


if __name__ == "__main__":
    main()
