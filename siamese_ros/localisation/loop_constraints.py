"""Adds loop closures to the pose graph, as corrections or as relocalisations."""

from dataclasses import dataclass, replace

import numpy as np

from siamese_ros.geometry.se3 import compute_max_sigmas, invert_transform
from siamese_ros.localisation.consistency_gate import GateViolation, find_gate_violation
from siamese_ros.localisation.kidnap_detection import Discontinuity, OdometryStatus
from siamese_ros.localisation.measurement import build_closure_constraint, compute_measurement
from siamese_ros.localisation.optimiser import Optimiser
from siamese_ros.localisation.pose_filter import Anchor, PoseFilter
from siamese_ros.localisation.pose_graph import Constraint, Node, PoseGraph
from siamese_ros.matching import LoopClosure
from siamese_ros.matching.loop_closure_buffer import MAX_DELAY_FRAMES

_MAX_NODES_AFTER_OCCLUSION = 5  # within which an occlusion permits a relocalisation
_MIN_INLIER_RATIO = 1.5  # of a new closure to the previous closure at the same node


@dataclass(frozen=True, eq=False)
class _FrameRecord:
    anchor: Anchor
    base_from_camera: np.ndarray


class LoopConstraintBuilder:
    """The policy that accepts or rejects loop closures.

    With a saved map, `is_lost` is true until the first closure with one of its nodes.
    """

    def __init__(self, graph: PoseGraph, pose_filter: PoseFilter, optimiser: Optimiser) -> None:
        self._graph, self._pose_filter, self._optimiser = graph, pose_filter, optimiser
        self.is_lost = graph.first_free_node > 0
        self._records: dict[int, _FrameRecord] = {}  # by frame index
        self._discontinuities: dict[int, Discontinuity] = {}  # by the end node of the step
        # The revisit that caused the last relocalisation, and therefore cannot confirm it.
        self._relocalisation_revisit_id: int | None = None
        self._inlier_counts: dict[int, int] = {}  # of the last closure added, by query node

    def record_frame(
        self, frame: int, anchor: Anchor | None, extrinsics: np.ndarray, status: OdometryStatus
    ) -> None:
        """Store the camera pose of `frame` for as long as a delayed closure can refer to it."""
        while self._records and (oldest := next(iter(self._records))) <= frame - MAX_DELAY_FRAMES:
            del self._records[oldest]
        if anchor is not None:
            if not status.unmeasured_frame_count:  # otherwise the camera has left `anchor`
                self._records[frame] = _FrameRecord(anchor, extrinsics)
            if status.discontinuity:
                self._discontinuities[anchor.node] = status.discontinuity
        if status.same_view_frame is not None:
            self._discontinuities = {
                node: kind
                for node, kind in self._discontinuities.items()
                if self._graph.nodes[node].frame <= status.same_view_frame
            }

    def add_loop_closure(self, loop: LoopClosure) -> LoopClosure | GateViolation:
        """Return `loop`, or the violation that rejects it."""
        graph = self._graph
        if not (record := self._records.get(loop.query_frame)):
            return loop
        if loop.match.id not in graph.node_by_keyframe:
            self._initialise_keyframe_pose(loop, record)
            return loop
        # Closures at one node have correlated errors, so only a clearly better one is added.
        previous_inlier_count = self._inlier_counts.get(record.anchor.node, -1)
        is_improvement = loop.inliers > _MIN_INLIER_RATIO * previous_inlier_count
        closure = self._build_constraint(loop, record)
        violation = find_gate_violation(graph, closure)

        is_initial_fix = self.is_lost and closure.first < graph.first_free_node
        jumps = self._find_discontinuities(closure)
        time_jumps = [n for n in jumps if self._discontinuities[n] is Discontinuity.TIME_JUMP]
        if violation and not (is_initial_fix or jumps):
            return violation
        is_relocalisation = bool(is_initial_fix or time_jumps or violation)
        if is_relocalisation:
            start_node = graph.first_free_node if is_initial_fix else max(time_jumps or jumps)
            self._discontinuities |= dict.fromkeys(time_jumps, Discontinuity.POSE_JUMP)
            self._pose_filter.relocalise(closure, start_node)
            # Permit another relocalisation, in case this one is due to perceptual aliasing.
            self._discontinuities.setdefault(closure.second, Discontinuity.POSE_JUMP)
            self.is_lost = self.is_lost and not is_initial_fix
            self._relocalisation_revisit_id = loop.revisit_id
        elif is_improvement and closure.first != closure.second:
            if loop.revisit_id not in (self._relocalisation_revisit_id, -1):
                self._discontinuities = {
                    n: kind for n, kind in self._discontinuities.items() if n > closure.second
                }
            self._pose_filter.correct_pose(closure)
        else:
            return loop
        self._inlier_counts[closure.second] = loop.inliers
        self._pose_filter.spacing_m = graph.get_keyframe_spacing(loop.match.id)
        graph.add_constraint(closure)
        self._optimiser.request_solve(is_relocalisation)
        return loop

    def _find_discontinuities(self, closure: Constraint) -> list[int]:
        """Return the nodes spanned by `closure` whose incoming odometry step is unreliable."""
        min_occlusion_node = closure.second - _MAX_NODES_AFTER_OCCLUSION
        return [
            node
            for node, kind in self._discontinuities.items()
            if closure.first < node <= closure.second
            and (kind is not Discontinuity.OCCLUSION or node >= min_occlusion_node)
        ]

    def _build_constraint(self, loop: LoopClosure, record: _FrameRecord) -> Constraint:
        node_from_query = record.anchor.node_from_base @ record.base_from_camera
        return build_closure_constraint(self._graph, loop, record.anchor.node, node_from_query)

    def _initialise_keyframe_pose(self, loop: LoopClosure, record: _FrameRecord) -> None:
        """Add a node for a match recorded without odometry, assuming the query's extrinsics."""
        graph, match = self._graph, loop.match
        _, covariance = compute_measurement(loop.match_from_query, self._pose_filter.spacing_m)
        node = Node(match.run, match.frame, match.stamp_ns, match.id, record.base_from_camera)
        index = graph.add_node(node, graph.poses[record.anchor.node])
        closure = self._build_constraint(loop, record)
        graph.poses[index] = graph.poses[closure.second] @ invert_transform(
            closure.first_from_second
        )
        graph.nodes[index] = replace(node, position_sigma_m=compute_max_sigmas(covariance)[0])
        graph.add_constraint(closure)
