"""Gets one nameless shared-memory file into the hands of every rank.

The file never has a name, so no crash can leave it behind. Its descriptor travels over a socket in
the abstract namespace, which leaves nothing behind either.
"""

import contextlib
import os
import secrets
import socket
import struct
import tempfile

from shardplug import settings

DIRECTORY = "/dev/shm"


def create(nbytes: int) -> int:
    """A zeroed file with all its room reserved, so that no later write can end in SIGBUS."""
    try:
        with tempfile.TemporaryFile(dir=DIRECTORY) as file:
            os.posix_fallocate(file.fileno(), 0, nbytes)
            return os.dup(file.fileno())
    except OSError as error:
        raise OSError(f"cannot reserve {nbytes:,} bytes in {DIRECTORY}: {error.strerror}") from None


def new_address() -> str:
    return f"\0shardplug-{secrets.token_hex(16)}"


def listen(link: socket.socket, address: str) -> None:
    link.bind(address)
    link.listen(socket.SOMAXCONN)


def connect(link: socket.socket, address: str) -> None:
    link.settimeout(settings.timeout())
    link.connect(address)
    if not _is_own_user(link):
        raise PermissionError("rank 0 runs as another user")


def send(link: socket.socket, fd: int) -> None:
    """Give `fd` to each of this user's processes that has connected by now."""
    link.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        while True:
            with link.accept()[0] as peer, contextlib.suppress(ConnectionError):
                if _is_own_user(peer):
                    socket.send_fds(peer, [b"."], [fd])


def receive(link: socket.socket) -> int:
    fds = socket.recv_fds(link, 1, 1)[1]
    if not fds:
        raise OSError("the segment's descriptor did not arrive from rank 0")
    os.set_inheritable(fds[0], False)
    return fds[0]


def _is_own_user(link: socket.socket) -> bool:
    credentials = struct.Struct("iII")  # process, user, group
    packed = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size)
    return credentials.unpack(packed)[1] == os.geteuid()
