"""The main loop of a rank process."""

import contextlib
import faulthandler
import os
import pickle
import random
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import numpy
import torch
import torch.distributed as dist

from shardplug.errors import CollectiveError
from shardplug.testing._pool import dumps
from shardplug.testing._report import Outcome


def serve(connection: Connection) -> None:
    """Join the group, then answer calls until the connection closes."""
    rank, size, folder, env, sys.path[:] = connection.recv()
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
    output = os.open(folder / f"{rank}.out", flags)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.stdout = sys.stderr  # line-buffered, so that a rank that hangs has shown what it printed
    stack = os.open(folder / f"{rank}.stack", flags)
    faulthandler.enable(stack, all_threads=False)
    faulthandler.register(signal.SIGUSR1, stack, all_threads=False)
    loopback = {"GLOO_SOCKET_IFNAME": os.environ["GLOO_SOCKET_IFNAME"]}
    _set_environment({**env, **loopback})
    store = dist.FileStore(str(folder / "store"), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    connection.send(Outcome(time.monotonic()))
    with contextlib.suppress(EOFError):
        while True:
            env, directory, sys.path[:], filters, call = connection.recv()
            _set_environment({**env, **loopback})
            os.chdir(directory)
            connection.send(_answer(call, filters))


def seed() -> None:
    """Put every generator in the same state on every rank."""
    random.seed(0)
    numpy.random.seed(0)
    torch.manual_seed(0)


def _answer(call: bytes, filters: list[bytes]) -> Outcome:
    try:
        function, args, kwargs = pickle.loads(call)
        with _isolated(), warnings.catch_warnings(record=True) as caught:
            warnings.resetwarnings()
            for entry in filters:
                with contextlib.suppress(ImportError, AttributeError):  # a class that is not here
                    warnings.filters.append(pickle.loads(entry))  # type: ignore[attr-defined]
            value = dumps(function(*args, **kwargs))
        shown = [(str(w.message), dumps(w.category), w.filename, w.lineno) for w in caught]
        return Outcome(time.monotonic(), value, position=_position(), warnings=shown)
    except BaseException as error:
        knock_on = isinstance(error, CollectiveError)
        return Outcome(time.monotonic(), failure=_describe(error), knock_on=knock_on)
    finally:
        sys.stderr.flush()


@contextlib.contextmanager
def _isolated() -> Iterator[None]:
    """Give a call the same process-wide state, whatever ran before it."""
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float32)
    torch.set_default_device(None)
    torch.set_grad_enabled(True)
    torch.set_anomaly_enabled(False)
    seed()
    yield


def _position() -> object:
    if not dist.is_initialized():
        return None
    return 0


def _set_environment(env: dict[str, str]) -> None:
    for name in os.environ.keys() - env.keys():
        del os.environ[name]
    os.environ.update(env)


def _describe(error: BaseException) -> str:
    """A summary line, then the traceback without the frames that only carried the call here."""
    trace = traceback.TracebackException.from_exception(error)
    while len(trace.stack) > 1 and Path(trace.stack[0].filename).parent == Path(__file__).parent:
        del trace.stack[0]
    summary = f"{type(error).__name__}: {error}".splitlines()[0]
    return f"{summary}\n\n{''.join(trace.format())}"
