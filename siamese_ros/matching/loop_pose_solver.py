"""A loop closure's pose: from keypoints where they match, and otherwise from patches."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import cv2
import numpy as np

from siamese_ros.geometry.calibration_monitor import CalibrationMonitor
from siamese_ros.geometry.camera import Camera
from siamese_ros.geometry.correspondences import NO_CORRESPONDENCES, Correspondences
from siamese_ros.geometry.loop_pose import (
    MIN_POSE_INLIERS,
    PointDepths,
    estimate_loop_pose,
    estimate_rotation_from_patches,
)
from siamese_ros.geometry.pose import Pose
from siamese_ros.geometry.relative_pose import normalise_correspondences
from siamese_ros.mapping.features import GRID_SIZE
from siamese_ros.mapping.keyframe import Keyframe
from siamese_ros.mapping.keyframe_database import KeyframeDatabase
from siamese_ros.matching.ego_motion.tracking import track_corners
from siamese_ros.matching.keypoint_extractor import get_keypoint_scale
from siamese_ros.matching.keypoint_matching import KeypointMatches
from siamese_ros.matching.match_refinement import refine_matches
from siamese_ros.matching.query_image import QueryImage

_MIN_REFINED_FRACTION = 0.4
_REFINED_SIGMA_PX = 0.25  # of the keypoint network's input
_SENSOR_SCALE_SIGMA, _ODOMETRY_SCALE_SIGMA = 0.015, 0.03


@dataclass(frozen=True, eq=False)
class PoseEstimate:
    """`match_from_query`, if it is determined, and the matches that fit one motion.

    `keypoint_indices` (N,) are the keyframe's keypoints in `inliers`. `support` is their count, or
    0 if the cameras are calibrated and no pose fits.
    """

    pose: Pose | None = None
    inliers: Correspondences = NO_CORRESPONDENCES
    keypoint_indices: np.ndarray | None = None
    support: int = 0


class PoseSolver:
    """The solver for one camera's frames against the keyframes of the map."""

    def __init__(self, database: KeyframeDatabase, monitor: CalibrationMonitor) -> None:
        self._database, self._monitor = database, monitor

    def solve_matches(
        self, image: QueryImage, keyframe: Keyframe, matches: KeypointMatches
    ) -> PoseEstimate:
        """Estimate the pose of `image`, whose keypoints have these `matches` with `keyframe`."""
        correspondences, indices = matches.correspondences, matches.reference_indices
        unposed = PoseEstimate(None, correspondences[matches.is_inlier], indices[matches.is_inlier])
        if not (image.camera and keyframe.camera):
            return replace(unposed, support=matches.inlier_count)
        if len(matches) < MIN_POSE_INLIERS:
            return unposed
        reference_grey = self._database.load_image(keyframe.id)
        refined, is_refined = refine_matches(image.grey, reference_grey, correspondences)
        # After a change of illumination or season, descriptors may match where pixels do not.
        if is_refined.mean() >= _MIN_REFINED_FRACTION:
            correspondences, indices = refined[is_refined], indices[is_refined]
        estimate = self._solve(image, keyframe, correspondences, indices)
        if estimate.pose is None:
            return unposed
        self._monitor.add_loop_closure(estimate.inliers, estimate.pose, keyframe.camera)
        return estimate

    def propagate_by_tracking(
        self,
        estimate: PoseEstimate,
        source_grey: np.ndarray,
        image: QueryImage,
        warp: np.ndarray,
        keyframe: Keyframe,
    ) -> PoseEstimate:
        """Track the inliers of `estimate` from `source_grey` into `image`, and solve its pose.

        `warp` (3, 3) approximates that motion. Tracking takes a fifth of the time of extracting
        and matching keypoints.
        """
        inliers, indices = estimate.inliers, estimate.keypoint_indices
        if indices is None or not len(inliers) or source_grey.shape != image.grey.shape:
            return PoseEstimate()
        is_tracked, pixels = track_corners(source_grey, image.grey, inliers.points0, warp[:2])
        tracked, indices = Correspondences(pixels, inliers.points1[is_tracked]), indices[is_tracked]
        return self._solve(image, keyframe, tracked, indices)

    def solve_patches(
        self, patches: Correspondences, warp: np.ndarray, camera: Camera, match_camera: Camera
    ) -> Pose | None:
        """Return an approximate rotation, once `warp` (3, 3) has moved the query's `patches`."""
        if not len(patches):
            return None
        warped = Correspondences(cv2.transform(patches.points0[None], warp[:2])[0], patches.points1)
        sigma_px = camera.width / GRID_SIZE[0] / 4
        points = normalise_correspondences(warped, camera, match_camera, sigma_px)
        matched_fraction = len(patches) / (GRID_SIZE[0] * GRID_SIZE[1])
        intrinsics_sigma = self._monitor.intrinsics_sigma
        return estimate_rotation_from_patches(points, matched_fraction, intrinsics_sigma)

    def _solve(
        self, image: QueryImage, keyframe: Keyframe, pixels: Correspondences, indices: np.ndarray
    ) -> PoseEstimate:
        if not (image.camera and keyframe.camera and len(pixels)):
            return PoseEstimate(None, pixels, indices)
        sigma_px = _REFINED_SIGMA_PX * get_keypoint_scale((image.camera.width, image.camera.height))
        points = normalise_correspondences(pixels, image.camera, keyframe.camera, sigma_px)
        depth_options = self._generate_depths(image, keyframe, pixels, indices)
        pose, is_inlier = estimate_loop_pose(points, depth_options, self._monitor.intrinsics_sigma)
        if pose is None:
            return PoseEstimate(None, pixels, indices)
        return PoseEstimate(pose, pixels[is_inlier], indices[is_inlier], int(is_inlier.sum()))

    def _generate_depths(
        self, image: QueryImage, keyframe: Keyframe, pixels: Correspondences, indices: np.ndarray
    ) -> Iterator[PointDepths]:
        """Yield the valid sources of depth: the sensors' first, and then triangulation."""
        if self._monitor.intrinsics_warning:
            return
        # If this camera's depth is invalid, the keyframe's is probably from the same sensor.
        if self._monitor.is_depth_consistent:
            keypoints = self._database.load_keypoints(keyframe.id)
            if not keypoints.is_triangulated:
                yield PointDepths(keypoints.depths_m[indices], _SENSOR_SCALE_SIGMA, False)
            yield PointDepths(image.measure_depths(pixels.points0), _SENSOR_SCALE_SIGMA, True)
        keypoints = self._database.load_landmarks(keyframe.id)
        if keypoints.is_triangulated:
            yield PointDepths(keypoints.depths_m[indices], _ODOMETRY_SCALE_SIGMA, False)
