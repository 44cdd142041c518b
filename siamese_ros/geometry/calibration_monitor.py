"""Online validation of a moving camera's intrinsics and depth against its images."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from siamese_ros.geometry.absolute_pose import sample_depths, solve_pnp
from siamese_ros.geometry.camera import Camera
from siamese_ros.geometry.correspondences import Correspondences
from siamese_ros.geometry.intrinsics_error import DEFAULT_INTRINSICS_SIGMA, compute_epipolar_errors
from siamese_ros.geometry.pose import Pose
from siamese_ros.geometry.relative_pose import (
    NormalisedCorrespondences,
    RelativePose,
    normalise_correspondences,
    refine_relative_pose,
)

_MIN_MEDIAN_DEPTH_M, _MAX_MEDIAN_DEPTH_M = 0.1, 50

INTRINSICS_WARNING = (
    "the calibration does not fit the images, so poses are approximate and not metric: "
    "check its focal length, and whether the images are raw or rectified"
)
DEPTH_REGISTRATION_WARNING = (
    "the depth does not fit the images, so it is ignored: "
    "it must be registered to this camera and synchronised with it"
)
DEPTH_UNIT_WARNING = (
    "the depth is empty or implausible, so it is ignored: its median must be between "
    f"{_MIN_MEDIAN_DEPTH_M} and {_MAX_MEDIAN_DEPTH_M} m; check `depth_unit_m`"
)

_POINT_SIGMA_PX = 0.35
# Relative (focal length, distortion) errors: the given intrinsics, then the alternatives.
_PERTURBATIONS = np.array([[0, 0], [-0.15, 0], [0.15, 0], [0.5, 0], [0, -0.08], [0, 0.08]])
# The CUSUM test accumulates one log cost ratio for each alternative.
_CUSUM_DRIFT, _MAX_CUSUM_INCREMENT, _CUSUM_THRESHOLD = 0.02, 0.2, 0.8
_INVALID_INTRINSICS_SIGMA = np.array([0.25, 0.2])
_DEPTH_ZOOMS, _DEPTH_SHIFTS = (0.87, 1.15), (-0.04, 0.04)  # shifts are in image widths
# The win rate is the fraction of image pairs in which an alternative depth has the lower cost.
_INITIAL_WIN_RATE, _MAX_WIN_RATE = 0.4, 0.65
_WIN_RATE_WINDOW = 12  # image pairs


@dataclass(frozen=True, eq=False)
class _DepthSample:
    """The correspondences of an image pair, with the later image's pixels (N, 2) and depth."""

    points: NormalisedCorrespondences
    pixels: np.ndarray
    depth_mm: np.ndarray


def _make_sampling_schedule() -> Iterator[bool]:
    """Yield True for every 2nd of the first 90 image pairs, and for every 24th afterwards."""
    return (index % (2 if index < 90 else 24) == 0 for index in itertools.count())


