"""A checkpoint's folder: who may use it now, the commit, and which files may be deleted.

A save writes files under a new id, and commits by renaming its manifest into place. Before it
writes anything it notes that id in the lock file. Only files of noted saves are ever deleted.
"""

import errno
import fcntl
import json
import os
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shardplug import settings
from shardplug.errors import CheckpointError
from shardplug_checkpoint import _manifest
from shardplug_checkpoint._manifest import SAVE_ID, File
from shardplug_checkpoint._safetensors import new_file, write
from shardplug_checkpoint._team import Team

LOCK = ".shardplug-lock"
OWN_FILE = re.compile(rf"shards-({SAVE_ID})-([0-9]{{5,}}\.safetensors|manifest\.tmp)")
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextmanager
def opened(path: str, team: Team, writing: bool) -> Iterator["Folder"]:
    """The folder, locked by the team's first rank: alone to write, or beside others to read."""
    folder = Folder(path)
    try:
        steps = folder.lock(writing) if team.rank == 0 else ()
        team.work(f"waiting for another save or load of {path}", steps)
        yield folder
    finally:
        folder.unlock()


class Folder:
    """A checkpoint's folder and its lock. Only the first rank of a team locks or changes it."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._lock: int | None = None
        self._saves = set[str]()

    def lock(self, writing: bool) -> Iterator[int]:
        """Take the lock, yielding while another has it. The system frees a dead holder's."""
        flags = os.O_RDWR | os.O_CREAT | os.O_APPEND if writing else os.O_RDONLY | os.O_NONBLOCK
        if writing:
            make_folder(self.path)
            self._current()  # a refused save leaves no lock file behind
        try:
            self._lock = os.open(os.path.join(self.path, LOCK), flags | os.O_NOFOLLOW, 0o666)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            if writing:
                raise
            return  # a copy needs no lock file
        mode = fcntl.LOCK_EX if writing else fcntl.LOCK_SH
        deadline = time.monotonic() + settings.timeout()
        while True:
            try:
                fcntl.flock(self._lock, mode | fcntl.LOCK_NB)
                return
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise TimeoutError(
                        f"another save or load has been using {self.path} for "
                        f"{settings.timeout():g} s (SHARDPLUG_TIMEOUT)"
                    ) from None
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
                # The noted saves may then still be running, so their files are left alone.
                return self.unlock()
            time.sleep(0.02)
            yield 0

    def unlock(self) -> None:
        if self._lock is not None:
            with suppress(OSError):
                fcntl.flock(self._lock, fcntl.LOCK_UN)  # a forked child may share the descriptor
            with suppress(OSError):
                os.close(self._lock)
            self._lock = None

    def begin(self) -> str:
        """Make room by deleting what interrupted saves left, and return the id of a new save."""
        self._saves = self._noted() | (self._current() or set())
        self.tidy()
        save_id = secrets.token_hex(8)
        self._saves.add(save_id)
        if self._lock is not None:
            try:
                write(self._lock, "".join(f"\n{each}" for each in self._saves).encode())
                os.fsync(self._lock)
            except OSError as error:
                raise OSError(error.errno, error.strerror, os.path.join(self.path, LOCK)) from None
        return save_id

    def commit(self, save_id: str, files: dict[str, File], manifest: bytes) -> None:
        """Make a save, whose files are already on the disk, the folder's checkpoint."""
        for name, file in files.items():
            path = os.path.join(self.path, name)
            if not os.path.exists(path) or os.path.getsize(path) != file.size:
                raise CheckpointError(
                    f"the first rank cannot see all of {path}, which another rank wrote. "
                    "The folder must be on a file system that all ranks share"
                )
        draft = os.path.join(self.path, f"shards-{save_id}-manifest.tmp")
        with new_file(draft) as descriptor:
            write(descriptor, manifest)
        sync_folder(self.path)
        os.replace(draft, os.path.join(self.path, _manifest.NAME))
        sync_folder(self.path)

    def tidy(self) -> None:
        """Delete the files of every known save but the manifest's. The next save tries again."""
        with suppress(OSError, CheckpointError):
            if (current := self._current()) is None:
                return
            sync_folder(self.path)  # or a crash could bring back a manifest that needs them
            for name in os.listdir(self.path):
                if (match := OWN_FILE.fullmatch(name)) and match[1] in self._saves - current:
                    with suppress(FileNotFoundError):
                        os.unlink(os.path.join(self.path, name))
            if self._lock is not None:
                os.ftruncate(self._lock, 0)
                write(self._lock, "".join(current).encode())

    def _noted(self) -> set[str]:
        """The ids of the saves that the lock file lists."""
        if self._lock is None:
            return set()
        notes = os.pread(self._lock, os.fstat(self._lock).st_size, 0).decode(errors="replace")
        return {line for line in notes.split() if re.fullmatch(SAVE_ID, line)}

    def _current(self) -> set[str] | None:
        """The manifest's id in a set, which is empty if there is none. None if it is damaged."""
        try:
            data = _manifest.read_bytes(self.path)
        except FileNotFoundError:
            return set()
        marked = json.dumps(_manifest.FORMAT).encode() in data[:256]
        found = re.search(rf'"id": "({SAVE_ID})"'.encode(), data[:256])
        if marked and found and _manifest.is_intact(data):
            return {found[1].decode()}
        if marked or (not _is_json(data) and any(map(OWN_FILE.fullmatch, os.listdir(self.path)))):
            return None
        raise FileExistsError(
            errno.EEXIST,
            "a save would replace a file that is not a checkpoint's; choose another folder",
            os.path.join(self.path, _manifest.NAME),
        )


def _is_json(data: bytes) -> bool:
    try:
        json.loads(data)
    except (ValueError, RecursionError):
        return False
    return True


def make_folder(path: str) -> None:
    """Make a folder and its parents, so that they outlast a crash."""
    if not os.path.isdir(path):
        make_folder(os.path.dirname(path))
        try:
            os.mkdir(path)
        except FileExistsError:
            if not os.path.isdir(path):
                raise NotADirectoryError(errno.ENOTDIR, "a folder is needed here", path) from None
        sync_folder(os.path.dirname(path))


def sync_folder(path: str) -> None:
    """Make the names in a folder outlast a crash."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # not every file system can
            raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(descriptor)


def absolute(path: str) -> str:
    """The path from the root. `..` is kept, since after a link it is not the parent in the text."""
    return str(Path(path).absolute())
