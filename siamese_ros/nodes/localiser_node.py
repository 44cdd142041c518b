"""The localiser node: a matcher node that subscribes to odometry and publishes its correction."""

import logging
import threading
from collections import deque
from typing import Any

import numpy as np
from geometry_msgs.msg import PoseWithCovarianceStamped
from nav_msgs.msg import Path
from tf2_msgs.msg import TFMessage
from visualization_msgs.msg import MarkerArray

from siamese_ros.errors import InputError
from siamese_ros.geometry.rectification import RightImage
from siamese_ros.geometry.rotations import BODY_FROM_OPTICAL
from siamese_ros.io.messages import to_nanoseconds
from siamese_ros.localisation import LocalisationResult, Localiser
from siamese_ros.matching import Matcher, Result
from siamese_ros.nodes.inputs.camera import CameraFrame, CameraTopics
from siamese_ros.nodes.inputs.odometry import OdometryInput
from siamese_ros.nodes.matcher_node import MatcherNode
from siamese_ros.nodes.messages.graph_view import GraphView
from siamese_ros.nodes.messages.poses import to_pose_with_covariance, to_transform
from siamese_ros.nodes.messages.standard import to_header
from siamese_ros.nodes.runtime.parameters import declare_settings
from siamese_ros.nodes.runtime.process import NodeProcess
from siamese_ros.nodes.runtime.solver_process import SolverProcess
from siamese_ros.nodes.settings import LocaliserSettings

log = logging.getLogger(__name__)

_TRANSFORM_PERIOD_S, _VISUALISATION_PERIOD_S = 0.05, 1.0
_MAX_STAMP_NS = (2**31 - 1) * 10**9
_LOST_WARNING = "lost: not yet relocalised in the saved map"


