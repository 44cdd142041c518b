"""Sorting, filtering and timestamp parsing of file names."""

import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from pathlib import Path, PurePath
from typing import TypeVar

PathT = TypeVar("PathT", bound=PurePath)

IMAGE_SUFFIXES = {".bmp", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_DECIMAL_SECONDS = re.compile(r"([0-9]{1,10})\.([0-9]+)")
# Unix time in fractional seconds, or in integer milli-, micro- or nanoseconds. The leading 1
# distinguishes it from a date and from a zero-padded index.
_UNIX_TIME = re.compile(r"(?<![0-9])(1[0-9]{9})(\.[0-9]+|[_-][0-9]{9}|(?:[0-9]{3}){0,3})(?![0-9])")


def sort_naturally(paths: Iterable[PathT]) -> list[PathT]:
    """Sort `paths` so that `Frame2` precedes `Frame10`, and the timestamp `1.25` precedes `1.5`."""

    def make_sort_key(path: PathT) -> tuple[list[str], list[Decimal], str]:
        if _DECIMAL_SECONDS.fullmatch(path.stem):
            return ["", ""], [Decimal(path.stem)], path.name
        parts = re.split(r"([0-9]+)", path.stem.casefold())
        return parts[::2], [Decimal(part) for part in parts[1::2]], path.name

    return sorted(paths, key=make_sort_key)


def filter_images(paths: Iterable[PathT]) -> list[PathT]:
    """Return the non-hidden image files in `paths`, in natural order."""
    return sort_naturally(
        path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES and path.name[0] != "."
    )


def list_images(directory: Path) -> list[Path]:
    """Return the non-hidden image files in `directory`, in natural order."""
    return filter_images(path for path in directory.iterdir() if not path.is_dir())


def parse_name_stamps_ns(paths: Sequence[PurePath]) -> list[int] | None:
    """Return the timestamps in the names of `paths`, or None unless all have a unique one."""
    stamps_ns = []
    for path in paths:
        if not (match := _DECIMAL_SECONDS.fullmatch(path.stem) or _UNIX_TIME.search(path.stem)):
            return None
        stamps_ns.append(int(match[1] + match[2].lstrip("._-").ljust(9, "0")[:9]))
    are_unique = len(set(stamps_ns)) == len(stamps_ns)
    return stamps_ns if are_unique and max(stamps_ns, default=0) < 2**62 else None
