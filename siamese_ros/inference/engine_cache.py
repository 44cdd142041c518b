"""Caches engines and build failures on disk, with checksums and an inter-process lock."""

import fcntl
import hashlib
import logging
import os
import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeVar

from siamese_ros import stopping
from siamese_ros.errors import BackendError
from siamese_ros.files import replace_path_atomically

log = logging.getLogger(__name__)

T = TypeVar("T")
_DIGEST_BYTES = hashlib.sha256().digest_size


def get_cache_path(*key: str) -> Path:
    """Return the engine's path for `key`, which names the model, TensorRT version and GPU."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return root / "siamese_ros" / (re.sub(r"[^\w.]+", "-", "-".join(key)) + ".engine")


def load_or_build(
    path: Path, build: Callable[[], bytes], load: Callable[[bytes], T], retry: bool = True
) -> T:
    """Load the plan cached at `path` or, if it is missing or unusable, build and cache one.

    `build` and `load` raise `BackendError` on failure. A plan that `load` rejects is never stored.
    A build that failed before is repeated only if `retry` is True.
    """
    failure_path = path.with_suffix(".failed")
    with ExitStack() as stack:
        with suppress(OSError):  # a read-only cache can still be read
            path.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(path.with_suffix(".lock").open("w")), fcntl.LOCK_EX)
        if plan := read_entry(path):
            try:
                return load(plan)
            except BackendError as error:
                log.warning("cannot use %s: %s", path, error)
        if not retry and (cause := read_entry(failure_path)):
            raise BackendError(
                "an earlier build failed; to retry, run `siamese-ros build-engines` or delete "
                f"{failure_path}. Cause: {cause.decode()}"
            )
        log.info("building %s, which can take minutes the first time", path)
        try:
            engine = load(plan := build())
        except BackendError as error:
            if not stopping.requested:
                write_entry(failure_path, str(error).encode())
            raise
        write_entry(path, plan)
        with suppress(OSError):
            failure_path.unlink()
        return engine


def read_entry(path: Path) -> bytes:
    """Return the content at `path`, or b"" if missing or corrupt, which could crash TensorRT."""
    try:
        stored = path.read_bytes()
    except OSError:
        return b""
    digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    if hashlib.sha256(content).digest() != digest:
        log.warning("ignoring corrupt cache file %s: SHA-256 mismatch", path)
        return b""
    return content


def write_entry(path: Path, content: bytes) -> None:
    """Store `content` with its checksum at `path`, or log a warning on an I/O error."""
    try:
        with replace_path_atomically(path) as temporary_path:
            temporary_path.write_bytes(hashlib.sha256(content).digest() + content)
    except OSError as error:
        log.warning("cannot write cache file %s, so the next start is also slow: %s", path, error)
