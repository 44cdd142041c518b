"""Estimates the baseline direction, and the dense disparity of objects off the fitted surface."""

import cv2
import numpy as np

from siamese_ros.arrays import resize_image
from siamese_ros.fusion.comparison import Comparison, compute_local_product
from siamese_ros.fusion.image_pair import ImagePair, ScaledPair, get_size
from siamese_ros.geometry.camera import Camera
from siamese_ros.geometry.stereo_calibration import RigCalibration, project_points, unproject_pixels

_MAX_PIXELS = 66_000
_BLUR_COUNT = 4
_MIN_IMPROVEMENT = 0.7  # of the log residual

_HISTOGRAM_ANGLES = np.radians(np.arange(0, 180, 0.5))
_HISTOGRAM_DECAY = 0.7  # per fit
_EPIPOLAR_SIGMA_PX = 0.4
_MIN_FLOW_PX = 1.0
_MIN_HISTOGRAM_PEAK = 0.02  # as a fraction of the image area
_MIN_LATERAL_BASELINE = 0.7  # of the unit baseline. A more axial one cannot be rectified

_MAX_DISPARITY_PX = 24  # in either direction, at half the resolution of `_MAX_PIXELS`
_MAX_RAY_SLOPE = 2.0  # bounds the rectified image of a fisheye camera


class DisparityEstimator:
    """A stereo matcher in the near frame, rectified so that `baseline` (3,) is along its rows."""

    def __init__(self, scaled: ScaledPair, camera: Camera | None, baseline: np.ndarray) -> None:
        layout = scaled.layout
        focal = max(layout.size)
        camera = camera or Camera(*layout.size, focal, focal, layout.width / 2, layout.height / 2)
        y_axis = np.cross((0, 0, 1), baseline)
        y_axis /= np.linalg.norm(y_axis)
        rectified_from_near = np.array([baseline, y_axis, np.cross(baseline, y_axis)])
        cell_rays = unproject_pixels(camera, layout.centres.reshape(-1, 2)) @ rectified_from_near.T
        slopes = cell_rays[:, :2] / cell_rays[:, 2:].clip(1e-3)
        slopes = np.clip(slopes, -_MAX_RAY_SLOPE, _MAX_RAY_SLOPE)
        scale, origin = camera.fx / scaled.near.stride_px, slopes.min(axis=0)
        cells = (slopes - origin) * scale
        width, height = 2 * np.ceil(cells.max(axis=0) / 2 + 1).astype(int)
        points = np.indices((height, width))[::-1].reshape(2, -1).T / scale + origin
        pixels = project_points(
            camera, np.column_stack([points, np.ones(len(points))]) @ rectified_from_near
        )

        # The rectified pixel of every cell, and the near pixel of every rectified pixel.
        self._rectified_cells = cells.reshape(layout.centres.shape).astype(np.float32)
        self._near_pixels = pixels.reshape(height, width, 2).astype(np.float32)
        self._layout = layout

    def apply_disparity(self, pair: ImagePair, warp_field: np.ndarray) -> np.ndarray:
        """Return `warp_field`, shifted along the baseline where that fits significantly better."""
        scaled = pair.get_pyramid_level(_MAX_PIXELS)
        far_pixels = self._layout.sample_field(warp_field, self._near_pixels)
        near, near_mask = scaled.near.sample_pixels(self._near_pixels)
        far, far_mask = scaled.far.sample_pixels(far_pixels)
        unshifted = Comparison.from_images(near, far, far_mask & near_mask, _BLUR_COUNT)

        shift = _match_stereo(near, far * (near.mean() / max(far.mean(), 0.1)))
        far, far_mask = scaled.far.sample_pixels(_shift_along_rows(far_pixels, shift))
        shifted = Comparison.from_images(near, far, far_mask & near_mask, _BLUR_COUNT)
        shift = cv2.bilateralFilter(shift + _compute_subpixel_step(shifted), 9, 1.5, 4)
        shift *= cv2.dilate(_find_improved_windows(shifted, unshifted, abs(shift)).view("u1"), None)

        # Nearest-neighbour, because a disparity interpolated between two surfaces fits neither.
        cells = self._rectified_cells
        cell_shifts = cv2.remap(shift, cells / 2 - 0.25, None, cv2.INTER_NEAREST)
        before = _sample_bilinear(far_pixels, cells[..., 0], cells[..., 1])
        after = _sample_bilinear(far_pixels, cells[..., 0] + cell_shifts, cells[..., 1])
        return warp_field + (after - before)


def update_epipolar_geometry(
    pair: ImagePair,
    warp_field: np.ndarray,
    histogram: np.ndarray | float,
    calibration: RigCalibration | None,
) -> tuple[np.ndarray, DisparityEstimator | None]:
    """Return `histogram` updated with `pair`, and an estimator if a lateral baseline is known.

    The baseline is that of `calibration` or, if that has none, the peak of the histogram.
    """
    scaled = pair.get_pyramid_level(_MAX_PIXELS)
    updated = _HISTOGRAM_DECAY * histogram + compute_epipolar_histogram(scaled, warp_field)
    baseline = calibration.baseline if calibration else None
    if baseline is None and updated.max() > _MIN_HISTOGRAM_PEAK:
        angle = _HISTOGRAM_ANGLES[updated.argmax()]
        baseline = np.array([np.cos(angle), np.sin(angle), 0])
    if baseline is None or np.hypot(*baseline[:2]) < _MIN_LATERAL_BASELINE:
        return updated, None
    return updated, DisparityEstimator(scaled, calibration.near if calibration else None, baseline)


