"""Loop detection: each query extends the active hypotheses, and may start a new one."""

import itertools
from dataclasses import dataclass, replace

import numpy as np

from siamese_ros.matching.keyframe_selector import KeyframeDecision, ViewpointChange
from siamese_ros.matching.pair_classifier import LikelihoodModel, PairFeatures
from siamese_ros.matching.sequence_filter import (
    ACCEPTANCE_THRESHOLD,
    Hypothesis,
    Observation,
    prune_hypotheses,
)
from siamese_ros.matching.verification import LoopCandidate, Query, Verifier

STRONG_MATCH_SCORE = 0.4  # from this match score, two images clearly show the same content

_MIN_DUPLICATE_SCORE = 0.3  # match score of two keyframes of one location, one candidate apart
_MAX_UNVERIFIED_SCORE = 3.0  # the cumulative score that a hypothesis may reach from patches alone
# Geometric verification needs this match score, or the lower one if the match is distinctive.
_MIN_SCORE_FOR_VERIFICATION, _MIN_DISTINCTIVE_SCORE_FOR_VERIFICATION = 0.22, 0.15
# Geometric verification is skipped if the patch-only log-likelihood ratio is at or below this.
_MIN_LOG_RATIO_FOR_VERIFICATION = -4.0
_MAX_MIRROR_INLIERS = 80  # a mirrored scene has fewer, as keypoints are not reflection-invariant
_MIN_UNAMBIGUOUS_INLIERS = 120
_MAX_UNCOMPENSATED_ROLL_DEG, _ROLL_SEARCH_STEP_DEG = 12, 18
# The first frame counts double: a robot that starts with a saved map is probably inside it, and
# may remain stationary.
_OBSERVATION_WEIGHTS = {ViewpointChange.FIRST: 2, ViewpointChange.NEW: 1, ViewpointChange.RETURN: 0}


@dataclass(frozen=True, eq=False)
class LoopTrack:
    """A hypothesis with its latest observation, and the query of that observation."""

    hypothesis: Hypothesis
    observation: Observation
    query: Query
    score: float


@dataclass(frozen=True, eq=False)
class _Proposal:
    hypothesis: Hypothesis
    query: Query
    candidate: LoopCandidate


