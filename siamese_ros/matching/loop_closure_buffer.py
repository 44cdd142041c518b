"""A buffer that holds each frame's loop closure until the sequence filter and geometry agree."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from siamese_ros.geometry.pose import Pose
from siamese_ros.mapping.keyframe import Keyframe
from siamese_ros.mapping.keyframe_database import KeyframeDatabase
from siamese_ros.matching.geometric_gate import GeometricGate
from siamese_ros.matching.keyframe_selector import KeyframeDecision, ViewpointChange
from siamese_ros.matching.loop_detector import LoopTrack
from siamese_ros.matching.loop_pose_solver import PoseEstimate, PoseSolver
from siamese_ros.matching.pair_classifier import LikelihoodModel
from siamese_ros.matching.query_image import QueryImage
from siamese_ros.matching.results import LoopClosure
from siamese_ros.matching.sequence_filter import select_confirmed_frames
from siamese_ros.matching.verification import GeometricMatch

MAX_DELAY_FRAMES = 1000

_MAX_PENDING_KEYFRAMES = 64
_MAX_LEAD_IN_FRAMES = 4
_MIN_LEAD_IN_SCORE = 0.3  # match score from which the frames just before a revisit are included
_MIN_TRACKED_FRACTION = 0.5  # of the inliers, below which a frame gets its own keypoints
_MAX_SOLVED_MATCHES = 3
_SUFFICIENT_SUPPORT = 80  # inliers, from which no other keyframe is solved
_NO_IMAGE = np.empty((0, 0), np.uint8)


@dataclass(frozen=True, eq=False)
class _PendingFrame:
    """A frame without its pixels. `warp` (3, 3) approximately maps its candidate's pixels to it."""

    image: QueryImage
    size: tuple[int, int]
    warp: np.ndarray
    candidate_index: int
    estimate: PoseEstimate


@dataclass(eq=False)
class _PendingKeyframe:
    """A keyframe candidate under one hypothesis, and the frames that it stands for.

    `match` and `estimate` are set on arrival if the keypoints match, since the
    other frames are tracked from them. Otherwise they are set on confirmation.
    """

    track: LoopTrack
    image: QueryImage
    match: GeometricMatch | None = None
    estimate: PoseEstimate = field(default_factory=PoseEstimate)
    frames: list[_PendingFrame] = field(default_factory=list)


