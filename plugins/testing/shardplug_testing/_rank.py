"""The main loop of a `RankPool`'s rank."""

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
from multiprocessing.connection import Connection
from pathlib import Path

import numpy
import torch
import torch.distributed as dist

from shardplug import groups_in_use, op_table, unregister_plugin
from shardplug.errors import CollectiveError, FallbackWarning
from shardplug_testing import sim
from shardplug_testing._pickling import dumps
from shardplug_testing._report import Outcome


def serve(connection: Connection) -> None:
    """Join the group, then answer calls until the connection closes."""
    rank, env, size, device, backend, folder, sys.path[:] = connection.recv()
    _write_to(folder, rank)
    loopback = {"GLOO_SOCKET_IFNAME": os.environ["GLOO_SOCKET_IFNAME"]}
    _set_environment({**env, **loopback})
    if device == "sim":
        sim.install()
    elif device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    store = dist.FileStore(str(folder / "store"), size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    world = dist.group.WORLD
    assert world is not None
    op_table()  # now, so that importing plugins does not count against a call's time limit
    connection.send(Outcome(time.monotonic()))
    with contextlib.suppress(EOFError):
        while True:
            env, directory, sys.path[:], filters, call = connection.recv()
            _set_environment({**env, **loopback})
            os.chdir(directory)
            connection.send(_answer(call, filters, world, device))


def _write_to(folder: Path, rank: int) -> None:
    """Send output, and the stack at a crash or on SIGUSR1, to files that the pool reads."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
    output = os.open(folder / f"{rank}.out", flags)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.stdout = sys.stderr  # line-buffered, so that a rank that hangs has shown what it printed
    stack = os.open(folder / f"{rank}.stack", flags)
    faulthandler.enable(stack, all_threads=False)
    faulthandler.register(signal.SIGUSR1, stack, all_threads=False)


def _answer(call: bytes, filters: list[bytes], world: dist.ProcessGroup, device: str) -> Outcome:
    """Make a pickled call under the caller's warning filters, and undo what it registered."""
    try:
        _reset()  # unpickling imports modules, which must draw the same numbers on every rank
        function, args, kwargs = pickle.loads(call)
        _reset()
        plugins, transports = _plugins(), op_table().hooks("shardplug_transport")
        with warnings.catch_warnings(record=True) as caught:
            warnings.resetwarnings()
            for entry in filters:
                with contextlib.suppress(ImportError, AttributeError):  # a class may not import
                    warnings.filters.append(pickle.loads(entry))  # type: ignore[attr-defined]
            value = dumps(function(*args, **kwargs))
        torch.get_device_module(device).synchronize()  # a device-side assertion fails this call
        shown = [(str(w.message), dumps(w.category), w.filename, w.lineno) for w in caught]
        # A group keeps its transport, so unregistering that is not enough.
        reusable = transports == op_table().hooks("shardplug_transport")
        for name in _plugins().keys() - plugins.keys():
            unregister_plugin(name)
        position = _position(world) if reusable and _plugins() == plugins else None
        return Outcome(time.monotonic(), value, position=position, warnings=shown)
    except BaseException as error:
        knock_on = isinstance(error, CollectiveError)
        return Outcome(time.monotonic(), failure=_describe(error), knock_on=knock_on)
    finally:
        sys.stderr.flush()


def _reset() -> None:
    """Give a call the same process-wide state, whatever ran before it."""
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float32)
    torch.set_default_device(None)
    torch.set_grad_enabled(True)
    torch.set_anomaly_enabled(False)
    FallbackWarning.issued.clear()
    for group in groups_in_use().values():
        if group.spot_checks:
            group.spot_checks.reset()
    random.seed(0)
    numpy.random.seed(0)
    torch.manual_seed(0)


def _plugins() -> dict[str, object]:
    return {name: p.value for name, p in op_table().plugins.items() if p.state == "loaded"}


def _position(world: dist.ProcessGroup) -> dict[object, object] | None:
    """The position of each group in use, by its name and ranks. None if one is unusable."""
    groups = groups_in_use()
    found: dict[object, object] = {(k.group_name, x.ranks): x.position for k, x in groups.items()}
    if dist.group.WORLD is not world or None in found.values():
        return None
    return {"the default group is in use": world in groups, **found}


def _set_environment(env: dict[str, str]) -> None:
    for name in os.environ.keys() - env.keys():
        del os.environ[name]
    os.environ.update(env)


def _describe(error: BaseException) -> str:
    """A summary line, then the traceback without the frames that only carried the call here."""
    trace, kit = traceback.TracebackException.from_exception(error), Path(__file__).parent
    while len(trace.stack) > 1 and kit in Path(trace.stack[0].filename).parents:
        del trace.stack[0]
    summary = f"{type(error).__name__}: {error}".splitlines()[0]
    return f"{summary}\n\n{''.join(trace.format())}"
