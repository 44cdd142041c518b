"""The likelihood ratio that a query and a keyframe show the same location."""

import json
import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean

from siamese_ros.inference import MODEL_DIRECTORY

_SCORE_EPSILON = 0.01  # smaller match scores are indistinguishable
_MAX_RANDOM_INLIERS, _MAX_RANDOM_ALL_INLIERS = 12, 20
_COMPLETE_FRACTION = 0.6  # of the keypoints, which match from the same viewpoint
_PRIOR_LOG_ODDS = 1.8  # of a match on a hypothesis; the `chance` model is fitted at even odds
_PARTIAL_MATCH_INPUTS = ("uneven", "bunched")
_OCCLUSION_RATE = 0.7  # fraction of an established hypothesis's partial matches that are occlusions


@dataclass(frozen=True)
class PairFeatures:
    """The features of a query and a keyframe. Those with defaults are computed only on demand."""

    match_score: float
    adjacent_scores: tuple[float, ...]  # of the query with keyframes adjacent to this one
    distant_scores: tuple[float, ...]  # of the query with keyframes further along the route
    background_score: float  # the recent match score between different locations
    score_spread: float  # between the best and the worst region of the overlap
    inliers: int = 0  # distinctive keypoint matches that are consistent with a single motion
    off_plane_count: int = 0  # inliers off the dominant plane
    keypoint_count: int = 0  # in the image that has fewer
    uncovered_fraction: float = 0.0  # of the textured overlap, without inliers
    illumination_similarity: float = 0.0  # from 0, for day against night, to 1
    mirror_score: float = 0.0  # the match score of the horizontally flipped query
    all_inliers: int = 0  # including those that fail the ratio test, as most do at night
    inlier_similarity: float = 0.0  # the median cosine of their descriptors

    @property
    def has_significant_inliers(self) -> bool:
        """Whether `inliers` exceeds the count of a random match."""
        return self.inliers > _MAX_RANDOM_INLIERS

    @property
    def distant_score(self) -> float:
        """The mean of `distant_scores`, which is never 0."""
        return fmean(self.distant_scores or [self.match_score]) + _SCORE_EPSILON

    @property
    def aliasing(self) -> float:
        """How similar different locations are here, from 0 to 1."""
        return min(max(self.distant_score, self.background_score) / 0.25, 1) ** 1.5

    @property
    def completeness(self) -> float:
        """1 if enough keypoints match to exclude a copy of the location, and towards 0 if not.

        A copy shares the structure but not the details. The more `aliasing`, the more must match.
        """
        required_count = _COMPLETE_FRACTION * self.keypoint_count * self.aliasing**2
        return min((self.inliers + 1) / (required_count + 1), 1) ** 3

    @cached_property
    def classifier_inputs(self) -> dict[str, float]:
        """The inputs by their keys in `likelihood.json`. Higher values favour the same location."""
        score, distant = self.match_score + _SCORE_EPSILON, self.distant_score
        adjacent = fmean(self.adjacent_scores or [self.match_score]) + _SCORE_EPSILON
        contrast = min(math.log(score / distant), 1.6)
        # At one location and illumination, at least this many of the keypoints match.
        expected_inliers = self.keypoint_count * self.match_score**1.5
        log_deficit = max(math.log((expected_inliers + 30) / (self.inliers + 30)), 0)
        symmetry = (self.mirror_score - distant) / (max(score - distant, 0) + 0.02)
        keypoint_count = max(self.keypoint_count, 1)
        inlier_ratio = self.inliers / keypoint_count
        # A copy of a structure has parallax too, but only part of what looks alike matches.
        parallax_weight = min(self.completeness, (inlier_ratio / score) ** 3)
        # Near-identical descriptors mean one viewpoint and illumination, so most should match.
        missing_fraction = max(_COMPLETE_FRACTION - self.all_inliers / keypoint_count, 0)
        similarity_excess = max(self.inlier_similarity - 0.92, 0) / 0.03
        uncovered_fraction = self.uncovered_fraction if self.has_significant_inliers else 0
        return {
            "contrast": contrast,
            "peak": min(math.log(score / adjacent), 1),
            "high_contrast": max(contrast - 0.9, 0),
            "high_agreement": min(max(self.match_score - 0.5, 0), 0.15) * self.completeness,
            "inliers": math.log(max(self.inliers / _MAX_RANDOM_INLIERS, 1)),
            "all_inliers": math.log(max(self.all_inliers / _MAX_RANDOM_ALL_INLIERS, 1)),
            "off_plane": math.log1p(self.off_plane_count / 4) * parallax_weight,
            "unconfirmed": -log_deficit * self.illumination_similarity * self.aliasing,
            "incomplete": -missing_fraction * similarity_excess * self.aliasing,
            "symmetric": -min(max(symmetry - 0.6, 0), 1),
            "uneven": -max(self.score_spread - 0.25, 0),
            "bunched": -uncovered_fraction * math.sqrt(inlier_ratio),
        }


@dataclass(frozen=True)
class LikelihoodModel:
    """Logistic models from `python -m training likelihood`. Only their biases may be negative.

    `chance` rejects random matches, `look_alike` rejects perceptual aliasing, and `score`
    calibrates the published probability.
    """

    weights: dict[str, dict[str, float]]

    @classmethod
    def load(cls, path: Path = MODEL_DIRECTORY / "likelihood.json") -> "LikelihoodModel":
        """Load the weights from `path`, by default the bundled file."""
        return cls(json.loads(path.read_text()))

    def compute_logit(self, model: str, inputs: dict[str, float]) -> float:
        """Return the log odds of the model named `model` for `inputs`."""
        weights = self.weights[model]
        return weights["bias"] + sum(weights.get(name, 0) * value for name, value in inputs.items())

    def compute_log_ratio(self, features: PairFeatures, is_established: bool = False) -> float:
        """Return the log odds of the same location against the likelier kind of false match."""
        inputs = features.classifier_inputs
        discount = 1 - _OCCLUSION_RATE if is_established else 1
        discounted = inputs | {name: inputs[name] * discount for name in _PARTIAL_MATCH_INPUTS}
        random_match_logit = self.compute_logit("chance", inputs) + _PRIOR_LOG_ODDS
        return min(random_match_logit, self.compute_logit("look_alike", discounted))

    def compute_probability(self, log_ratio: float, cumulative_score: float) -> float:
        """Return the probability that a match is correct, given its hypothesis's score."""
        logit = self.compute_logit("score", compute_score_inputs(log_ratio, cumulative_score))
        return 0.5 + 0.5 * math.tanh(logit / 2)


def compute_score_inputs(log_ratio: float, cumulative_score: float) -> dict[str, float]:
    """Return the inputs of the `score` model."""
    return {"pair": max(log_ratio, -3), "path": max(cumulative_score, 0)}
