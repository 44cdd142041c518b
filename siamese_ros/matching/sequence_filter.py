"""The sequence filter, which accumulates likelihood ratios along sequences of keyframes.

Each hypothesis is tested only against the null hypothesis of an unmapped location, so duplicates of
a route never compete. A typical correct observation adds about 1 to the cumulative score.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from siamese_ros.matching.pair_classifier import PairFeatures

ACCEPTANCE_THRESHOLD = 12.0

_MAX_SCORE = ACCEPTANCE_THRESHOLD + 1.5  # an accepted hypothesis tolerates one negative observation
_MAX_SCORE_AFTER_TRACKING_LOSS = ACCEPTANCE_THRESHOLD - 2.5
_MIN_INCREMENT, _MAX_INCREMENT = -1.5, 1.3  # bounded, because consecutive errors are correlated
_NON_PLANAR_INCREMENT = 7.0  # for many off-plane inliers, so that two observations suffice
_DISCOUNT = 0.5  # for coplanar inliers, or a repeated sequence index
_MIN_CONSISTENT_LOG_RATIO = 0.4  # the next observation may confirm the match
_MIN_CONFIDENT_LOG_RATIO = 1.5  # the match needs no confirmation
_MAX_SUPPORT = 6.0  # from the observations on one side of an uncertain one
_INDEX_SIGMA = 3.5  # of the next sequence index around the prediction
_MAX_INDEX_ERROR = 1.5 * _INDEX_SIGMA
_RETAINED_BEFORE_JUMP = 3  # observations that are still near the location after an index jump
_INDEX_ERROR_PENALTY = 0.2  # for each index of prediction error beyond the first
_MAX_HYPOTHESES = 3


@dataclass(frozen=True)
class Observation:
    """The match of one query with one keyframe. `tracking_lost` is as in `KeyframeDecision`."""

    keyframe_id: int
    sequence_index: int
    features: PairFeatures
    log_ratio: float
    roll_deg: float = 0.0
    tracking_lost: bool = False

    @property
    def score_increment(self) -> float:
        """The bounded appearance evidence for a hypothesis."""
        return min(max(self.log_ratio / 2, _MIN_INCREMENT), _MAX_INCREMENT)

    @property
    def structure_confidence(self) -> float:
        """The confidence, from 0 to 1, that no poster, object or aliased scene caused the match."""
        off_plane_count = self.features.off_plane_count * self.features.completeness
        non_planarity = _rescale_to_unit(off_plane_count, 5, 14)
        return non_planarity * _rescale_to_unit(self.log_ratio, 2, 5)


@dataclass(frozen=True)
class Hypothesis:
    """A constant-velocity track through the map's sequence indices."""

    id: int
    position: float  # in sequence indices
    velocity: float = 0.0  # in sequence indices per observation
    roll_deg: float = 0.0  # of the camera, relative to the keyframes
    matched_indices: tuple[int, ...] = ()  # of the latest observations
    cumulative_score: float = 0.0
    is_established: bool = False  # has been accepted at least once
    support: float = 0.0  # the score of the last few observations only
    mean_log_ratio: float = 0.0
    score_increment: float = 0.0  # of the latest observation
    inliers: int = 0
    is_confident: bool = False
    consistent_count: int = 0  # consecutive consistent observations

    @property
    def is_accepted(self) -> bool:
        """Whether `cumulative_score` has reached `ACCEPTANCE_THRESHOLD`."""
        return self.cumulative_score >= ACCEPTANCE_THRESHOLD

    @property
    def can_close_loop(self) -> bool:
        """Whether the latest observation and the pending ones are confirmed."""
        return self.is_accepted and self.is_confident

    @property
    def can_confirm_pending(self) -> bool:
        """Whether the pending observations are confirmed, even if the latest one is not."""
        return self.is_accepted and self.consistent_count >= 2

    @property
    def predicted_index(self) -> float:
        """The expected sequence index of the next observation."""
        return self.position + self.velocity

    def compute_prior(self, sequence_index: int) -> float:
        """Return from 1, at `predicted_index`, to 0, outside a gate that a weak match widens."""
        sigma = 2 * _INDEX_SIGMA if self.score_increment <= 0.3 else _INDEX_SIGMA
        error = abs(sequence_index - self.predicted_index) / sigma
        return 1 / (1 + error**2) if error <= 1.5 else 0.0

    def update(self, observation: Observation, weight: float = 1) -> "Hypothesis":
        """Return the state after `observation`. `weight` scales only positive evidence."""
        increment, log_ratio = observation.score_increment, observation.log_ratio
        index_error = observation.sequence_index - self.predicted_index
        gain = weight * self._compute_gain(observation) if increment > 0 else increment
        # A ratio far below this hypothesis's mean may mark the start of an aliased section.
        min_log_ratio = np.clip(0.4 * self.mean_log_ratio, _MIN_CONSISTENT_LOG_RATIO, 2.5)
        is_consistent = log_ratio >= min_log_ratio
        if not is_consistent:
            relative_ratio = log_ratio - min_log_ratio + _MIN_CONSISTENT_LOG_RATIO
            gain = min(gain, max(relative_ratio / 2, _MIN_INCREMENT))
        gain -= min(_INDEX_ERROR_PENALTY * max(abs(index_error) - 1, 0), 1)
        limit = _MAX_SCORE_AFTER_TRACKING_LOSS if observation.tracking_lost else _MAX_SCORE
        score = min(min(self.cumulative_score, limit) + gain, _MAX_SCORE)
        correction = index_error * _rescale_to_unit(increment, -1, 1)
        return replace(
            self,
            position=self.predicted_index + 0.9 * correction,
            velocity=self.velocity + correction / min(len(self.matched_indices) + 2, 6),
            roll_deg=observation.roll_deg,
            matched_indices=(*self.matched_indices[-31:], observation.sequence_index),
            cumulative_score=score,
            is_established=self.is_established or score >= ACCEPTANCE_THRESHOLD,
            support=_accumulate_support(self.support, increment),
            mean_log_ratio=self.mean_log_ratio + (log_ratio - self.mean_log_ratio) / 10,
            score_increment=increment,
            inliers=observation.features.inliers,
            is_confident=bool(is_consistent and log_ratio >= _MIN_CONFIDENT_LOG_RATIO),
            consistent_count=self.consistent_count + 1 if is_consistent else 0,
        )

    def _compute_gain(self, observation: Observation) -> float:
        features, confidence = observation.features, observation.structure_confidence
        repeat_count = self.matched_indices.count(observation.sequence_index)
        planarity = _rescale_to_unit(features.inliers / (1 + features.off_plane_count), 20, 40)
        gain = observation.score_increment * (1 - _DISCOUNT * (1 if repeat_count else planarity))
        if repeat_count > 1 and not features.has_significant_inliers:
            gain -= _MAX_INCREMENT * _DISCOUNT  # one keyframe may be similar to a whole street
        return max(gain, _NON_PLANAR_INCREMENT * confidence) if confidence else gain


