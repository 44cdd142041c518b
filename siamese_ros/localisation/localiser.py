"""Estimates `map_from_odom` from images and odometry."""

import math
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from siamese_ros.errors import InputError
from siamese_ros.geometry.rectification import RightImage
from siamese_ros.geometry.rotations import BODY_FROM_OPTICAL
from siamese_ros.geometry.se3 import convert_to_ros_covariance, invert_transform
from siamese_ros.localisation.consistency_gate import GateViolation
from siamese_ros.localisation.graph_storage import GraphFile
from siamese_ros.localisation.kidnap_detection import (
    MIN_KIDNAP_FRAMES,
    KidnapDetector,
    OdometryStatus,
)
from siamese_ros.localisation.loop_constraints import LoopConstraintBuilder
from siamese_ros.localisation.odometry import OdometryIntegrator, validate_covariance, validate_pose
from siamese_ros.localisation.optimiser import Optimiser
from siamese_ros.localisation.pose_filter import Anchor, PoseFilter
from siamese_ros.localisation.pose_graph import Node
from siamese_ros.localisation.relocalisation import select_unambiguous_candidate
from siamese_ros.localisation.triangulation import triangulate_keyframe
from siamese_ros.matching import Camera, LoopClosure, Matcher, Result

# A warning has the form "<summary>: <values>". Its summary is one of these constants, which
# contain no colon, so that it can serve as the de-duplication key for logs and diagnostics.
INVALID_ODOMETRY = "ignored invalid odometry"
ODOMETRY_JUMP = "the odometry jumped, so the previous pose is held until a loop closure"
KIDNAP = "the robot is kidnapped or its odometry is frozen"
CLOSURE_REJECTED = "rejected loop closure"
UPWARD_CAMERA = "the camera looks straight up according to base_from_camera"

_SEARCH_INTERVAL_NS = 400_000_000
_UNSET_STAMP_NS = 2**64
_MAX_ELEVATION_SINE = 0.99  # of the optical axis, above which the camera is reported as upward


@dataclass(frozen=True, eq=False)
class LocalisationResult:
    """The localiser's output for one frame.

    `map_from_odom` (4, 4) is None while lost in a saved map, and before the first odometry.
    `map_from_base` and its `covariance` (6, 6), in ROS order, are also None for a frame without
    odometry. `result` excludes rejected loop closures, and includes the localiser's warnings.
    """

    map_from_odom: np.ndarray | None
    result: Result
    map_from_base: np.ndarray | None = None
    covariance: np.ndarray | None = field(default=None, repr=False)
    anchor: Anchor | None = field(default=None, repr=False)


