"""A frame's validated inputs, at the working size."""

from dataclasses import dataclass, replace

import numpy as np

from siamese_ros.arrays import check_depth, check_image, downscale_to_grey, resize_depth_to_mm
from siamese_ros.errors import InputError
from siamese_ros.geometry.absolute_pose import sample_depths
from siamese_ros.geometry.camera import Camera
from siamese_ros.geometry.rectification import (
    MAX_BASELINE_M,
    MIN_BASELINE_M,
    RightImage,
    StereoError,
    check_baseline,
    rectify_right_image,
)
from siamese_ros.mapping.features import WORKING_SIDE_PX
from siamese_ros.mapping.keyframe import Keyframe
from siamese_ros.matching.stereo_matching import compute_depths


@dataclass(frozen=True, eq=False)
class QueryImage:
    """A frame that may close a loop.

    `right_grey` has the orientation and `camera` of `grey`, and was taken from `right_position_m`.
    """

    grey: np.ndarray
    camera: Camera | None = None
    depth_mm: np.ndarray | None = None
    right_grey: np.ndarray | None = None
    right_position_m: tuple[float, ...] = (0, 0, 0)
    frame: int = -1
    stamp_ns: int = 0
    frame_id: str = ""
    keyframe: Keyframe | None = None

    def measure_depths(self, pixels: np.ndarray) -> np.ndarray:
        """Return the depth (N,) in metres at each of `pixels` (N, 2), or 0 where it is unknown."""
        if self.depth_mm is not None:
            return sample_depths(self.depth_mm, pixels)
        if self.right_grey is None or self.camera is None:
            return np.zeros(len(pixels))
        position_m = np.array(self.right_position_m)
        return compute_depths(self.grey, self.right_grey, pixels, self.camera, position_m)


def prepare_image(image: np.ndarray, camera: Camera | None = None) -> QueryImage:
    """Validate `image` and `camera`, and reduce them to the working size."""
    check_image(image)
    height, width = image.shape[:2]
    if camera:
        camera.check_compatibility(width, height)
    if min(width, height) > WORKING_SIDE_PX // 2:  # even sizes downscale several times faster
        image = image[: height - height % 2, : width - width % 2]
    grey = downscale_to_grey(image, WORKING_SIDE_PX)
    if camera:
        uncropped = camera.scale_intrinsics(width, height)
        cropped = replace(uncropped, width=image.shape[1], height=image.shape[0])
        camera = cropped.scale_intrinsics(grey.shape[1], grey.shape[0])
    return QueryImage(grey, camera)


def add_depth(
    query: QueryImage, image_size: tuple[int, int], depth: np.ndarray, depth_unit_m: float
) -> QueryImage:
    """Return `query`, whose original size is `image_size`, with its validated `depth`."""
    check_depth(depth, image_size)
    working_size = query.grey.shape[1], query.grey.shape[0]
    return replace(query, depth_mm=resize_depth_to_mm(depth, working_size, depth_unit_m))


def add_right_image(
    query: QueryImage,
    image_size: tuple[int, int],
    right_image: np.ndarray | RightImage,
    baseline_m: float | None,
) -> QueryImage:
    """Return `query`, whose original size is `image_size`, with its validated `right_image`.

    An array is rectified and needs `baseline_m`. A `RightImage` is rectified by its calibration.
    """
    pixels = right_image.image if isinstance(right_image, RightImage) else right_image
    check_image(pixels)
    height, width = pixels.shape[:2]
    if (width, height) != image_size:
        raise StereoError(
            f"right_image is {width}x{height}; expected the left image's size, "
            f"{image_size[0]}x{image_size[1]}"
        )
    if query.camera is None:
        raise StereoError("camera is None; a right_image needs the left camera's calibration")
    if isinstance(right_image, RightImage):
        check_baseline(right_image.rig)
        try:
            right = prepare_image(pixels, right_image.rig.far)
        except InputError as error:
            raise StereoError(f"the right camera's calibration is invalid: {error}") from error
        assert right.camera
        rig = replace(right_image.rig, near=query.camera, far=right.camera)
        right_grey = rectify_right_image(right.grey, rig)
        return replace(query, right_grey=right_grey, right_position_m=tuple(rig.far_position_m))
    if baseline_m is None or not MIN_BASELINE_M <= baseline_m <= MAX_BASELINE_M:
        raise StereoError(
            f"baseline_m is {baseline_m}; a right_image needs the distance between the cameras, "
            f"from {MIN_BASELINE_M} to {MAX_BASELINE_M} m"
        )
    if any(query.camera.distortion):
        raise StereoError(
            f"the camera has the distortion {list(query.camera.distortion)}; a right_image needs "
            "a rectified pair, whose calibration has none"
        )
    right_grey = prepare_image(pixels).grey
    return replace(query, right_grey=right_grey, right_position_m=(float(baseline_m), 0, 0))
