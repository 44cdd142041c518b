"""Readers of the calibration files of public data sets."""

import logging
import re
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from siamese_ros.errors import InputError
from siamese_ros.geometry.camera import (
    Camera,
    check_principal_point,
    is_plausible_focal_length,
    parse_distortion,
)
from siamese_ros.geometry.stereo_calibration import RigCalibration
from siamese_ros.io.tables import read_labelled_row, read_lines, read_yaml, split_cells

log = logging.getLogger(__name__)

# TUM RGB-D publishes the calibrations of its three Kinects on its web site, not in the sequences.
_FREIBURG_CAMERAS = {
    "1": Camera(640, 480, 517.3, 516.5, 318.6, 255.3, (0.2624, -0.9531, -0.0054, 0.0026, 1.1633)),
    "2": Camera(640, 480, 520.9, 521.0, 325.1, 249.7, (0.2312, -0.7849, -0.0033, -0.0001, 0.9172)),
    "3": Camera(640, 480, 535.4, 539.2, 320.1, 247.6),
}


def find_freiburg_camera(text: str) -> Camera | None:
    """Return the calibration of the TUM RGB-D sequence whose name occurs in `text`, or None."""
    match = re.search("rgbd_dataset_freiburg([123])", text)
    return _FREIBURG_CAMERAS[match[1]] if match else None


def read_kitti_camera(path: Path, label: str, width: int, height: int) -> Camera | None:
    """Read the row `label` of a KITTI `calib.txt`. The file omits `width` and `height`."""
    fx, _, cx, _, _, fy, cy, *_ = read_labelled_row(path, label, 12).tolist()
    is_focal_valid = all(is_plausible_focal_length(focal, width, height) for focal in (fx, fy))
    if not (is_focal_valid and 0 < cx < width and 0 < cy < height):
        raise InputError(
            f"{path}: focal lengths ({fx:g}, {fy:g}) and principal point "
            f"({cx:g}, {cy:g}) are implausible for {width}x{height} images"
        )
    return _make_camera(path, (width, height), [fx, fy, cx, cy], model="", coefficients=[])


def read_kitti_rig(path: Path, right_index: int, width: int, height: int) -> RigCalibration:
    """Read the rectified pair of camera `right_index` and its predecessor from `calib.txt`."""
    cameras, offsets_m = [], []
    for label in (f"P{right_index - 1}", f"P{right_index}"):
        if not (camera := read_kitti_camera(path, label, width, height)):
            raise InputError(f"{path}: {label} is not a valid calibration")
        cameras.append(camera)
        offsets_m.append(np.linalg.solve(camera.matrix, read_labelled_row(path, label, 12)[3::4]))
    return RigCalibration(cameras[0], cameras[1], translation=tuple(offsets_m[1] - offsets_m[0]))


def find_sensor_file(directory: Path) -> tuple[Path | None, str]:
    """Return the `sensor.yaml` or `camchain.yaml` for `directory` or None, and its camera name."""
    directory = directory.resolve()
    names, sensor_name = ["sensor.yaml", "camchain.yaml"], "cam0"
    if re.fullmatch(r"cam\d+", directory.name):  # a rig camera, as in TUM-VI's `dso` and `mav0`
        names += ["../camchain.yaml", "../../dso/camchain.yaml"]
        sensor_name = directory.name
    return next(filter(Path.is_file, (directory / name for name in names)), None), sensor_name


def read_asl_rig(left_directory: Path, right_directory: Path) -> RigCalibration:
    """Read the intrinsics and extrinsics of two EuRoC or TUM-VI camera directories."""
    cameras, poses = [], []
    for directory in (left_directory, right_directory):
        path, name = find_sensor_file(directory)
        if not (path and (camera := read_asl_camera(path, name))):
            raise InputError(f"{directory} has no valid sensor.yaml or camchain.yaml")
        if (body_from_camera := read_extrinsics(path, name)) is None:
            raise InputError(f"{path} has no T_BS or T_cam_imu, so the baseline is unknown")
        cameras.append(camera)
        poses.append(body_from_camera)
    right_from_left = np.linalg.pinv(poses[1]) @ poses[0]
    rotation = cv2.Rodrigues(right_from_left[:3, :3])[0]
    return RigCalibration(cameras[0], cameras[1], rotation, tuple(right_from_left[:3, 3]))