class CalibrationMonitor:
    """A test that accepts an input only while no alternative hypothesis fits the images better.

    The alternative intrinsics have a different focal length or distortion. The alternative depths
    are zoomed or shifted copies of the depth image, and the depth image of the next frame.
    """

    def __init__(self) -> None:
        self._camera: Camera | None = None
        self._reset()

    def _reset(self) -> None:
        self._motion_schedule = _make_sampling_schedule()
        self._closure_schedule = _make_sampling_schedule()
        self._cusum, self.intrinsics_warning = np.zeros(len(_PERTURBATIONS) - 1), ""
        self._win_rates = np.full(len(_DEPTH_ZOOMS) + len(_DEPTH_SHIFTS) + 1, _INITIAL_WIN_RATE)
        self._depth_sample: _DepthSample | None = None

    @property
    def intrinsics_sigma(self) -> np.ndarray:
        """The σ (2,) of the intrinsics error that pose covariances must include."""
        return _INVALID_INTRINSICS_SIGMA if self.intrinsics_warning else DEFAULT_INTRINSICS_SIGMA

    @property
    def is_depth_consistent(self) -> bool:
        """Whether the intrinsics are valid and no alternative depth reaches `_MAX_WIN_RATE`."""
        return not self.intrinsics_warning and bool(self._win_rates.max() < _MAX_WIN_RATE)

    def get_depth_warning(self, depth_mm: np.ndarray) -> str:
        """Return the reason to reject `depth_mm`, or an empty string."""
        samples_mm = depth_mm[::8, ::8]
        valid_mm = samples_mm[samples_mm > 0]
        median_m = np.median(valid_mm) / 1000 if valid_mm.size else 0
        if not _MIN_MEDIAN_DEPTH_M < median_m < _MAX_MEDIAN_DEPTH_M:
            return DEPTH_UNIT_WARNING
        if self.is_depth_consistent or self.intrinsics_warning:
            return ""
        return DEPTH_REGISTRATION_WARNING

    def add_motion(
        self,
        inliers: Correspondences,
        pose: RelativePose,
        camera: Camera,
        depth_mm: np.ndarray | None,
    ) -> None:
        """Update both tests with the `inliers` from the current image to the previous one."""
        if camera != self._camera:
            self._camera = camera
            self._reset()
        if self._depth_sample and depth_mm is not None:
            self._update_depth_test(self._depth_sample, depth_mm)
        self._depth_sample = None
        if pose.direction is not None and next(self._motion_schedule):
            points = normalise_correspondences(inliers, camera, camera, _POINT_SIGMA_PX)
            self._update_intrinsics_test(points, pose.rotation, pose.direction)
            if depth_mm is not None:
                self._depth_sample = _DepthSample(points, inliers.points0, depth_mm)

    def add_loop_closure(self, matches: Correspondences, pose: Pose, camera: Camera) -> None:
        """Update the intrinsics test with a loop closure to a keyframe taken by `camera`.

        Its long baseline makes the intrinsics more observable than consecutive frames do.
        """
        if pose.translation is not None and camera == self._camera and next(self._closure_schedule):
            direction = pose.translation / (np.linalg.norm(pose.translation) + 1e-9)
            points = normalise_correspondences(matches, camera, camera, _POINT_SIGMA_PX)
            self._update_intrinsics_test(points, pose.rotation, direction)

    def _update_intrinsics_test(
        self, points: NormalisedCorrespondences, rotation: np.ndarray, direction: np.ndarray
    ) -> None:
        """Update a cumulative sum, because only some motions reveal an intrinsics error."""
        pose = refine_relative_pose(points, rotation, direction, kernel_widths=(8, 2, 1))
        errors = np.array([compute_epipolar_errors(points, pose, row) for row in _PERTURBATIONS])
        costs = np.log1p((errors / (2 * np.median(errors[0]) + 0.05)) ** 2).mean(axis=1) + 1e-6
        increments = np.log(costs[0] / costs[1:]).clip(-_MAX_CUSUM_INCREMENT, _MAX_CUSUM_INCREMENT)
        self._cusum += increments - _CUSUM_DRIFT
        self._cusum = self._cusum.clip(0, 3 * _CUSUM_THRESHOLD)
        threshold = 0 if self.intrinsics_warning else _CUSUM_THRESHOLD  # hysteresis
        self.intrinsics_warning = INTRINSICS_WARNING if self._cusum.max() > threshold else ""

    def _update_depth_test(self, sample: _DepthSample, next_depth_mm: np.ndarray) -> None:
        pixels, size = sample.pixels, np.array(sample.depth_mm.shape[::-1])
        zoomed = ((pixels - size / 2) * zoom + size / 2 for zoom in _DEPTH_ZOOMS)
        shifted = (pixels + size * (shift, 0) for shift in _DEPTH_SHIFTS)
        sampled = (sample_depths(sample.depth_mm, xy) for xy in (pixels, *zoomed, *shifted))
        depths = np.array([*sampled, sample_depths(next_depth_mm, pixels)])
        nominal, *alternatives = np.where(depths.all(axis=0), depths, 0)
        if pose := solve_pnp(sample.points, nominal):
            fits = [pose, *(solve_pnp(sample.points, row, pose) or pose for row in alternatives)]
            scale = np.median(pose.errors) + 0.05
            nominal_cost, *costs = (np.log1p((fit.errors / scale) ** 2).sum() for fit in fits)
            self._win_rates += (np.less(costs, nominal_cost) - self._win_rates) / _WIN_RATE_WINDOW