class LoopClosureBuffer:
    """Pending closures. Poses are solved on arrival, to store few images and bound the latency."""

    def __init__(
        self,
        database: KeyframeDatabase,
        likelihood: LikelihoodModel,
        solver: PoseSolver,
        revisit_ids: Iterator[int],
    ) -> None:
        self._database, self._likelihood, self._solver = database, likelihood, solver
        self._revisit_ids, self._revisit_id = revisit_ids, -1
        self._queues: dict[int, deque[_PendingKeyframe]] = {}  # by hypothesis id
        self._gate = GeometricGate()
        self._candidate_index = 0
        self._last_closed_candidate, self._last_closed_frame = -2, -1
        # The current candidate's latest frames, with the warps (3, 3) from the candidate to them.
        self._lead_in: deque[tuple[QueryImage, np.ndarray]] = deque(maxlen=_MAX_LEAD_IN_FRAMES)

    def add_frame(
        self, image: QueryImage, decision: KeyframeDecision, tracks: list[LoopTrack]
    ) -> tuple[LoopClosure, ...]:
        """Buffer `image` with its candidate's `tracks`. Return confirmed closures, oldest first."""
        if decision.change is ViewpointChange.NONE:
            return ()
        self._discard_frames(lambda frame: frame <= image.frame - MAX_DELAY_FRAMES)
        if decision.change is ViewpointChange.SLIGHT:
            warp = np.linalg.inv(decision.warp)
            self._lead_in.append((image, warp))
            for pending in self._iterate_leading_keyframes():
                self._attach_frame(pending, image, warp, self._candidate_index)
        else:
            self._add_candidate(image, decision, tracks)
        confirmed = [
            closure for queue in self._queues.values() for closure in self._pop_confirmed(queue)
        ]
        confirmed.sort(key=lambda closure: closure[0].query_frame)
        return tuple(itertools.starmap(self._assign_revisit, confirmed))

    def build_tentative_closure(self, image: QueryImage, track: LoopTrack) -> LoopClosure:
        """Return the closure of `image` to the keyframe of `track`, with `revisit_id` -1."""
        pending = _PendingKeyframe(track, image)
        self._solve_candidate(pending, [track.query.match_keyframe(track.observation.keyframe_id)])
        self._attach_frame(pending, image, np.eye(3), -1)
        return self._build_closure(pending, pending.frames[0], track.score)

    def _iterate_leading_keyframes(self) -> Iterator[_PendingKeyframe]:
        """Yield each hypothesis's latest entry, up to the first that closes the frame's loop."""
        for queue in self._queues.values():
            yield queue[-1]
            if queue[-1].track.hypothesis.can_close_loop:
                return

    def _add_candidate(
        self, image: QueryImage, decision: KeyframeDecision, tracks: list[LoopTrack]
    ) -> None:
        old_queues, self._queues = self._queues, {}
        previous_index, self._candidate_index = self._candidate_index, self._candidate_index + 1
        for track in tracks:
            queue = old_queues.get(track.hypothesis.id, deque(maxlen=_MAX_PENDING_KEYFRAMES))
            if queue:  # only the latest candidate needs its depth
                queue[-1].image = replace(queue[-1].image, depth_mm=None, right_grey=None)
            queue.append(_PendingKeyframe(track, image))
            self._queues[track.hypothesis.id] = queue
        for pending in self._iterate_leading_keyframes():
            track, observation = pending.track, pending.track.observation
            match = track.query.match_keyframe(observation.keyframe_id)
            if match.is_verified or observation.features.has_significant_inliers:
                self._solve_candidate(
                    pending, track.query.rerank_keyframes(observation.keyframe_id)
                )
            if track.hypothesis.id not in old_queues and decision.match_score >= _MIN_LEAD_IN_SCORE:
                # A camera that turns onto a mapped route is on it before the overlap is large.
                for earlier, warp in self._lead_in:
                    if earlier.frame > self._last_closed_frame:
                        self._attach_frame(pending, earlier, warp @ decision.warp, previous_index)
            self._attach_frame(pending, image, np.eye(3), self._candidate_index)
        self._lead_in.clear()
        self._lead_in.append((image, np.eye(3)))

    def _solve_candidate(
        self, pending: _PendingKeyframe, matches: list[GeometricMatch]
    ) -> GeometricMatch:
        """Select the one of `matches`, which are ranked, that determines the pose best."""
        solutions = []
        for match in matches[:_MAX_SOLVED_MATCHES]:
            estimate = self._solver.solve_matches(pending.image, match.keyframe, match.matches)
            solutions.append((match, estimate))
            if estimate.support >= _SUFFICIENT_SUPPORT:
                break
        pending.match, pending.estimate = max(solutions, key=lambda pair: pair[1].support)
        return pending.match

    def _attach_frame(
        self, pending: _PendingKeyframe, image: QueryImage, warp: np.ndarray, candidate_index: int
    ) -> None:
        estimate = PoseEstimate()
        if pending.match and image.frame != pending.image.frame:
            keyframe = pending.match.keyframe
            estimate = self._solver.propagate_by_tracking(
                pending.estimate, pending.image.grey, image, warp, keyframe
            )
            if len(estimate.inliers) < _MIN_TRACKED_FRACTION * len(pending.estimate.inliers):
                matches = pending.track.query.match_other_frame(image.grey, keyframe.id)
                estimate = self._solver.solve_matches(image, keyframe, matches)
        size = image.grey.shape[1], image.grey.shape[0]
        metadata = replace(image, grey=_NO_IMAGE, depth_mm=None, right_grey=None)
        pending.frames.append(_PendingFrame(metadata, size, warp, candidate_index, estimate))

    def _pop_confirmed(self, queue: deque[_PendingKeyframe]) -> list[tuple[LoopClosure, int]]:
        """Remove and return the confirmed closures of `queue`, with their candidates' indices."""
        hypothesis = queue[-1].track.hypothesis
        if not (hypothesis.can_close_loop or hypothesis.can_confirm_pending):
            return []
        count = len(queue) if hypothesis.can_close_loop else len(queue) - 1
        is_confirmed = select_confirmed_frames([pending.track.hypothesis for pending in queue])
        indices = [index for index in range(count) if is_confirmed[index] and queue[index].frames]
        evidence = [(self._get_match(queue, i), queue[i].estimate.support) for i in indices]
        closures = []
        for index in itertools.compress(
            indices, self._gate.select_matches(hypothesis.id, evidence)
        ):
            pending = queue[index]
            log_ratio = pending.track.observation.log_ratio
            score = self._likelihood.compute_probability(log_ratio, hypothesis.cumulative_score)
            for frame in pending.frames:
                closures.append((self._build_closure(pending, frame, score), frame.candidate_index))
        for _ in range(count - 1):
            queue.popleft()
        closed_frames = {closure.query_frame for closure, _ in closures}
        self._discard_frames(lambda frame: frame in closed_frames)  # one closure for each frame
        return closures

    def _get_match(self, queue: deque[_PendingKeyframe], index: int) -> GeometricMatch:
        """Return the match of the candidate at `index`, which is verified now if it has none."""
        pending = queue[index]
        if pending.match:
            return pending.match
        # A candidate that did not match is only known to be adjacent to one that did.
        observations = [entry.track.observation for entry in queue]
        matched = [row for row, entry in enumerate(observations) if entry.score_increment > 0]
        nearest = min(matched, key=lambda row: abs(row - index))
        matches = pending.track.query.rerank_keyframes(observations[nearest].keyframe_id)
        return self._solve_candidate(pending, matches)

    def _build_closure(
        self, pending: _PendingKeyframe, frame: _PendingFrame, score: float
    ) -> LoopClosure:
        """Build the closure of `frame`, with a rotation from patches if it has no other pose."""
        assert pending.match
        image, keyframe = frame.image, pending.match.keyframe
        estimate = pending.estimate if image.frame == pending.image.frame else frame.estimate
        points = np.stack([estimate.inliers.points0, estimate.inliers.points1], axis=1)
        return LoopClosure(
            match=keyframe,
            score=score,
            inliers=len(points),
            match_from_query=estimate.pose or self._solve_patches(pending, frame, keyframe),
            revisit_id=-1,
            first_in_event=False,
            query_frame=image.frame,
            query_stamp_ns=image.stamp_ns,
            query_frame_id=image.frame_id,
            query_keyframe=image.keyframe,
            query_camera=image.camera,
            inlier_points=points / np.float32([frame.size, pending.match.matches.reference.size]),
        )

    def _solve_patches(
        self, pending: _PendingKeyframe, frame: _PendingFrame, keyframe: Keyframe
    ) -> Pose | None:
        if not (frame.image.camera and keyframe.camera):
            return None
        size = keyframe.camera.width, keyframe.camera.height
        patches = pending.track.query.locate_patches(keyframe.id, size)
        return self._solver.solve_patches(patches, frame.warp, frame.image.camera, keyframe.camera)

    def _assign_revisit(self, loop: LoopClosure, candidate_index: int) -> LoopClosure:
        """Assign the revisit id, which is constant while consecutive candidates close loops."""
        is_first = candidate_index > self._last_closed_candidate + 1
        if is_first:
            self._revisit_id = next(self._revisit_ids)
        self._last_closed_candidate = max(candidate_index, self._last_closed_candidate)
        self._last_closed_frame = max(loop.query_frame, self._last_closed_frame)
        return replace(loop, revisit_id=self._revisit_id, first_in_event=is_first)

    def _discard_frames(self, is_obsolete: Callable[[int], bool]) -> None:
        for pending in itertools.chain.from_iterable(self._queues.values()):
            pending.frames[:] = [
                frame for frame in pending.frames if not is_obsolete(frame.image.frame)
            ]
