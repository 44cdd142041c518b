"""Selection of keyframe candidates, and the window of recent keyframes excluded from retrieval.

Distance is counted in candidates, because elapsed time does not measure the distance travelled.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum, auto

import numpy as np

from siamese_ros.mapping.features import GRID_SIZE, DeepFeatures, ShallowFeatures
from siamese_ros.matching.background_model import BackgroundModel
from siamese_ros.matching.ego_motion.accumulator import MotionAccumulator, is_difference_noise
from siamese_ros.matching.patch_matching import PatchMatches, match_patches
from siamese_ros.matching.results import Motion

_MIN_OVERLAP_SCORE = 0.6  # match score from which a candidate represents a frame
_INITIAL_MIN_OVERLAP_SCORE = 0.85  # until the background, possibly most of the image, is modelled
_EARLY_EXIT_MARGIN = 0.25  # fraction of the match score that is lost between consecutive frames
_TRACKING_LOST_RATIO = 0.45  # of the mean match score of consecutive candidates
_EXCLUSION_DISTANCE, _EXCLUSION_DISTANCE_AFTER_ROTATION = 32, 10  # candidates
_UNRELATED_CANDIDATE_GAP = 8  # candidates this far apart show different locations
_MAX_RECENT_CANDIDATES = 64


class ViewpointChange(Enum):
    """The change of a frame relative to the current keyframe candidate."""

    NONE = auto()  # the camera has not moved
    SLIGHT = auto()  # the camera has moved, but the candidate still represents the frame
    RETURN = auto()  # a recent candidate represents the frame
    NEW = auto()  # the frame is a new candidate
    FIRST = auto()  # the frame is the session's first candidate

    @property
    def is_new(self) -> bool:
        """Whether the frame becomes a keyframe candidate."""
        return self in (ViewpointChange.FIRST, ViewpointChange.NEW)

    @property
    def triggers_query(self) -> bool:
        """Whether the frame is a query of the keyframe database."""
        return self not in (ViewpointChange.NONE, ViewpointChange.SLIGHT)


@dataclass(frozen=True, eq=False)
class KeyframeDecision:
    """The comparison of a frame with the previous keyframe candidate.

    Only keyframes with ids below `exclusion_window_start` may close a loop.
    `background_score` is the recent match score between different locations.
    `tracking_lost` is set if the overlap is so low that the camera may be anywhere.
    `warp` (3, 3) approximately maps the frame's pixels to the candidate's.
    """

    change: ViewpointChange
    exclusion_window_start: int
    background_score: float = 0.0
    match_score: float = 0.0
    tracking_lost: bool = True
    warp: np.ndarray = field(default_factory=lambda: np.eye(3))


@dataclass(frozen=True, eq=False)
class OverlapEstimate:
    """The early-exit match score of a frame with the current keyframe candidate.

    `warp` is as in `KeyframeDecision`, and is set only if the score rules out a new candidate.
    """

    match_score: float = 0.0
    warp: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class _KeyframeCandidate:
    """A candidate, with the cumulative motion before it and the id of its first keyframe."""

    features: DeepFeatures
    distance: int  # in candidates
    heading: float  # in image widths
    first_keyframe_id: int


class KeyframeSelector:
    """The keyframe candidates within the exclusion window, against which frames are classified."""

    def __init__(self, background: BackgroundModel, next_keyframe_id: int) -> None:
        self._background, self._window_start = background, next_keyframe_id
        self._recent: deque[_KeyframeCandidate] = deque()
        self._current: _KeyframeCandidate | None = None
        self._since_candidate, self._since_change = MotionAccumulator(), MotionAccumulator()
        self._consecutive_score, self._background_score = 0.3, 0.0  # running means
        # The early exit is less discriminative, so its scores are higher by this learned offset.
        self._early_exit_bias = 0.1

    @property
    def current_features(self) -> DeepFeatures:
        """The features of the candidate that represents the latest frame, at thumbnail size."""
        assert self._current
        return self._current.features

    def estimate_overlap(
        self,
        shallow: ShallowFeatures,
        frame_matches: PatchMatches | None,
        is_previous_candidate: bool,
    ) -> OverlapEstimate:
        """Compare `shallow` with the current candidate at the early exit.

        `frame_matches` are with the previous frame, and are reused if that frame is the candidate.
        The margin grows with the inter-frame change, because a candidate may be one frame late.
        """
        if self._current is None:
            return OverlapEstimate()
        matches = frame_matches if is_previous_candidate else None
        if matches is None:
            baseline = self._background.shallow_baseline_similarity
            matches = match_patches(shallow, self.current_features.shallow, baseline)
        margin = _EARLY_EXIT_MARGIN * (1 - frame_matches.score if frame_matches else 1)
        is_overlapping = matches.score - self._early_exit_bias > self._min_overlap_score + margin
        warp = _fit_homogeneous_warp(matches, shallow) if is_overlapping else None
        return OverlapEstimate(matches.score, warp)

    def classify_frame(
        self,
        get_deep: Callable[[], DeepFeatures],
        overlap: OverlapEstimate,
        motion: Motion | None,
        image_width: int,
        next_keyframe_id: int,
    ) -> KeyframeDecision:
        """Classify a frame, calling `get_deep` only if needed. A frozen frame has no `motion`."""
        if self._current is None:
            self._add_candidate(_KeyframeCandidate(get_deep(), 0, 0.0, next_keyframe_id))
            return KeyframeDecision(ViewpointChange.FIRST, self._window_start)
        self._since_candidate.add_motion(motion or Motion(), image_width)
        self._since_change.add_motion(motion or Motion(), image_width)
        # Dynamic objects in front of a stationary camera must not create candidates.
        if not (motion and self._since_change.has_moved):
            return KeyframeDecision(ViewpointChange.NONE, self._window_start)
        self._since_change = MotionAccumulator()
        if overlap.warp is not None:
            change, background_score = ViewpointChange.SLIGHT, self._background_score
            return KeyframeDecision(change, self._window_start, background_score, warp=overlap.warp)

        deep = get_deep()
        matches = match_patches(deep, self._current.features, self._background.baseline_similarity)
        self._early_exit_bias += (overlap.match_score - matches.score - self._early_exit_bias) / 3
        change = self._update_current_candidate(deep, self._current, matches, next_keyframe_id)
        decision = KeyframeDecision(change, self._window_start, self._background_score)
        if (warp := _fit_homogeneous_warp(matches, deep.shallow)) is None:
            return decision
        tracking_lost = matches.score < _TRACKING_LOST_RATIO * self._consecutive_score
        if change is ViewpointChange.NEW:
            self._consecutive_score += (matches.score - self._consecutive_score) / 6
        return replace(decision, match_score=matches.score, tracking_lost=tracking_lost, warp=warp)

    @property
    def _min_overlap_score(self) -> float:
        return _MIN_OVERLAP_SCORE if self._background.is_initialised else _INITIAL_MIN_OVERLAP_SCORE

    def _update_current_candidate(
        self,
        deep: DeepFeatures,
        current: _KeyframeCandidate,
        matches: PatchMatches,
        next_keyframe_id: int,
    ) -> ViewpointChange:
        if matches.score >= self._min_overlap_score:
            return ViewpointChange.SLIGHT
        if is_difference_noise(deep.shallow, current.features.shallow, matches):
            return ViewpointChange.NONE
        nearest = max(self._recent, key=lambda recent: recent.features.descriptor @ deep.descriptor)
        if nearest is not current and self._compute_score(deep, nearest) >= self._min_overlap_score:
            self._current, self._since_candidate = nearest, MotionAccumulator()
            return ViewpointChange.RETURN

        # A pure rotation adds no distance.
        distance = self._recent[-1].distance + int(self._since_candidate.has_translated)
        heading = current.heading + matches.mean_displacement[0] / GRID_SIZE[0]
        self._add_candidate(_KeyframeCandidate(deep, distance, heading, next_keyframe_id))
        return ViewpointChange.NEW

    def _add_candidate(self, candidate: _KeyframeCandidate) -> None:
        deep = candidate.features
        self._background.add_sample(deep)
        # The working image dominates a candidate's memory, and only the thumbnail is needed here.
        shallow = replace(deep.shallow, grey=deep.shallow.thumbnail)
        candidate = replace(candidate, features=replace(deep, shallow=shallow))
        self._current, self._since_candidate = candidate, MotionAccumulator()
        if len(self._recent) >= _UNRELATED_CANDIDATE_GAP:
            score = self._compute_score(deep, self._recent[-_UNRELATED_CANDIDATE_GAP])
            self._background_score += (score - self._background_score) / 16
        self._recent.append(candidate)
        while self._is_outside_window(self._recent[0]):
            self._recent.popleft()
            self._window_start = self._recent[0].first_keyframe_id
        if len(self._recent) > _MAX_RECENT_CANDIDATES:
            self._recent.popleft()

    def _is_outside_window(self, candidate: _KeyframeCandidate) -> bool:
        has_rotated = any(abs(recent.heading - candidate.heading) > 1 for recent in self._recent)
        min_distance = _EXCLUSION_DISTANCE_AFTER_ROTATION if has_rotated else _EXCLUSION_DISTANCE
        return self._recent[-1].distance - candidate.distance >= min_distance

    def _compute_score(self, deep: DeepFeatures, candidate: _KeyframeCandidate) -> float:
        return match_patches(deep, candidate.features, self._background.baseline_similarity).score


def _fit_homogeneous_warp(matches: PatchMatches, shallow: ShallowFeatures) -> np.ndarray | None:
    warp = matches.fit_warp(shallow.grey.shape[::-1], shallow.grey.shape[::-1])
    return None if warp is None else np.vstack([warp, (0, 0, 1)])
