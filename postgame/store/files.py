"""Writing local files so that a crash leaves the old content or the new, and nothing between."""

from __future__ import annotations

import errno
import os
import sys
from contextlib import suppress
from pathlib import Path

from postgame.errors import RunExistsError

PARTIAL = ".partial"
LOCK = ".lock"


class Batch:
    """Files that are written aside, and take their places once they are safely on disk."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._keys: dict[str, None] = {}
        self._folders: set[Path] = set()

    def put(self, key: str, data: bytes) -> None:
        """Write the file ``key``, which readers see only after `publish`."""
        path = self._root / (key + PARTIAL)
        self._keys[key] = None
        if path.parent not in self._folders:
            self._make_folder(path.parent)
        path.write_bytes(data)

    def _make_folder(self, folder: Path) -> None:
        if folder != self._root and not folder.is_dir():
            self._make_folder(folder.parent)
            folder.mkdir()
        self._folders.add(folder)

    def publish(self) -> None:
        """Sync every file, rename it, and sync the folders that changed."""
        for key in self._keys:
            sync(self._root / (key + PARTIAL))
        for key in self._keys:
            (self._root / (key + PARTIAL)).replace(self._root / key)
        for folder in self._folders:
            sync(folder)
        self._keys, self._folders = {}, set()

    def abandon(self) -> None:
        """Remove the files that were not published."""
        for key in self._keys:
            with suppress(OSError):
                (self._root / (key + PARTIAL)).unlink()


def write_atomically(path: Path, data: bytes) -> None:
    """Replace the file at ``path``."""
    batch = Batch(path.parent)
    try:
        batch.put(path.name, data)
        batch.publish()
    finally:
        batch.abandon()


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of files, is on disk."""
    if sys.platform == "win32" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some mounts cannot sync folders.
            raise
    finally:
        os.close(descriptor)


class WriterLock:
    """The right to write a run. The system takes it back when its process dies."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / LOCK
        self._file = self.path.open("ab")
        try:
            _lock(self._file.fileno())
            # The previous holder removes the file, perhaps after it was opened here.
            taken = not os.path.samestat(os.fstat(self._file.fileno()), self.path.stat())
        except (BlockingIOError, PermissionError, FileNotFoundError):
            taken = True
        if taken:
            self._file.close()
            raise RunExistsError(
                f"Another recorder is writing {folder}. Stop it, or record to another path."
            )

    def release(self) -> None:
        """Let another writer in."""
        if not self._file.closed:
            with suppress(OSError):
                self.path.unlink()
            self._file.close()

    def disown(self) -> None:
        """Drop a forked child's share, which would outlive the writer and keep the run locked."""
        self._file.close()


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # Cluster file systems are often mounted without locks.
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):
                raise
