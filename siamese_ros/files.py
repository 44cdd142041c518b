"""Atomic writes: neither a concurrent reader nor a crash exposes a partial file or directory."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from siamese_ros.errors import InputError

PRIVATE_FILE_MODE = 0o600
PRIVATE_DIRECTORY_MODE = 0o700


@contextmanager
def replace_path_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path`, and inherits its mode, if the block succeeds."""
    with _make_temporary_path(path) as temporary_path:
        yield temporary_path
        with suppress(FileNotFoundError, PermissionError):  # `path` is new, or on a FAT volume.
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)


@contextmanager
def create_path_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `path`, with owner-only access, if the block succeeds.

    The caller creates a file or a directory there. An existing `path` is never replaced.
    """
    if os.path.lexists(path):
        raise InputError(f"{path} exists; choose a new name")
    with _make_temporary_path(path) as temporary_path:
        yield temporary_path
        # Exclusive creation fails if `path` was created after the check above.
        if temporary_path.is_dir():
            path.mkdir(PRIVATE_DIRECTORY_MODE)
        else:
            path.touch(PRIVATE_FILE_MODE, exist_ok=False)
        with suppress(PermissionError):
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)


@contextmanager
def _make_temporary_path(path: Path) -> Iterator[Path]:
    """Yield a path in an owner-only directory, which protects the file until its mode is set."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        temporary_directory = tempfile.TemporaryDirectory(prefix=".siamese_ros-", dir=path.parent)
    except OSError as error:  # Report `path` instead of the temporary directory.
        raise OSError(error.errno, error.strerror, str(path)) from error
    with temporary_directory as directory:
        yield Path(directory, path.name)