def compute_epipolar_histogram(scaled: ScaledPair, warp_field: np.ndarray) -> np.ndarray:
    """Return per angle the area fraction that optical flow along it fits significantly better."""
    if min(scaled.near.image.shape) < 32:
        return np.zeros_like(_HISTOGRAM_ANGLES)
    near, far, valid_mask = scaled.apply_warp(warp_field)
    unshifted = Comparison.from_images(near, far, valid_mask, _BLUR_COUNT)
    flow_estimator = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    flow_estimator.setFinestScale(0)
    smoothed = (cv2.GaussianBlur(x * (110 / max(x.mean(), 0.1)), (0, 0), 1.5) for x in (near, far))
    flow = flow_estimator.calc(*map(cv2.convertScaleAbs, smoothed), None)
    pixels = scaled.upsample_field(scaled.layout.centres) + flow * scaled.near.stride_px
    far, valid_mask = scaled.far.sample_pixels(scaled.layout.sample_field(warp_field, pixels))
    shifted = Comparison.from_images(near, far, valid_mask, _BLUR_COUNT)

    flow = resize_image(flow, shifted.residual.shape[::-1])
    distance_px = np.linalg.norm(flow, axis=2)
    inliers = _find_improved_windows(shifted, unshifted, distance_px) & shifted.is_far_sharper
    inliers &= distance_px > _MIN_FLOW_PX
    errors_px = flow[inliers][::4] @ [-np.sin(_HISTOGRAM_ANGLES), np.cos(_HISTOGRAM_ANGLES)]
    return 4 * np.exp(-0.5 * (errors_px / _EPIPOLAR_SIGMA_PX) ** 2).sum(axis=0) / inliers.size


def _find_improved_windows(
    shifted: Comparison, unshifted: Comparison, distance_px: np.ndarray
) -> np.ndarray:
    """Return the mask of regions where a shift of `distance_px` more than halves the residual.

    Shifts within the blur radius are ignored, because defocus dilates highlights by up to that.
    """
    improvement = shifted.compute_improvement(unshifted) * shifted.similarity
    exceeds_blur = distance_px > shifted.blur_radius_px
    return cv2.blur(improvement * exceeds_blur, (7, 7)) > _MIN_IMPROVEMENT


def _sample_bilinear(image: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    x, y = np.ascontiguousarray(x), np.ascontiguousarray(y)
    return cv2.remap(image, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


def _shift_along_rows(image: np.ndarray, shift: np.ndarray) -> np.ndarray:
    pixels = np.indices(image.shape[:2], np.float32)
    pixels[1] += cv2.resize(shift, get_size(image), interpolation=cv2.INTER_NEAREST)
    return _sample_bilinear(image, pixels[1], pixels[0])


def _match_stereo(near: np.ndarray, far: np.ndarray) -> np.ndarray:
    """Return the x shift from `near` to `far` as a half-resolution map, with 0 where ambiguous."""
    half_size = near.shape[1] // 2, len(near) // 2
    gain, border_px = 110 / max(near.mean(), 0.1), _MAX_DISPARITY_PX
    smoothed = (
        cv2.GaussianBlur(resize_image(image, half_size), (3, 3), 0.7) for image in (near, far)
    )
    quantised = (cv2.convertScaleAbs(image, alpha=gain) for image in smoothed)
    padded = (
        cv2.copyMakeBorder(x, 0, 0, border_px, border_px, cv2.BORDER_REPLICATE) for x in quantised
    )
    matcher = cv2.StereoSGBM_create(
        minDisparity=-_MAX_DISPARITY_PX,
        numDisparities=2 * _MAX_DISPARITY_PX,
        blockSize=3,
        P1=100,
        P2=800,
        disp12MaxDiff=1,
        preFilterCap=31,
        uniquenessRatio=5,
        speckleWindowSize=40,
        speckleRange=1,
    )
    disparity = matcher.compute(*padded)[:, border_px:-border_px] / np.float32(16)
    return np.where(disparity < -_MAX_DISPARITY_PX, 0, -2 * disparity).astype(np.float32)


def _compute_subpixel_step(comparison: Comparison) -> np.ndarray:
    """Return one Lucas-Kanade step along the rows, clipped to ±1 px."""
    near, far = comparison.blur_matched_images
    x_gradient = cv2.Sobel(near + far, -1, 1, 0, scale=1 / 16)
    correlation, hessian = (compute_local_product(x_gradient, x) for x in (near - far, x_gradient))
    return np.clip(correlation / (hessian.clip(0) + comparison.residual / 4), -1, 1)
