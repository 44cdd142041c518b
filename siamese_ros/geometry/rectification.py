"""Stereo rectification that warps only the right image, into the left camera's model.

The left image, its calibration and its optical frame are unchanged, so poses need no correction.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

import cv2
import numpy as np

from siamese_ros.errors import InputError
from siamese_ros.geometry.stereo_calibration import RigCalibration

T = TypeVar("T")

MIN_BASELINE_M, MAX_BASELINE_M = 0.001, 10


class StereoError(InputError):
    """An invalid stereo pair, whose left image is still valid as monocular input."""


@dataclass(frozen=True, eq=False)
class RightImage:
    """The right image of a raw or rectified pair. `rig.near` is left, and `rig.far` is right.

    If `is_required`, an invalid pair is an error instead of a monocular frame.
    """

    image: np.ndarray
    rig: RigCalibration
    is_required: bool = False


def check_baseline(rig: RigCalibration) -> None:
    """Raise `StereoError` unless `rig.far` is at a plausible distance to the right of `near`."""
    position_m = rig.far_position_m
    baseline_m = np.linalg.norm(position_m)
    if not MIN_BASELINE_M <= baseline_m <= MAX_BASELINE_M:
        raise StereoError(
            f"the calibration's baseline is {baseline_m:g} m; expected {MIN_BASELINE_M} to "
            f"{MAX_BASELINE_M} m, from the extrinsics or the right camera's P[3] = -fx * baseline"
        )
    if position_m[0] < baseline_m / 2:
        cause = "swapped" if position_m[0] < -baseline_m / 2 else "not side by side"
        raise StereoError(
            f"the left and right cameras are {cause}: the calibration has the right one at "
            f"{(position_m.round(3) + 0).tolist()} m in the left optical frame; expected it on +x"
        )


def rectify_right_image(image: np.ndarray, rig: RigCalibration) -> np.ndarray:
    """Warp `image` from `rig.far` to the orientation, intrinsics and distortion of `rig.near`."""
    if rig.near == rig.far and np.allclose(rig.rotation, 0):
        return image
    return cv2.remap(image, *_compute_maps(rig), cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


@lru_cache(maxsize=8)
def _compute_maps(rig: RigCalibration) -> tuple[np.ndarray, np.ndarray]:
    pixels = np.indices((rig.near.height, rig.near.width))[::-1].transpose(1, 2, 0)
    right_pixels = rig.project_to_far(pixels.reshape(-1, 2)).reshape(pixels.shape)
    return cv2.convertMaps(right_pixels.clip(-1, 2**14).astype(np.float32), None, cv2.CV_16SC2)


def process_with_fallback(
    process: Callable[[RightImage | None], T],
    right: RightImage | None,
    on_error: Callable[[StereoError], None],
) -> T:
    """Return `process(right)`. If the pair is invalid, call `on_error` and then `process(None)`."""
    try:
        return process(right)
    except StereoError as error:
        on_error(error)
        return process(None)
