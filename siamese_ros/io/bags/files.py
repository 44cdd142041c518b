"""Discovery of the files of a bag, and detection of their storage format."""

import logging
import re
import sqlite3
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

import zstandard

from siamese_ros.errors import InputError
from siamese_ros.io.bags.mcap_file import McapFile
from siamese_ros.io.bags.records import BagFile, summarise_error
from siamese_ros.io.bags.ros1_file import Ros1File
from siamese_ros.io.bags.sqlite_file import SqliteFile
from siamese_ros.io.datasets.file_names import sort_naturally
from siamese_ros.io.tables import read_yaml

log = logging.getLogger(__name__)

_READERS = {b"\x89MCAP": McapFile, b"#ROSBAG V2.0": Ros1File, b"SQLite format 3": SqliteFile}
_BAG_SUFFIXES = (".bag", ".bag.active", ".db3", ".mcap")
_METADATA_FILE_NAME = "metadata.yaml"


def _read_magic(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(16)


def _has_bag_name(path: Path) -> bool:
    return path.name.lower().removesuffix(".zstd").endswith(_BAG_SUFFIXES) and path.name[0] != "."


def list_bag_files(path: Path) -> list[Path]:
    """Return the bag files of `path` in order, or []. Its metadata may list missing files."""
    if path.name != _METADATA_FILE_NAME and not path.is_dir():
        magics = (*_READERS, zstandard.FRAME_HEADER)
        has_bag_magic = path.is_file() and _read_magic(path).startswith(magics)
        return [path] if has_bag_magic or _has_bag_name(path) else []
    directory = path if path.is_dir() else path.parent
    with suppress(InputError, LookupError, TypeError):  # an interrupted recording has no metadata
        metadata = read_yaml(directory / _METADATA_FILE_NAME)["rosbag2_bagfile_information"]
        listed_files = [directory / Path(name).name for name in metadata["relative_file_paths"]]
        if any(map(Path.is_file, listed_files)):
            return listed_files
    files = {file for file in directory.iterdir() if _has_bag_name(file) and file.is_file()}
    # Exclude the duplicates that an interrupted compression and `rosbag reindex` create.
    duplicates = {Path(f"{file}.zstd") for file in files}
    duplicates |= {file.with_suffix(".orig.bag") for file in files}
    file_by_base_name = {
        Path(re.sub(r"\.(zstd|active)$", "", file.name)): file for file in files - duplicates
    }
    return [file_by_base_name[name] for name in sort_naturally(file_by_base_name)]


def open_bag_file(path: Path) -> BagFile:
    """Open one file of a bag. The format is detected from its contents, not its name."""
    try:
        if not _read_magic(path).startswith(zstandard.FRAME_HEADER):
            return _open_uncompressed(path, display_path=path)
        temporary_directory = tempfile.TemporaryDirectory(prefix="siamese_ros-")
        decompressed_path = Path(temporary_directory.name, "decompressed")
        with path.open("rb") as source, decompressed_path.open("wb") as destination:
            try:
                zstandard.ZstdDecompressor().copy_stream(source, destination)
            except zstandard.ZstdError as error:
                log.warning("%s was only partially decompressed: %s", path, error)
        file = _open_uncompressed(decompressed_path, display_path=path)
        weakref.finalize(file, temporary_directory.cleanup)
        return file
    except FileNotFoundError as error:
        raise InputError(f"{path} is missing") from error


def _open_uncompressed(path: Path, display_path: Path) -> BagFile:
    prefix = _read_magic(path)
    reader_class = next((cls for magic, cls in _READERS.items() if prefix.startswith(magic)), None)
    if reader_class is None:
        raise InputError(f"{display_path} is {'not a bag' if prefix else 'empty'}")
    try:
        return reader_class(path, display_path)
    except sqlite3.Error as error:
        raise InputError(
            f"{display_path} is corrupt, truncated or not a bag: {summarise_error(error)}"
        ) from error
