"""The pipeline of one camera, which compares each frame with the previous one and with the map."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from siamese_ros.geometry.calibration_monitor import CalibrationMonitor
from siamese_ros.mapping.features import INPUT_SIZE, DeepFeatures, ShallowFeatures
from siamese_ros.mapping.keyframe import Keyframe
from siamese_ros.mapping.keyframe_database import KeyframeDatabase
from siamese_ros.mapping.landmarks import Keypoints
from siamese_ros.matching.background_executor import BackgroundExecutor, defer_call
from siamese_ros.matching.background_model import BackgroundModel
from siamese_ros.matching.ego_motion.estimator import MotionEstimator
from siamese_ros.matching.feature_extractor import Encoder
from siamese_ros.matching.keyframe_insertion import KeyframePolicy
from siamese_ros.matching.keyframe_selector import (
    KeyframeDecision,
    KeyframeSelector,
    OverlapEstimate,
    ViewpointChange,
)
from siamese_ros.matching.keypoint_extractor import KeypointExtractor
from siamese_ros.matching.loop_closure_buffer import LoopClosureBuffer
from siamese_ros.matching.loop_detector import LoopDetector, LoopTrack
from siamese_ros.matching.loop_pose_solver import PoseSolver
from siamese_ros.matching.pair_classifier import LikelihoodModel
from siamese_ros.matching.patch_matching import PatchMatches, match_patches_batch
from siamese_ros.matching.projector_pattern import ProjectorPatternFilter
from siamese_ros.matching.query_image import QueryImage
from siamese_ros.matching.results import LoopClosure, Match, Motion, Result, Similarity
from siamese_ros.matching.similarity import Correlator
from siamese_ros.matching.stereo_matching import StereoMonitor
from siamese_ros.matching.verification import Query, Verifier

FROZEN_WARNING = "the image stream is frozen: a frame is identical to the previous one"

_SHORTLIST_LENGTH = 7


@dataclass(frozen=True, eq=False)
class SharedResources:
    """The objects that the streams of all cameras share."""

    encoder: Encoder
    keypoint_extractor: KeypointExtractor
    correlator: Correlator
    likelihood: LikelihoodModel
    database: KeyframeDatabase
    revisit_ids: Iterator[int]
    executor: BackgroundExecutor


@dataclass(frozen=True, eq=False)
class _ProcessedFrame:
    """The intermediate results of a frame that later calls need."""

    image: QueryImage
    shallow: ShallowFeatures
    get_deep: Callable[[], DeepFeatures]
    get_keypoints: Callable[[], Keypoints]
    decision: KeyframeDecision
    capture_stamp_ns: int  # of the first occurrence, if the frame is frozen


class Stream:
    """The pipeline stages of one camera, and their state."""

    def __init__(
        self,
        resources: SharedResources,
        policy: KeyframePolicy,
        first_keyframe_id: int,
        mask: np.ndarray | None,
    ) -> None:
        """Create the stages. `first_keyframe_id` is the session's first, across all cameras."""
        encoder, database, likelihood = resources.encoder, resources.database, resources.likelihood
        self._resources, self._policy, self._mask = resources, policy, mask
        self._last_frame: _ProcessedFrame | None = None
        self._last_raw_grey = np.empty(0)
        self._pattern_filter = ProjectorPatternFilter()
        self._background = background = BackgroundModel(mask)
        self._calibration_monitor = CalibrationMonitor()
        self.motion_estimator = MotionEstimator(background)
        self.selector = KeyframeSelector(background, first_keyframe_id)
        self.stereo_monitor = StereoMonitor()
        encode_image = partial(encoder.encode_image, mask=mask)
        self._verifier = Verifier(database, background, encode_image, self._extract_keypoints)
        self.detector = LoopDetector(self._verifier, likelihood)
        solver = PoseSolver(database, self._calibration_monitor)
        self.closure_buffer = LoopClosureBuffer(database, likelihood, solver, resources.revisit_ids)

    def process(self, raw: QueryImage, image_width: int) -> Result:
        """Process the next frame, whose width before downscaling was `image_width`."""
        # Sensor noise makes the frames of a stationary camera differ.
        is_frozen = np.array_equal(raw.grey, self._last_raw_grey)
        image = replace(raw, grey=self._pattern_filter.remove_pattern(raw.grey))
        shallow = self._resources.encoder.encode_shallow(image.grey, self._mask)
        if not shallow.sharpness:
            self._last_raw_grey, self._last_frame = raw.grey, None
            _, warnings = self._validate_inputs(image, is_frozen)
            return Result(image.frame, image.stamp_ns, frozen=is_frozen, problems=warnings)

        # Compare with the previous frame. The final exit runs concurrently, if it may be needed.
        previous = self._get_previous_frame(image.stamp_ns)
        similarity, matches = self._match_previous_frame(shallow, previous)
        overlap = self._estimate_overlap(shallow, previous, matches)
        get_deep = self._start_deep_encoding(shallow, overlap, is_frozen)
        motion = self._estimate_motion(image, shallow, previous, matches, image_width, is_frozen)
        image, warnings = self._validate_inputs(image, is_frozen)

        # Compare with the map.
        next_id = self._resources.database.next_id
        decision = self.selector.classify_frame(get_deep, overlap, motion, image_width, next_id)
        get_keypoints = self._start_keypoint_extraction(image, decision)
        tracks, match = self._detect_loops(get_deep, get_keypoints, decision)
        keyframe = self._policy.insert_keyframe_if_needed(
            image, get_deep, get_keypoints, decision.change, tracks
        )
        loops = self._close_loops(image, keyframe, decision, tracks)
        descriptor = (get_deep() if keyframe else self.selector.current_features).descriptor

        # Update the stream's state.
        capture_stamp_ns = previous.capture_stamp_ns if previous and is_frozen else image.stamp_ns
        self._last_raw_grey = raw.grey
        self._last_frame = _ProcessedFrame(
            image, shallow, get_deep, get_keypoints, decision, capture_stamp_ns
        )
        if decision.change.triggers_query:
            self._pattern_filter.add_sample(raw.grey)

        return Result(
            frame=image.frame,
            stamp_ns=image.stamp_ns,
            previous_stamp_ns=previous.image.stamp_ns if previous else None,
            similarity=similarity,
            motion=motion or Motion(),
            descriptor=descriptor,
            keyframe=keyframe,
            match=match,
            loops=loops,
            frozen=is_frozen,
            problems=warnings,
        )

    def find_tentative_closures(self) -> list[LoopClosure]:
        """Return the latest frame's individually verified closures, without accepting any."""
        if (frame := self._last_frame) is None:
            return []
        query = Query(self._verifier, frame.get_deep(), frame.get_keypoints, frame.decision)
        return [
            self.closure_buffer.build_tentative_closure(frame.image, track)
            for track in self.detector.verify_shortlist(query, _SHORTLIST_LENGTH)
            if track.hypothesis.is_confident
        ]

    def query_map(self, image: QueryImage, count: int) -> list[LoopClosure]:
        """Return the `count` best candidates for `image` in the whole map, changing no state."""
        image = replace(image, grey=self._pattern_filter.remove_pattern(image.grey))
        deep = self._verifier.encode_image(image.grey)
        if not deep.shallow.sharpness:
            return []
        decision = KeyframeDecision(ViewpointChange.NEW, self._resources.database.next_id)
        query = Query(
            self._verifier, deep, defer_call(self._extract_keypoints, image.grey), decision
        )
        tracks = self.detector.verify_shortlist(query, max(count, _SHORTLIST_LENGTH))
        tracks.sort(key=_get_rank, reverse=True)
        return [
            self.closure_buffer.build_tentative_closure(image, track) for track in tracks[:count]
        ]

    def compute_similarity(self, shallow: ShallowFeatures, cosines: np.ndarray) -> Similarity:
        """Return the similarity for the patch `cosines` (N, N) of `shallow` with another image."""
        weights = shallow.texture * self._background.scene_fraction
        return self._resources.correlator.compute_similarity(shallow, cosines, weights)

    def _get_previous_frame(self, stamp_ns: int) -> _ProcessedFrame | None:
        """Return the last frame, or None if it was blank or the clock has jumped backward."""
        frame = self._last_frame
        return frame if frame and frame.image.stamp_ns <= stamp_ns else None

    def _match_previous_frame(
        self, shallow: ShallowFeatures, previous: _ProcessedFrame | None
    ) -> tuple[Similarity | None, PatchMatches | None]:
        if previous is None:
            return None, None
        cosines = shallow.patches @ previous.shallow.patches.T
        (matches,) = match_patches_batch([cosines], self._background.shallow_baseline_similarity)
        return self.compute_similarity(shallow, cosines), matches

    def _estimate_overlap(
        self,
        shallow: ShallowFeatures,
        previous: _ProcessedFrame | None,
        matches: PatchMatches | None,
    ) -> OverlapEstimate:
        is_previous_candidate = previous is not None and previous.decision.change.is_new
        return self.selector.estimate_overlap(shallow, matches, is_previous_candidate)

    def _start_deep_encoding(
        self, shallow: ShallowFeatures, overlap: OverlapEstimate, is_frozen: bool
    ) -> Callable[[], DeepFeatures]:
        """Return a getter of the deep features, started early only if the viewpoint may be new."""
        encode_deep = self._resources.encoder.encode_deep
        if is_frozen or overlap.warp is not None:
            return defer_call(encode_deep, shallow)
        return self._resources.executor.submit_call(encode_deep, shallow)

    def _start_keypoint_extraction(
        self, image: QueryImage, decision: KeyframeDecision
    ) -> Callable[[], Keypoints]:
        """Return a getter of the keypoints, started early only if the viewpoint is new."""
        extract = self._resources.keypoint_extractor.extract_keypoints
        start = self._resources.executor.submit_call if decision.change.is_new else defer_call
        return start(extract, image.grey, self._background.get_scene_mask(INPUT_SIZE))

    def _extract_keypoints(self, grey: np.ndarray) -> Keypoints:
        scene_mask = self._background.get_scene_mask(INPUT_SIZE)
        return self._resources.keypoint_extractor.extract_keypoints(grey, scene_mask)

    def _estimate_motion(
        self,
        image: QueryImage,
        shallow: ShallowFeatures,
        previous: _ProcessedFrame | None,
        matches: PatchMatches | None,
        image_width: int,
        is_frozen: bool,
    ) -> Motion | None:
        """Return the motion since `previous`, or None if frozen. Update the calibration monitor."""
        if not (previous and matches):
            self.motion_estimator.reset()
            return None if is_frozen else Motion()
        if is_frozen:
            return None
        stamps_ns = previous.capture_stamp_ns, image.stamp_ns
        motion = self.motion_estimator.estimate_motion(
            shallow, previous.shallow, matches, image.camera, stamps_ns, image_width
        )
        if (fit := self.motion_estimator.last_fit) and (camera := image.camera):
            self._calibration_monitor.add_motion(fit.inliers, fit.pose, camera, image.depth_mm)
        return motion

    def _validate_inputs(
        self, image: QueryImage, is_frozen: bool
    ) -> tuple[QueryImage, tuple[str, ...]]:
        """Return `image` without an invalid depth, and the warnings about the inputs."""
        monitor = self._calibration_monitor
        depth_warning = "" if image.depth_mm is None else monitor.get_depth_warning(image.depth_mm)
        warnings = (
            FROZEN_WARNING if is_frozen else "",
            monitor.intrinsics_warning,
            depth_warning,
            self.stereo_monitor.warning,
        )
        validated = replace(image, depth_mm=None) if depth_warning else image
        return validated, tuple(filter(None, warnings))

    def _detect_loops(
        self,
        get_deep: Callable[[], DeepFeatures],
        get_keypoints: Callable[[], Keypoints],
        decision: KeyframeDecision,
    ) -> tuple[list[LoopTrack], Match | None]:
        """Return the active tracks and the best match, which only a changed viewpoint updates."""
        if decision.change.triggers_query:
            query = Query(self._verifier, get_deep(), get_keypoints, decision)
            self.detector.update_tracks(query, decision)
        best, store = self.detector.best_track, self._resources.database.store
        match = (
            Match(store.get_keyframe(best.observation.keyframe_id), best.score) if best else None
        )
        return self.detector.tracks, match

    def _close_loops(
        self,
        image: QueryImage,
        keyframe: Keyframe | None,
        decision: KeyframeDecision,
        tracks: list[LoopTrack],
    ) -> tuple[LoopClosure, ...]:
        """Return the closures that `image` confirms, and merge their keyframes in the map."""
        loops = self.closure_buffer.add_frame(replace(image, keyframe=keyframe), decision, tracks)
        self._policy.merge_revisited_keyframes(loops)
        return loops


def _get_rank(track: LoopTrack) -> tuple[int, float]:
    """Return the sort key of a candidate: its inliers, if they exceed chance, then its score."""
    features = track.observation.features
    return features.inliers if features.has_significant_inliers else 0, features.match_score