def read_asl_camera(path: Path, sensor_name: str) -> Camera | None:
    """Read EuRoC's `sensor.yaml`, or the camera `sensor_name` of Kalibr's `camchain.yaml`."""
    try:
        sensor = _read_sensor(path, sensor_name)
        if (camera_model := sensor.get("camera_model", "pinhole")) != "pinhole":
            log.warning("ignoring %s: camera_model is %r; expected 'pinhole'", path, camera_model)
            return None
        coefficients = sensor.get("distortion_coefficients", sensor.get("distortion_coeffs", []))
        model = sensor.get("distortion_model", "")
        return _make_camera(path, sensor["resolution"], sensor["intrinsics"], model, coefficients)
    except KeyError as error:
        raise InputError(f"{path} has no key {error}") from error


def read_extrinsics(path: Path, sensor_name: str = "") -> np.ndarray | None:
    """Return `body_from_sensor` (4, 4) from a `sensor.yaml` or `camchain.yaml`, or None."""
    sensor = _read_sensor(path, sensor_name)
    try:
        if "T_BS" in sensor:
            body_from_sensor = np.array(sensor["T_BS"]["data"], float).reshape(4, 4)
        elif "T_cam_imu" in sensor:
            body_from_sensor = np.linalg.inv(np.array(sensor["T_cam_imu"], float).reshape(4, 4))
        else:
            return None
        rotation = body_from_sensor[:3, :3]
        if not np.isfinite(body_from_sensor).all():
            raise ValueError("a value is not finite")
        if not np.allclose(rotation @ rotation.T, np.eye(3), atol=0.01):
            raise ValueError("the rotation is not orthonormal within 0.01")
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path}: the extrinsics are not a 4x4 transform: {error}") from error
    return body_from_sensor


def _read_sensor(path: Path, sensor_name: str) -> dict[str, Any]:
    document = read_yaml(path)
    sensor = document.get(sensor_name, document) if isinstance(document, dict) else None
    if not isinstance(sensor, dict):
        raise InputError(f"{path} contains no mapping of sensor parameters")
    return sensor


def read_dso_camera(path: Path) -> Camera | None:
    """Read a TUM mono or TUM-VI `camera.txt`: a model name and parameters, then the image size."""
    try:
        model_cells, size, *_ = filter(None, (split_cells(line) for _, line in read_lines(path)))
        model = model_cells.pop(0).lower() if model_cells[0].isalpha() else ""
        parameters, (width, height) = np.array(model_cells, float), map(int, size)
        intrinsics, coefficients = parameters[:4].reshape(4), parameters[4:]
    except ValueError as error:
        raise InputError(f"{path} is not a DSO camera.txt: {error}") from error
    if max(intrinsics[2:]) < 1:  # the intrinsics are normalised by the image size
        intrinsics = intrinsics * (width, height, width, height) - (0, 0, 0.5, 0.5)
    model = model or ("fov" if len(coefficients) == 1 else "radtan")
    return _make_camera(path, (width, height), intrinsics, model, coefficients)


def _make_camera(
    path: Path, size: Any, intrinsics: Any, model: Any, coefficients: Any
) -> Camera | None:
    try:
        (width, height), (fx, fy, cx, cy) = map(int, size), map(float, intrinsics)
        if model == "fov" and any(coefficients):
            corner_radius = np.hypot(cx / fx, cy / fy)
            focal_scale, *coefficients = _fit_equidistant_to_fov(coefficients[0], corner_radius)
            fx, fy, model = fx * focal_scale, fy * focal_scale, "equidistant"
        check_principal_point(cx, cy, width, height)
        return Camera(width, height, fx, fy, cx, cy, *parse_distortion(str(model), coefficients))
    except (ArithmeticError, TypeError, ValueError) as error:
        log.warning("ignoring %s: %s", path, error)
        return None


def _fit_equidistant_to_fov(omega: float, max_radius: float) -> list[float]:
    """Return the focal length scale and four equidistant coefficients that fit Devernay's
    field-of-view model with parameter `omega`, up to the distorted radius `max_radius`."""
    radii = np.linspace(0, min(max_radius, 1.5 / omega), 100)
    angles = np.arctan(np.tan(radii * omega) / (2 * np.tan(omega / 2)))
    polynomial = np.linalg.lstsq(angles[:, None] ** (1, 3, 5, 7, 9), radii, rcond=None)[0]
    return [float(polynomial[0]), *(polynomial[1:] / polynomial[0]).tolist()]
