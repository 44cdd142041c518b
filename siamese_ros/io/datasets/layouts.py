"""Detection of the images, timestamps and depth in a EuRoC, TUM, KITTI or flat directory."""

import itertools
import logging
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from siamese_ros.errors import InputError
from siamese_ros.io.datasets.file_names import (
    IMAGE_SUFFIXES,
    filter_images,
    list_images,
    parse_name_stamps_ns,
)
from siamese_ros.io.frames import NOMINAL_PERIOD_NS
from siamese_ros.io.images.depth import SYNC_TOLERANCE_NS
from siamese_ros.io.tables import read_table

log = logging.getLogger(__name__)

StampedPaths = list[tuple[int, Path]]  # (stamp_ns, path)
_IMAGE_DIRECTORY_NAMES = ("images", "image_0", "image_2", "rgb", "color")
_RIGHT_DIRECTORY_NAMES = {"cam0": "cam1", "image_0": "image_1", "image_2": "image_3"}
_TUM_DEPTH_UNIT_M = 1 / 5000
_TUM_SYNC_TOLERANCE_NS = 20_000_000  # the tolerance of TUM's association tools


@dataclass(frozen=True)
class DatasetLayout:
    """The timestamped files of a data set. If `archive` is set, `images` are paths inside it."""

    calibration_directory: Path
    images: StampedPaths
    depths: StampedPaths = field(default_factory=list)
    depth_unit_m: float | None = None
    sync_tolerance_ns: int = SYNC_TOLERANCE_NS
    archive: Path | None = None


def detect_layout(root: Path, with_depth: bool) -> DatasetLayout:
    """Detect the layout of the directory `root`. List its depth images if `with_depth` is set."""
    if directory := find_asl_camera_directory(root):
        return DatasetLayout(directory, _read_file_list(directory / "data.csv", directory / "data"))
    archive = None
    is_tum_rgbd = (root / "rgb.txt").is_file()
    if is_tum_rgbd:
        images = _read_file_list(root / "rgb.txt", root)
    else:
        location = next(filter(Path.is_dir, (root / name for name in _IMAGE_DIRECTORY_NAMES)), root)
        if location == root and (root / "images.zip").is_file():
            location = archive = root / "images.zip"
        paths = _list_archive_images(archive) if archive else list_images(location)
        if not paths:
            raise InputError(f"{location} contains no images ({' '.join(sorted(IMAGE_SUFFIXES))})")
        images = _assign_stamps(paths, root / "times.txt")
    if not with_depth:
        return DatasetLayout(root, images, archive=archive)
    if (root / "depth.txt").is_file():
        depths = sorted(_read_file_list(root / "depth.txt", root))
    else:
        depths = _associate_images(images, root / "depth") if (root / "depth").is_dir() else []
    if is_tum_rgbd:
        return DatasetLayout(root, images, depths, _TUM_DEPTH_UNIT_M, _TUM_SYNC_TOLERANCE_NS)
    return DatasetLayout(root, images, depths, archive=archive)


def find_asl_camera_directory(root: Path) -> Path | None:
    """Return `root` if it is a EuRoC or TUM-VI camera directory, else its `cam0`, else None."""
    for directory in (root, root / "cam0", root / "mav0" / "cam0"):
        if (directory / "data.csv").is_file() and (directory / "data").is_dir():
            return directory
    return None


def find_right_directory(layout: DatasetLayout) -> Path | None:
    """Return the directory of the right camera in EuRoC's or KITTI's layout, or None."""
    root = layout.calibration_directory
    is_asl = find_asl_camera_directory(root) is not None
    left = root.resolve() if is_asl else layout.images[0][1].parent
    name = _RIGHT_DIRECTORY_NAMES.get(left.name)
    return left.with_name(name) if name and left.with_name(name).is_dir() else None


def list_right_images(directory: Path, left_images: StampedPaths) -> StampedPaths:
    """Return the timestamped images of the right camera's `directory`."""
    if find_asl_camera_directory(directory):
        return _read_file_list(directory / "data.csv", directory / "data")
    return _associate_images(left_images, directory)


def _read_file_list(path: Path, directory: Path) -> StampedPaths:
    """Read the rows of `path`, which hold a timestamp and a file name relative to `directory`."""
    table = read_table(path)
    if table.column_count < 2:
        raise table.make_error(0, "found 1 column; expected a timestamp and a file name")
    time_column = table.find_time_column() or 0
    file_columns = (index for index, name in enumerate(table.header) if "file" in name)
    file_column = next(file_columns, 1 if time_column == 0 else 0)
    files = (directory / name.replace("\\", "/") for name in table.get_cells(file_column))
    return list(zip(table.parse_stamps_ns(time_column), files, strict=True))


def _list_archive_images(archive: Path) -> list[Path]:
    try:
        with zipfile.ZipFile(archive) as zip_file:
            return filter_images(map(Path, zip_file.namelist()))
    except zipfile.BadZipFile as error:
        raise InputError(f"{archive} is corrupt or truncated: {error}") from error


def _assign_stamps(paths: list[Path], times_path: Path) -> StampedPaths:
    if times_path.exists():
        stamps_ns = _read_stamps_ns(times_path)
        if len(stamps_ns) != len(paths):
            raise InputError(f"{times_path} has {len(stamps_ns)} times for {len(paths)} images")
        return list(zip(stamps_ns, paths, strict=True))
    if name_stamps_ns := parse_name_stamps_ns(paths):
        return sorted(zip(name_stamps_ns, paths, strict=True))
    return list(zip(itertools.count(0, NOMINAL_PERIOD_NS), paths))


def _read_stamps_ns(path: Path) -> list[int]:
    """Read the `times.txt` of KITTI (time) or TUM mono (index, time, optional exposure)."""
    table = read_table(path)
    time_column = table.find_time_column() if table.column_count > 1 else 0
    if time_column is None:
        table.check_column_count(1, 2, 3)
        indices, times = table.parse_floats([0, 1]).T
        if (indices % 1).any() or (np.diff(indices) <= 0).any() or (np.diff(times) < 0).any():
            raise InputError(
                f"{path} has {table.column_count} columns, which do not start with an image index "
                "and a time. Name the time in a header, and use a point as the decimal separator"
            )
        time_column = 1
    return table.parse_stamps_ns(time_column)


def _associate_images(images: StampedPaths, directory: Path) -> StampedPaths:
    """Timestamp the depth or right images in `directory`: by stamp, image name or index."""
    paths = list_images(directory)
    path_by_stem = {path.stem: path for path in paths}
    name_matches = [
        (stamp, path_by_stem[path.stem]) for stamp, path in images if path.stem in path_by_stem
    ]
    image_stamps_ns, image_paths = [stamp for stamp, _ in images], [path for _, path in images]
    stamps_ns = parse_name_stamps_ns(paths)
    if stamps_ns and parse_name_stamps_ns(image_paths) == image_stamps_ns:
        return sorted(zip(stamps_ns, paths, strict=True))
    if name_matches:
        return name_matches
    if len(paths) == len(images):
        return list(zip(image_stamps_ns, paths, strict=True))
    log.warning(
        "ignoring %s: its %d images match the %d camera images in neither name nor count",
        directory,
        len(paths),
        len(images),
    )
    return []