class Localiser:
    """A pose-graph back end around a `Matcher`, to which it passes `settings`.

    With a process pool as `executor`, graph optimisation does not block `process`.
    """

    def __init__(self, *, executor: Executor | None = None, **settings: Any) -> None:
        self.matcher, self._executor = Matcher(**settings), executor
        self._upward_frame_ids: set[str] = set()
        try:
            self._start_session()
        except BaseException:
            self.matcher.close()
            raise

    def _start_session(self) -> None:
        self._graph_file = GraphFile(self.matcher.map)
        self.graph = self._graph_file.graph
        self.matcher.map.triangulate = partial(triangulate_keyframe, self.matcher.map, self.graph)
        self._integrator, self._kidnap_detector = OdometryIntegrator(), KidnapDetector()
        self._pose_filter = PoseFilter(self.graph)
        self._optimiser = Optimiser(self.graph, self._executor)
        self._constraint_builder = LoopConstraintBuilder(
            self.graph, self._pose_filter, self._optimiser
        )
        self._last_search_ns: dict[str, int] = {}  # by `frame_id`
        self._last_discontinuity_ns = _UNSET_STAMP_NS

    @property
    def lost(self) -> bool:
        """Whether a saved map is loaded and the robot is not yet localised in it."""
        return self._constraint_builder.is_lost

    def process(
        self,
        image: np.ndarray,
        stamp_ns: int,
        odom_from_base: np.ndarray | None,
        camera: Camera | None = None,
        depth: np.ndarray | None = None,
        *,
        frame_id: str = "",
        right_image: np.ndarray | RightImage | None = None,
        baseline_m: float | None = None,
        base_from_camera: np.ndarray = BODY_FROM_OPTICAL,
        odom_covariance: np.ndarray | None = None,
    ) -> LocalisationResult:
        """Process `image` as `Matcher.process` does, with `odom_from_base` (4, 4) at `stamp_ns`.

        `base_from_camera` (4, 4) is the pose of the camera's optical frame. `odom_covariance`
        (6, 6) is that of `odom_from_base`, in ROS order. The image is matched even if the odometry
        is invalid or None.
        """
        extrinsics = validate_pose(base_from_camera, "base_from_camera")
        covariance = validate_covariance(odom_covariance)
        result = self.matcher.process(
            image,
            stamp_ns,
            camera,
            depth,
            frame_id=frame_id,
            right_image=right_image,
            baseline_m=baseline_m,
        )
        pose, anchor, status, warnings = None, None, OdometryStatus(), []
        if odom_from_base is not None:
            try:
                pose = validate_pose(odom_from_base, "odom_from_base")
            except InputError as error:
                warnings.append(f"{INVALID_ODOMETRY}: {error}")
        if pose is not None:
            step = self._integrator.compute_step(pose, result.stamp_ns, covariance)
            status = self._kidnap_detector.process_frame(result, step, frame_id)
            if step.is_pose_jump:
                warnings.append(f"{ODOMETRY_JUMP}: {step.jump_description}")
            if status.is_kidnapped:
                warnings.append(
                    f"{KIDNAP}: the camera translated for {status.unmeasured_frame_count} frames "
                    f"with stationary odometry (threshold {MIN_KIDNAP_FRAMES} frames)"
                )
            keyframe = None if status.is_kidnapped else result.keyframe
            keyframe_id = keyframe.id if keyframe else None
            node = Node(self.matcher.run, result.frame, result.stamp_ns, keyframe_id, extrinsics)
            predicted = self._pose_filter.predict_pose(
                step, node, pose, force_node=bool(status.discontinuity)
            )
            anchor = None if status.is_kidnapped else predicted
        warnings += self._check_camera_elevation(extrinsics, frame_id)
        self._constraint_builder.record_frame(result.frame, anchor, extrinsics, status)

        loops, rejections = self._add_loop_closures(result)
        warnings += rejections[:1]  # at most one for a frame
        if self._schedule_search(result, status, frame_id):
            candidate = select_unambiguous_candidate(
                self.matcher.stream.find_tentative_closures(), self.graph
            )
            if candidate:
                self._constraint_builder.add_loop_closure(candidate)
        self._optimiser.poll_solver()
        if not self.lost:
            self._graph_file.save()
        result = replace(result, loops=tuple(loops), problems=(*result.problems, *warnings))
        return self._build_result(result, anchor)

    def _add_loop_closures(self, result: Result) -> tuple[list[LoopClosure], list[str]]:
        """Add `result.loops` to the graph; return the accepted ones, and warnings for the rest."""
        accepted, warnings = [], []
        for loop in result.loops:
            outcome = self._constraint_builder.add_loop_closure(loop)
            if isinstance(outcome, GateViolation):
                endpoints = f"from frame {loop.query_frame} to keyframe {loop.match.id}"
                warnings.append(f"{CLOSURE_REJECTED}: {endpoints}, {outcome}")
            else:
                accepted.append(outcome)
        return accepted, warnings

    def _check_camera_elevation(self, extrinsics: np.ndarray, frame_id: str) -> list[str]:
        """Return a warning for an upward camera, once per `frame_id`, as it may be intentional."""
        elevation_sine = min(extrinsics[2, 2], 1)
        if elevation_sine <= _MAX_ELEVATION_SINE or frame_id in self._upward_frame_ids:
            return []
        self._upward_frame_ids.add(frame_id)
        return [
            f"{UPWARD_CAMERA}: the z axis of frame_id {frame_id!r} has an elevation of "
            f"{math.degrees(math.asin(elevation_sine)):.1f} deg, above the threshold of "
            f"{math.degrees(math.asin(_MAX_ELEVATION_SINE)):.1f} deg; if this is unintended, "
            "set frame_id to the optical frame, whose z axis points forward"
        ]

    def _schedule_search(self, result: Result, status: OdometryStatus, frame_id: str) -> bool:
        """Return whether to attempt single-frame relocalisation now, and record the attempt.

        It runs periodically while the robot is stationary, if lost or just after a discontinuity.
        """
        stamp_ns = result.stamp_ns
        if status.discontinuity:
            self._last_discontinuity_ns = stamp_ns
        since_discontinuity_ns = abs(stamp_ns - self._last_discontinuity_ns)
        since_search_ns = abs(stamp_ns - self._last_search_ns.get(frame_id, _UNSET_STAMP_NS))
        is_uncertain = self.lost or since_discontinuity_ns < 2 * _SEARCH_INTERVAL_NS
        is_due = since_search_ns >= _SEARCH_INTERVAL_NS
        should_search = is_uncertain and is_due and status.is_stationary and not status.is_kidnapped
        if should_search:
            self._last_search_ns[frame_id] = stamp_ns
        return should_search

    def _build_result(self, result: Result, anchor: Anchor | None) -> LocalisationResult:
        latest, odom_from_base = self._pose_filter.anchor, self._integrator.pose
        map_from_base = None if latest is None else self.get_pose_at(latest)
        if map_from_base is None or odom_from_base is None:
            return LocalisationResult(None, result, anchor=anchor)
        map_from_odom = map_from_base @ invert_transform(odom_from_base)
        if anchor is None:
            return LocalisationResult(map_from_odom, result)
        covariance = convert_to_ros_covariance(self._pose_filter.covariance, map_from_base[:3, :3])
        return LocalisationResult(map_from_odom, result, map_from_base, covariance, anchor)

    def get_pose_at(self, anchor: Anchor) -> np.ndarray | None:
        """Return the current estimate of `map_from_base` at `anchor`, or None while lost."""
        return None if self.lost else self.graph.poses[anchor.node] @ anchor.node_from_base

    def optimise(self) -> None:
        """Optimise all poses now. `process` defers optimisation on a large graph."""
        self._optimiser.solve_pending()
        if not self.lost:
            self._graph_file.save()

    def reset(self) -> None:
        """Start a new session, as `Matcher.reset` does."""
        self.optimise()
        self.matcher.reset()
        self._start_session()

    def close(self) -> None:
        """Save pending changes and close the map."""
        try:
            self.optimise()
        finally:
            self.matcher.close()

    def __enter__(self) -> "Localiser":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
