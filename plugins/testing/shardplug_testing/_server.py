"""A process that imports torch once and forks ranks on request.

multiprocessing's fork server is not used because it is shared with the code under test, runs the
caller's main module again, and leaves stuck children behind when the caller is killed.
"""

import atexit
import contextlib
import gc
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterator
from importlib import import_module
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from typing import NoReturn

# Optimizers and backward passes import dynamo on first use, which would take each rank seconds.
_PRELOAD = ("torch", "torch._dynamo", "shardplug_testing._rank")
# The usual way to ask whether there is a card starts CUDA, which a forked rank could not then use.
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
_MAIN = "import sys; sys.path[:] = sys.argv[4:]; import shardplug_testing._server as s; s.main()"


class Server:
    """The caller's end of the fork server, which also imports the modules in `preload`."""

    def __init__(self, preload: tuple[str, ...]) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="shardplug-ranks-"))
        self._lock = threading.Lock()
        self._connection, theirs = Pipe()
        loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
        arguments = [str(theirs.fileno()), str(self.folder), " ".join(preload), *sys.path]
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _MAIN, *arguments],
                env={**os.environ, **_ENVIRONMENT, "GLOO_SOCKET_IFNAME": loopback},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is the caller's to handle
            )
        atexit.register(self.close)
        # The server ends when every copy of the connection is closed, so no fork may keep one.
        os.register_at_fork(after_in_child=self._connection.close)

    def fork(self) -> tuple[int, Connection]:
        """Start a rank. Returns its process id and the connection to it."""
        ours, theirs = Pipe()
        with theirs, self._request():
            self._connection.send(None)
            send_handle(self._connection, theirs.fileno(), self.process.pid)
            return self._connection.recv(), ours

    def end(self, pid: int) -> int | None:
        """Kill a rank and whatever it started. Returns its exit code, if it is known."""
        with contextlib.suppress(OSError, EOFError), self._request():
            self._connection.send(pid)
            return self._connection.recv()
        return None

    def close(self) -> None:
        """End the server and every rank."""
        self._connection.close()
        self.process.wait()

    @property
    def usable(self) -> bool:
        return not self._connection.closed and self.process.poll() is None

    @contextlib.contextmanager
    def _request(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except BaseException:
                self._connection.close()  # a late reply would answer the wrong request
                raise


_servers: dict[tuple[str, ...], Server] = {}


def shared_server(preload: tuple[str, ...] = ()) -> Server:
    """This process's server for these modules, started on first use."""
    if preload not in _servers or not _servers[preload].usable:
        _servers[preload] = Server(preload)
    return _servers[preload]


def main() -> NoReturn:
    """Serve until the caller closes the connection or dies, then end every rank.

    A request is the id of a rank to kill, or None and then a connection for a new rank.
    """
    connection, ranks = Connection(int(sys.argv[1])), set[int]()
    try:
        for name in _PRELOAD:
            import_module(name)
        for name in sys.argv[3].split():
            with contextlib.suppress(Exception):  # a rank that needs it will fail, and say why
                import_module(name)
        gc.freeze()  # the ranks' garbage collector then skips these objects, and copies no pages
        while True:
            if pid := connection.recv():
                ranks.remove(pid)
                connection.send(_kill(pid))
                continue
            with Connection(recv_handle(connection)) as theirs:
                if (pid := os.fork()) == 0:
                    connection.close()
                    _become_rank(theirs)
            os.setpgid(pid, pid)
            ranks.add(pid)
            connection.send(pid)
    except (EOFError, ConnectionError):
        pass
    finally:
        for pid in ranks:
            _kill(pid)
        shutil.rmtree(sys.argv[2], ignore_errors=True)
    os._exit(0)  # torch takes half a second to unload


def _become_rank(connection: Connection) -> NoReturn:
    try:
        os.set_inheritable(connection.fileno(), False)
        import_module("shardplug_testing._rank").serve(connection)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _kill(pid: int) -> int:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
