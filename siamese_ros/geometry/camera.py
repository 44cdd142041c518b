"""The camera model: intrinsics and lens distortion."""

import logging
import math
import re
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from siamese_ros.arrays import has_same_aspect_ratio
from siamese_ros.errors import InputError

log = logging.getLogger(__name__)

_COEFFICIENT_COUNTS = {
    "plumb_bob": (4, 5, 8),
    "rational_polynomial": (5, 8, 12, 14),
    "equidistant": (4,),
}
# The names of the two models in drivers, Kalibr and data sets. librealsense undistorts all of its
# Brown-Conrady variants as OpenCV undistorts `plumb_bob`.
_FISHEYE_NAMES = re.compile("equi|fisheye|kannala|kb4", re.IGNORECASE)
_PINHOLE_NAMES = re.compile("plumb|rational|rad.*tan|brown|^$", re.IGNORECASE)
_MAX_PRINCIPAL_POINT_OFFSET = 0.1  # fraction of the image width and height
# OpenCV's default of five iterations leaves errors of several pixels at a wide lens's corners.
_UNDISTORT_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 50, 1e-3)
# OpenCV 5 merged `undistortPointsIter` into `undistortPoints`.
_undistort_points = getattr(cv2, "undistortPointsIter", cv2.undistortPoints)


def is_plausible_focal_length(focal_px: float, width: int, height: int) -> bool:
    """Return whether `focal_px` is physically plausible. Uncalibrated drivers publish 1."""
    return min(width, height) / 20 < focal_px < 1e6  # field of view below 170°


def parse_distortion(model: str, coefficients: Any) -> tuple[tuple[float, ...], str]:
    """Return `distortion` and `distortion_model` for any model alias and any zero padding."""
    values = tuple(map(float, coefficients))
    used_count = len(np.trim_zeros(values, "b"))
    if _FISHEYE_NAMES.search(model):  # zero coefficients still describe a fisheye
        model = "equidistant"
    elif not used_count:
        return (), "plumb_bob"
    elif _PINHOLE_NAMES.search(model):
        model = "plumb_bob" if used_count <= 5 else "rational_polynomial"
    valid_counts = [count for count in _COEFFICIENT_COUNTS.get(model, ()) if count >= used_count]
    count = len(values) if len(values) in valid_counts or not valid_counts else valid_counts[0]
    return (values + (0.0,) * count)[:count], model


def check_principal_point(cx: float, cy: float, width: int, height: int) -> None:
    """Raise `InputError` if (`cx`, `cy`) was calibrated at a resolution other than the given one.

    A resolution mismatch offsets the point diagonally; rectification or cropping, along one axis.
    """
    offset_x, offset_y = cx / max(width, 1) - 0.5, cy / max(height, 1) - 0.5
    if offset_x * offset_y > 0 and min(abs(offset_x), abs(offset_y)) > _MAX_PRINCIPAL_POINT_OFFSET:
        raise InputError(
            f"the calibration's principal point ({cx:g}, {cy:g}) implies an image size of about "
            f"{2 * cx + 1:.0f}x{2 * cy + 1:.0f}, not {width}x{height}"
        )