def prune_hypotheses(hypotheses: Iterable[Hypothesis]) -> list[Hypothesis]:
    """Return the strongest of `hypotheses` in order, suppressing weaker ones within two indices."""
    retained: list[Hypothesis] = []
    for hypothesis in sorted(hypotheses, key=_get_priority, reverse=True):
        distances = (abs(hypothesis.position - stronger.position) for stronger in retained)
        if hypothesis.cumulative_score > 0 and all(distance > 2 for distance in distances):
            retained.append(hypothesis)
    return retained[:_MAX_HYPOTHESES]


def _get_priority(state: Hypothesis) -> tuple[float, ...]:
    is_confirmed = state.can_close_loop, state.can_confirm_pending
    return *is_confirmed, state.cumulative_score, state.score_increment


def select_confirmed_frames(states: Sequence[Hypothesis]) -> list[bool]:
    """Return a flag for each of `states`: True if its forward and backward support are positive.

    This rejects spurious leading matches and detours, and tolerates a short occlusion. If the
    matched sequence index differed from the prediction by more than `_MAX_INDEX_ERROR` before
    acceptance, all but the last `_RETAINED_BEFORE_JUMP` earlier entries are rejected.
    """
    first_index = 0
    for index, (state, next_state) in enumerate(itertools.pairwise(states), 1):
        index_error = abs(next_state.matched_indices[-1] - state.predicted_index)
        if not state.is_established and index_error > _MAX_INDEX_ERROR:
            first_index = index - _RETAINED_BEFORE_JUMP
    backward_support, flags = _MAX_SUPPORT, []
    for index, state in reversed(list(enumerate(states))):
        backward_support = _accumulate_support(backward_support, state.score_increment)
        flags.append(index >= first_index and min(state.support, backward_support) > 0)
    return flags[::-1]


def _accumulate_support(support: float, increment: float) -> float:
    return min(max(support, 0) + increment, _MAX_SUPPORT)


def _rescale_to_unit(value: float, low: float, high: float) -> float:
    return min(max((value - low) / (high - low), 0), 1)