class LocaliserNode(MatcherNode):
    """A node that broadcasts the map transform on the executor thread, independently of frames."""

    def _create_matcher(self, process: NodeProcess, matcher_settings: dict[str, Any]) -> Matcher:
        node, exit_stack = process.node, process.exit_stack
        self._settings = settings = declare_settings(node, LocaliserSettings)
        # Subscribe first, so that transforms are delivered while a large map loads.
        reliability = self._input_settings.reliability
        self._odometry = OdometryInput(process, settings, reliability, self._diagnostics)
        solver = exit_stack.enter_context(SolverProcess())
        self._localiser = exit_stack.enter_context(Localiser(executor=solver, **matcher_settings))
        self._active_cameras: set[CameraTopics] = set()
        self._reset_pose()

        create_publisher = node.create_publisher
        self._pose_publisher = create_publisher(PoseWithCovarianceStamped, "pose", 100)
        self._path_publisher = create_publisher(Path, "path", 1)
        self._marker_publisher = create_publisher(MarkerArray, "markers", 1)
        if settings.publish_tf:
            self._tf_publisher = create_publisher(TFMessage, "/tf", 100)
            self._published_stamps_ns: deque[int] = deque(maxlen=200)
            process.create_steady_timer(_TRANSFORM_PERIOD_S, self._broadcast_transform)
        else:
            self._initial_pose_publisher = create_publisher(
                PoseWithCovarianceStamped, "initialpose", 1
            )
        process.add_worker(lambda: self._run_visualisation(process.stop_event))
        return self._localiser.matcher

    def _reset_pose(self) -> None:
        localiser = self._localiser
        self._correction: tuple[str, np.ndarray] | None = None  # (child frame, map_from_child)
        self._latest_pose: tuple[int, np.ndarray] | None = None  # (stamp_ns, map_from_base)
        self._initial_pose_pending = localiser.lost and not self._settings.publish_tf
        self._graph_view = GraphView(localiser.graph, localiser.matcher.run, self._lock)

    def _start_session(self) -> None:
        self._localiser.reset()
        self._reset_pose()

    def _match_frame(self, frame: CameraFrame, right: RightImage | None) -> Result:
        source, stamp_ns = frame.source, frame.stamp_ns
        is_first = source not in self._active_cameras
        self._active_cameras.add(source)
        self._odometry.wait_for_transforms(frame.frame_id, stamp_ns, frame.arrival_s, is_first)
        base_from_camera, missing_input = BODY_FROM_OPTICAL, "odometry"
        try:
            odometry = self._odometry.lookup_pose(stamp_ns)
            missing_input = "camera extrinsics"
            base_from_camera = self._resolve_extrinsics(frame)
        except InputError as error:
            odometry = None
            summary = f"no {missing_input} for the images on {source.topic}"
            self._diagnostics.report_warning(summary, error)
        localisation = self._localiser.process(
            frame.image,
            stamp_ns,
            odometry.pose if odometry else None,
            frame.camera,
            frame.depth,
            frame_id=frame.frame_id,
            right_image=right,
            base_from_camera=base_from_camera,
            odom_covariance=odometry.covariance if odometry else None,
        )
        self._update_pose(localisation)
        return localisation.result

    def _resolve_extrinsics(self, frame: CameraFrame) -> np.ndarray:
        """Return `base_from_camera` (4, 4). Only the first camera has a forward-facing default."""
        base_from_camera = self._odometry.lookup_extrinsics(frame.frame_id, frame.stamp_ns)
        if base_from_camera is not None:
            return base_from_camera
        source, body_frame = frame.source, self._odometry.body_frame
        detail = f"no transform from {body_frame!r} to an optical frame {frame.frame_id!r}"
        if source is not self._cameras[0] or source.is_shared:
            raise InputError(detail)
        summary = f"the camera on {source.topic} is assumed to face forward from the body's origin"
        self._diagnostics.report_warning(summary, detail, once=True)
        return BODY_FROM_OPTICAL

    def _update_pose(self, localisation: LocalisationResult) -> None:
        if localisation.map_from_odom is None:
            self._correction = self._latest_pose = None
            return
        root, stamp_ns = self._odometry.root, localisation.result.stamp_ns
        self._correction = root.frame_id, localisation.map_from_odom @ root.odom_from_root
        map_from_base, covariance = localisation.map_from_base, localisation.covariance
        if map_from_base is None or covariance is None:
            return
        if self._latest_pose is None and self._localiser.graph.first_free_node:
            log.info("relocalised at x %.2f m, y %.2f m", *map_from_base[:2, 3])
        self._latest_pose = stamp_ns, map_from_base
        header = to_header(stamp_ns, self._settings.map_frame)
        message = to_pose_with_covariance(map_from_base, covariance, header)
        self._pose_publisher.publish(message)
        # `initialpose` is published only once, so it is deferred until AMCL has subscribed.
        if self._initial_pose_pending and self._initial_pose_publisher.get_subscription_count():
            self._initial_pose_pending = False
            self._initial_pose_publisher.publish(message)

    def _broadcast_transform(self) -> None:
        if not (correction := self._correction):
            return
        (child, map_from_child), settings = correction, self._settings
        if child == settings.map_frame:
            self._diagnostics.report_warning(
                f"no transform is published, because the odometry frame {child!r} equals map_frame"
            )
            return
        stamp_ns = self._odometry.get_time_ns() + round(settings.transform_tolerance * 1e9)
        header = to_header(min(stamp_ns, _MAX_STAMP_NS), settings.map_frame)
        if self._odometry.root_stamp_ns not in (None, *self._published_stamps_ns):
            self._diagnostics.report_warning(
                f"another node publishes a transform to the odometry's frame {child!r}; "
                "stop it, or set publish_tf to false"
            )
        self._published_stamps_ns.append(to_nanoseconds(header.stamp))
        transform = to_transform(map_from_child, header, child)
        self._tf_publisher.publish(TFMessage(transforms=[transform]))

    def _run_visualisation(self, stop_event: threading.Event) -> None:
        while not stop_event.wait(_VISUALISATION_PERIOD_S):
            view, latest = self._graph_view, self._latest_pose
            header = to_header(latest[0] if latest else 0, self._settings.map_frame)
            if self._path_publisher.get_subscription_count():
                self._path_publisher.publish(view.build_path(header, latest))
            if self._marker_publisher.get_subscription_count():
                self._marker_publisher.publish(view.build_markers(header, is_lost=latest is None))

    def _get_metrics(self) -> dict[str, object]:
        state = "located" if self._correction else "no odometry"
        return super()._get_metrics() | {"state": "lost" if self._localiser.lost else state}

    def _get_warnings(self) -> list[str]:
        return [_LOST_WARNING if self._localiser.lost else "", *super()._get_warnings()]