class LoopDetector:
    """The active hypotheses as `tracks`, strongest first. `best_track` may be a pruned one."""

    def __init__(self, verifier: Verifier, likelihood: LikelihoodModel) -> None:
        self._verifier, self._database, self._likelihood = verifier, verifier.database, likelihood
        self._hypothesis_ids = itertools.count()
        self.tracks: list[LoopTrack] = []
        self.best_track: LoopTrack | None = None

    def update_tracks(self, query: Query, decision: KeyframeDecision) -> None:
        """Match `query` against the keyframes outside the exclusion window, and update `tracks`."""
        retrieved = query.retrieve_keyframes()
        extensions = [
            self._propose_extension(track.hypothesis, query, retrieved) for track in self.tracks
        ]
        proposals = list(filter(None, [*extensions, self._propose_hypothesis(query, retrieved)]))
        scores = (proposal.candidate.features.match_score for proposal in proposals)
        best_score = max(scores, default=0)
        tracks = {
            proposal.hypothesis.id: self._evaluate_proposal(proposal, best_score, decision)
            for proposal in proposals
        }

        retained = prune_hypotheses(track.hypothesis for track in tracks.values())
        self.tracks = [tracks[hypothesis.id] for hypothesis in retained]
        if self.tracks and self.tracks[0].hypothesis.can_close_loop:
            self.best_track = self.tracks[0]
        else:
            self.best_track = max(tracks.values(), key=lambda track: track.score, default=None)

    def verify_shortlist(self, query: Query, count: int) -> list[LoopTrack]:
        """Verify the `count` best keyframes for `query`, each by itself. Change no state."""
        retrieved = query.retrieve_keyframes(count)
        ranked = sorted(zip(query.compute_scores(retrieved), retrieved, strict=True), reverse=True)
        tracks = []
        for _, keyframe_id in ranked[:count]:
            candidate = query.verify_geometry(query.score_candidate(keyframe_id))
            if candidate.features.inliers < _MAX_MIRROR_INLIERS:
                candidate = query.add_mirror_score(candidate)
            index = self._database.get_sequence_index(keyframe_id)
            log_ratio = self._likelihood.compute_log_ratio(candidate.features)
            observation = Observation(keyframe_id, index, candidate.features, log_ratio)
            hypothesis = Hypothesis(-1, index).update(observation)
            score = self._likelihood.compute_probability(log_ratio, hypothesis.cumulative_score)
            tracks.append(LoopTrack(hypothesis, observation, query, score))
        return tracks

    def _propose_extension(
        self, hypothesis: Hypothesis, query: Query, retrieved: list[int]
    ) -> _Proposal | None:
        """Select the best keyframe with a positive prior, near the prediction or in `retrieved`."""
        predicted = round(hypothesis.predicted_index)
        options: list[tuple[float, int, Query]] = []
        for rotated in map(query.compensate_roll, _list_roll_angles_deg(hypothesis)):
            nearby = rotated.find_eligible_keyframes(range(predicted - 2, predicted + 3))
            priors = {
                keyframe_id: prior
                for keyframe_id in nearby + retrieved
                if (
                    prior := hypothesis.compute_prior(
                        self._database.get_sequence_index(keyframe_id)
                    )
                )
            }
            scores = np.multiply(rotated.compute_scores(list(priors)), list(priors.values()))
            options += zip(scores, priors, itertools.repeat(rotated))
        if not options:
            return None
        _, keyframe_id, rotated = max(options, key=lambda option: option[0])
        return _Proposal(hypothesis, rotated, rotated.score_candidate(keyframe_id))

    def _propose_hypothesis(self, query: Query, retrieved: list[int]) -> _Proposal | None:
        """Start a hypothesis at the best keyframe of `retrieved` that no active one predicts."""
        unpredicted = [
            keyframe_id for keyframe_id in retrieved if not self._is_predicted(keyframe_id)
        ]
        if not unpredicted or any(
            _is_unambiguous(track.hypothesis, track.observation.features) for track in self.tracks
        ):
            return None
        keyframe_id = query.select_best_keyframe(unpredicted)
        hypothesis = Hypothesis(
            next(self._hypothesis_ids), self._database.get_sequence_index(keyframe_id)
        )
        candidate = query.score_candidate(keyframe_id)
        if abs(candidate.roll_deg) >= _MAX_UNCOMPENSATED_ROLL_DEG:
            query = query.compensate_roll(candidate.roll_deg)
            candidate = query.score_candidate(keyframe_id)
        return _Proposal(hypothesis, query, candidate)

    def _is_predicted(self, keyframe_id: int) -> bool:
        index = self._database.get_sequence_index(keyframe_id)
        return any(track.hypothesis.compute_prior(index) for track in self.tracks)

    def _evaluate_proposal(
        self, proposal: _Proposal, best_score: float, decision: KeyframeDecision
    ) -> LoopTrack:
        """Update the hypothesis, computing only the features that can change the outcome.

        `best_score` is the highest match score among the query's proposals.
        """
        hypothesis, query, candidate = proposal.hypothesis, proposal.query, proposal.candidate
        match_score = candidate.features.match_score
        # A weak match is negative evidence if the query strongly matches a different location.
        is_dominated = best_score > STRONG_MATCH_SCORE and match_score < best_score / 2
        max_log_ratio = -1 if is_dominated else np.inf

        def make_observation(scored: LoopCandidate) -> Observation:
            ratio = self._likelihood.compute_log_ratio(scored.features, hypothesis.is_established)
            return Observation(
                keyframe_id=scored.keyframe_id,
                sequence_index=self._database.get_sequence_index(scored.keyframe_id),
                features=scored.features,
                log_ratio=min(ratio, max_log_ratio),
                roll_deg=scored.roll_deg,
                tracking_lost=decision.tracking_lost,
            )

        observation = make_observation(candidate)
        min_score = _MIN_SCORE_FOR_VERIFICATION
        if observation.score_increment > 0.4:
            min_score = _MIN_DISTINCTIVE_SCORE_FOR_VERIFICATION
        must_verify = hypothesis.cumulative_score > _MAX_UNVERIFIED_SCORE
        should_verify = must_verify or match_score >= max(best_score, min_score)
        if should_verify and observation.log_ratio > _MIN_LOG_RATIO_FOR_VERIFICATION:
            candidate = query.verify_geometry(candidate)
            observation = make_observation(candidate)
        is_plausible = observation.log_ratio > _MIN_LOG_RATIO_FOR_VERIFICATION / 2
        if must_verify and is_plausible and candidate.features.inliers < _MAX_MIRROR_INLIERS:
            candidate = query.add_mirror_score(candidate)
            observation = make_observation(candidate)

        updated = hypothesis.update(observation, _OBSERVATION_WEIGHTS[decision.change])
        if not updated.is_accepted and updated.is_confident and self._is_duplicate(observation):
            updated = replace(updated, cumulative_score=ACCEPTANCE_THRESHOLD, is_established=True)
        score = self._likelihood.compute_probability(
            observation.log_ratio, updated.cumulative_score
        )
        return LoopTrack(updated, observation, query, score)

    def _is_duplicate(self, observation: Observation) -> bool:
        """Return whether the keyframe shows the last location that an accepted hypothesis matched.

        Duplicates of a route in the map support each other.
        """
        features, keyframe_id = observation.features, observation.keyframe_id
        if not (features.match_score >= STRONG_MATCH_SCORE and features.has_significant_inliers):
            return False
        return any(
            self._verifier.score_keyframe_pair(keyframe_id, track.observation.keyframe_id)
            >= _MIN_DUPLICATE_SCORE
            for track in self.tracks
            if track.hypothesis.is_accepted
        )


def _is_unambiguous(hypothesis: Hypothesis, features: PairFeatures) -> bool:
    """Return whether the match is strong enough to start no new hypothesis."""
    is_verified = hypothesis.can_close_loop and hypothesis.inliers >= _MIN_UNAMBIGUOUS_INLIERS
    return is_verified and features.match_score >= STRONG_MATCH_SCORE


def _list_roll_angles_deg(hypothesis: Hypothesis) -> list[float]:
    """Return the roll angles to try. After an inconsistent match, the roll may have changed."""
    if abs(hypothesis.roll_deg) < _MAX_UNCOMPENSATED_ROLL_DEG:
        return [0]
    if hypothesis.consistent_count:
        return [hypothesis.roll_deg]
    return [0, *(hypothesis.roll_deg + steps * _ROLL_SEARCH_STEP_DEG for steps in (0, -1, 1))]
