"""The lock on a map file, which creates it, excludes other writers and detects its removal."""

import fcntl
import itertools
import os
import shutil
import struct
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from siamese_ros.errors import InputError
from siamese_ros.files import PRIVATE_FILE_MODE, replace_path_atomically
from siamese_ros.mapping import integrity, schema
from siamese_ros.mapping.contents import MapSnapshot
from siamese_ros.mapping.integrity import get_sidecar_path

# A `struct flock` for byte 0, which SQLite never locks. On NFS, `flock()` would lock every byte.
_WRITE_LOCK = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 1, 0)


class FileLock:
    """A descriptor of `path`, write-locked unless `read_only`, and closed with `exit_stack`."""

    def __init__(self, path: Path, read_only: bool, exit_stack: ExitStack) -> None:
        self.path, self._resolved_path, self._exit_stack = path, path.resolve(), exit_stack
        if read_only:
            self._acquire_file(os.O_RDONLY)
            return
        self._resolved_path.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(self._resolved_path.parent, os.W_OK):
            raise InputError(f"cannot write in the directory of the map {path}; open it read-only")
        self._acquire_file(os.O_RDWR | os.O_CREAT)
        if self.is_empty:  # The writer of a deleted map at this path may still be using its WAL.
            for suffix in ("-wal", "-shm"):
                get_sidecar_path(path, suffix).unlink(missing_ok=True)
        elif get_sidecar_path(path, "-journal").exists() and integrity.read_journal_mode(path):
            with suppress(*schema.READ_ERRORS), closing(schema.open_connection(path)) as db:
                db.execute("PRAGMA schema_version")  # Rolls back the hot journal of a crash.

    def _acquire_file(self, flags: int) -> None:
        fd = os.open(self._resolved_path, flags, PRIVATE_FILE_MODE)
        self._exit_stack.callback(os.close, fd)
        try:
            if flags != os.O_RDONLY:
                fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _WRITE_LOCK)
        except (BlockingIOError, PermissionError) as error:
            message = f"another matcher is writing the map {self.path}; open it read-only"
            raise InputError(message) from error
        self._file_stat = os.fstat(fd)

    @property
    def is_empty(self) -> bool:
        """Whether the file's size is 0, so that it has no tables yet."""
        return not self._resolved_path.stat().st_size

    @property
    def is_stale(self) -> bool:
        """Whether the file has been deleted, moved or replaced since it was opened."""
        return not is_same_file(self._file_stat, self._resolved_path)

    def rebuild_file(self, snapshot: MapSnapshot) -> Path:
        """Replace the file with the valid rows of `snapshot`, and return the original's new path.

        The replacement is atomic: the path always refers to the original or to the complete copy.
        """
        suffixes = (f".damaged{index or ''}" for index in itertools.count())
        candidates = (get_sidecar_path(self.path, suffix) for suffix in suffixes)
        backup_path = next(path for path in candidates if not os.path.lexists(path))
        with replace_path_atomically(self._resolved_path) as temporary_path:
            snapshot.save_as(temporary_path)
            try:
                backup_path.hardlink_to(self._resolved_path)
            except OSError:  # FAT does not support hard links.
                shutil.copy2(self._resolved_path, backup_path)
            with suppress(FileNotFoundError):
                get_sidecar_path(self.path, "-wal").replace(get_sidecar_path(backup_path, "-wal"))
            get_sidecar_path(self.path, "-shm").unlink(missing_ok=True)
        self._acquire_file(os.O_RDWR)
        return backup_path


def is_same_file(file_stat: os.stat_result, path: Path) -> bool:
    """Return whether `path` refers to the inode of `file_stat`."""
    try:
        return os.path.samestat(file_stat, path.stat())
    except OSError:
        return False
