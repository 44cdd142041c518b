"""The frame source for image directories: images, timestamps, calibration, depth and stereo."""

import itertools
import logging
import threading
import zipfile
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np

from siamese_ros.concurrency import parallel_map
from siamese_ros.errors import InputError
from siamese_ros.geometry.camera import Camera
from siamese_ros.geometry.stereo_calibration import RigCalibration
from siamese_ros.io.calibration import datasets
from siamese_ros.io.calibration.camera_info import find_camera_info, read_camera_info
from siamese_ros.io.datasets.layouts import detect_layout, find_right_directory, list_right_images
from siamese_ros.io.frames import Frame, Source, UnreadableFrame
from siamese_ros.io.images.decoding import decode_file, read_image
from siamese_ros.io.images.depth import StampedImage
from siamese_ros.io.recorded_depth import DepthOptions, RecordedDepthSynchroniser
from siamese_ros.io.recorded_stereo import RecordedRightSynchroniser
from siamese_ros.io.tables import read_lines

log = logging.getLogger(__name__)


class DirectorySource(Source):
    """An image directory whose files are read lazily."""

    def __init__(self, root: Path, depth: DepthOptions, with_right: bool) -> None:
        self._layout = layout = detect_layout(root, depth.is_enabled)
        self._depth_unit_m = depth.unit_m or layout.depth_unit_m
        self.has_depth = bool(layout.depths)
        self._right_directory = find_right_directory(layout) if with_right else None
        self._sensor_file, self._sensor_name = datasets.find_sensor_file(
            layout.calibration_directory
        )
        if self._sensor_file:
            self.body_from_camera = datasets.read_extrinsics(self._sensor_file, self._sensor_name)
        self._info_file = find_camera_info(layout.calibration_directory)
        self.camera_info = self._info_file and read_camera_info(self._info_file)

    def __len__(self) -> int:
        return len(self._layout.images)

    def _generate_frames(self, grey: bool) -> Iterator[Frame | UnreadableFrame]:
        layout = self._layout
        camera, is_first_image = None, True
        synchroniser = RecordedDepthSynchroniser(
            str(layout.calibration_directory), self._depth_unit_m, layout.sync_tolerance_ns
        )
        pending_depths = deque(
            StampedImage(stamp_ns, partial(read_image, path)) for stamp_ns, path in layout.depths
        )
        rights = RecordedRightSynchroniser(str(self._right_directory))
        pending_rights: deque[StampedImage] = deque()
        rig = None
        for (stamp_ns, _), image in zip(layout.images, self._read_images(grey), strict=True):
            if isinstance(image, InputError):
                yield UnreadableFrame(stamp_ns, str(image))
                continue
            if is_first_image:  # KITTI calibration files omit the image size
                camera, is_first_image = self._load_calibration(image), False
                rig, pending_rights = self._load_right_camera(image, grey)
            for queue, pending in ((synchroniser, pending_depths), (rights, pending_rights)):
                while pending and not queue.has_reached(stamp_ns):
                    queue.add(pending.popleft())
            nearest_depth = synchroniser.select_nearest(stamp_ns)
            depth = synchroniser.read_scaled_depth(nearest_depth, image, stamp_ns)
            right = rights.read_right_image(rights.select_nearest(stamp_ns), rig) if rig else None
            yield Frame(image, stamp_ns, camera, depth=depth, right=right)
        rights.check_paired_count()
        if self.has_depth:
            synchroniser.warn_if_unpaired()

    def _load_right_camera(
        self, image: np.ndarray, grey: bool
    ) -> tuple[RigCalibration | None, deque[StampedImage]]:
        """Return the stereo calibration and the right images. An invalid pair logs a warning."""
        if not (directory := self._right_directory):
            return None, deque()
        root = self._layout.calibration_directory
        try:
            if directory.name == "cam1":
                rig = datasets.read_asl_rig(root, directory)
            elif (root / "calib.txt").is_file():
                index = int(directory.name[-1])
                rig = datasets.read_kitti_rig(root / "calib.txt", index, *image.shape[1::-1])
            else:
                raise InputError(f"{root} has no calib.txt, so the baseline is unknown")
            paths = list_right_images(directory, self._layout.images)
        except (InputError, OSError) as error:
            log.warning("%s: continuing with one camera: %s", directory, error)
            return None, deque()
        images = deque(
            StampedImage(stamp, partial(read_image, path, grey)) for stamp, path in paths
        )
        return rig if images else None, images

    def _read_images(self, grey: bool) -> Iterator[np.ndarray | InputError]:
        layout, archive_lock = self._layout, threading.Lock()

        def try_read_image(path: Path) -> np.ndarray | InputError:
            try:
                if archive:
                    return _read_archive_image(archive, archive_lock, path, grey)
                return read_image(path, grey)
            except InputError as error:
                return error

        with zipfile.ZipFile(layout.archive) if layout.archive else nullcontext() as archive:
            yield from parallel_map(try_read_image, (path for _, path in layout.images))

    def _load_calibration(self, image: np.ndarray) -> Camera | None:
        directory = self._layout.calibration_directory
        if self.camera_info:
            try:
                return Camera.from_info(self.camera_info)
            except InputError as error:
                log.warning("ignoring %s: %s", self._info_file, error)
                return None
        if self._sensor_file:
            return datasets.read_asl_camera(self._sensor_file, self._sensor_name)
        if (directory / "calib.txt").exists():
            label = "P2" if self._layout.images[0][1].parent.name == "image_2" else "P0"
            return datasets.read_kitti_camera(directory / "calib.txt", label, *image.shape[1::-1])
        if (directory / "camera.txt").exists():
            return datasets.read_dso_camera(directory / "camera.txt")
        if (directory / "rgb.txt").exists():
            header = (line for _, line in itertools.islice(read_lines(directory / "rgb.txt"), 3))
            return datasets.find_freiburg_camera(" ".join([*header, directory.resolve().name]))
        return None


def _read_archive_image(
    archive: zipfile.ZipFile, lock: threading.Lock, path: Path, grey: bool
) -> np.ndarray:
    try:
        with lock:
            payload = archive.read(path.as_posix())
        return decode_file(payload, grey)
    except (InputError, KeyError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{archive.filename}: {path}: {error}") from error