@dataclass(frozen=True)
class Camera:
    """A calibration in pixels, for images of `width` by `height`, named as in `CameraInfo`."""

    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    distortion: tuple[float, ...] = ()
    distortion_model: str = "plumb_bob"

    def __post_init__(self) -> None:
        is_finite = all(map(math.isfinite, (self.fx, self.fy, self.cx, self.cy, *self.distortion)))
        if not is_finite or min(self.width, self.height, self.fx, self.fy) <= 0:
            raise InputError(
                "a calibration needs finite values and a positive size and focal length, but has "
                f"{self.width}x{self.height}, fx={self.fx}, fy={self.fy}, cx={self.cx}, "
                f"cy={self.cy}, distortion {list(self.distortion)}"
            )
        valid_counts = _COEFFICIENT_COUNTS.get(self.distortion_model, ())
        if self.distortion and len(self.distortion) not in valid_counts:
            raise InputError(
                f"distortion model {self.distortion_model!r} with {len(self.distortion)} "
                f"coefficients is not supported; expected one of {_COEFFICIENT_COUNTS}"
            )

    @classmethod
    def from_info(cls, info: Any, rectified: bool = False) -> "Camera":
        """Convert a ROS 1 or ROS 2 `CameraInfo`, for its raw or its `rectified` images."""
        d, k, p = (getattr(info, name if hasattr(info, "k") else name.upper()) for name in "dkp")
        matrix = np.reshape(p, (3, 4)) if rectified and any(p) else np.reshape(k, (3, 3))
        distortion, model = (
            ((), "plumb_bob") if rectified else parse_distortion(info.distortion_model, d)
        )
        cropped = cls(
            width=info.roi.width or info.width,
            height=info.roi.height or info.height,
            fx=float(matrix[0, 0]),
            fy=float(matrix[1, 1]),
            cx=float(matrix[0, 2]) - info.roi.x_offset,
            cy=float(matrix[1, 2]) - info.roi.y_offset,
            distortion=distortion,
            distortion_model=model,
        )
        check_principal_point(matrix[0, 2], matrix[1, 2], info.width, info.height)
        return cropped.scale_intrinsics(
            cropped.width // max(info.binning_x, 1), cropped.height // max(info.binning_y, 1)
        )

    @property
    def matrix(self) -> np.ndarray:
        """The camera matrix K (3, 3)."""
        return np.array([[self.fx, 0, self.cx], [0, self.fy, self.cy], [0, 0, 1.0]])

    def scale_intrinsics(self, width: int, height: int) -> "Camera":
        """Return the calibration for images that are resized to `width` by `height`."""
        scale_x, scale_y = width / self.width, height / self.height
        fx, fy = self.fx * scale_x, self.fy * scale_y
        cx, cy = (self.cx + 0.5) * scale_x - 0.5, (self.cy + 0.5) * scale_y - 0.5
        return Camera(width, height, fx, fy, cx, cy, self.distortion, self.distortion_model)

    def check_compatibility(self, width: int, height: int) -> None:
        """Raise `InputError` for implausible intrinsics, or an image of another aspect ratio."""
        size, max_value = (self.width, self.height), 100 * max(self.width, self.height)
        is_plausible = all(is_plausible_focal_length(focal, *size) for focal in (self.fx, self.fy))
        if not is_plausible or max(map(abs, (self.cx, self.cy, *self.distortion))) > max_value:
            raise InputError(
                f"implausible calibration {self}: expected fx and fy between {min(size) / 20:g} "
                f"and 1e6, and cx, cy and distortion within ±{max_value}"
            )
        if not has_same_aspect_ratio((width, height), size):
            raise InputError(
                f"the calibration is for {self.width}x{self.height} images, and a "
                f"{width}x{height} image is not a scaled copy of one"
            )

    def get_if_compatible(self, image: np.ndarray) -> "Camera | None":
        """Return this calibration if it is valid for `image`. Otherwise warn and return None."""
        try:
            self.check_compatibility(image.shape[1], image.shape[0])
        except InputError as error:
            log.warning("continuing without a calibration: %s", error)
            return None
        return self

    def normalise_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Convert `pixels` (N, 2) to undistorted points (N, 2) on the plane z = 1."""
        if not self.distortion:
            return (pixels - (self.cx, self.cy)) / (self.fx, self.fy)
        points, coefficients = pixels.astype(float).reshape(-1, 1, 2), np.array(self.distortion)
        if self.distortion_model == "equidistant":
            return cv2.fisheye.undistortPoints(points, self.matrix, coefficients).reshape(-1, 2)
        return _undistort_points(
            points, self.matrix, coefficients, R=None, P=None, criteria=_UNDISTORT_CRITERIA
        ).reshape(-1, 2)
