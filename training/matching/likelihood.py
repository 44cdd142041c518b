"""Fitting of the loop closure likelihood, on all cases and with one camera held out at a time."""

import json
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import chain, repeat
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from siamese_ros.evaluation import cases
from siamese_ros.files import replace_path_atomically
from siamese_ros.matching.pair_classifier import LikelihoodModel
from training.matching.samples import Sample, collect_pair_samples, collect_score_samples

HELD_OUT_WEIGHTS_PATH = Path(__file__).with_name("left_out.json")

_RANDOM_MATCH_FEATURES = ("contrast", "peak", "inliers", "all_inliers")
_ALIASING_FEATURES = (
    *("high_contrast", "high_agreement", "inliers", "off_plane"),
    *("unconfirmed", "incomplete", "symmetric", "uneven", "bunched"),
)
_SCORE_FEATURES = ("pair", "path")
_ALIASING_BIAS = 1.5  # the logit of a pair without evidence of perceptual aliasing
_ALIASING_PRIOR_ODDS = 1.6  # total weight of positive over negative samples in the aliasing model
_SEEDS = (100, 101, 102)  # disjoint from the low seeds of the tests and benchmarks
_ALIASING_KINDS = (
    *("mirrored", "an object twice", "a poster", "a load", "courthouse"),
    *(f"rendered {name}" for name in ("corridors", "posters", "crowd", "van", "lorries")),
)
# A single pair cannot distinguish these from a true revisit. Only the sequence filter can.
_AMBIGUOUS_KINDS = ("a picture twice", "a test card", "a stale frame", "a load and a fork")


def fit_logistic_model(
    samples: Sequence[Sample], names: Sequence[str], weights: np.ndarray, bias: float | None = None
) -> dict[str, float]:
    """Fit non-negative coefficients of the features `names` by Newton's method.

    `weights` (N,) are sample weights. The bias is fixed to `bias` if that is given.
    """
    features = np.array([[1, *(sample.features[name] for name in names)] for sample in samples])
    labels, weights = np.array([sample.is_positive for sample in samples]), weights / weights.sum()
    ridge, coefficients = 1e-4 * features.var(axis=0) + 1e-9, np.zeros(features.shape[1])
    coefficients[0] = bias or 0
    for _ in range(60):
        predicted = 0.5 + 0.5 * np.tanh(features @ coefficients / 2)
        gradient = features.T @ (weights * (predicted - labels)) + ridge * coefficients
        hessian = (features.T * weights * predicted * (1 - predicted)) @ features + np.diag(ridge)
        free = np.r_[bias is None, (coefficients[1:] > 0) | (gradient[1:] < 0)]
        coefficients[free] -= 0.7 * np.linalg.solve(hessian[np.ix_(free, free)], gradient[free])
        coefficients[1:] = coefficients[1:].clip(min=0)
    return dict(zip(("bias", *names), coefficients.round(2).tolist(), strict=True))


def _compute_balanced_weights(samples: Sequence[Sample], prior_odds: float = 1) -> np.ndarray:
    """Weight all case kinds equally, regardless of size. Downweight the easy rendered positives."""
    groups = [(sample.kind, sample.is_positive) for sample in samples]
    counts = Counter(groups)
    labels = np.array([sample.is_positive for sample in samples])
    weights = np.array([1 / max(counts[group], 20) for group in groups])
    weights[labels & [sample.camera == "rendered" for sample in samples]] *= 0.3
    class_scales = np.where(labels, prior_odds / weights[labels].sum(), 1 / weights[~labels].sum())
    return weights * class_scales


def fit_pair_models(samples: Sequence[Sample]) -> dict[str, dict[str, float]]:
    """Fit the random-match model, then the aliasing model on the samples that it accepts."""
    unaliased = [
        sample
        for sample in samples
        if sample.is_positive or not sample.kind.startswith(_ALIASING_KINDS)
    ]
    weights = _compute_balanced_weights(unaliased)
    random_match = fit_logistic_model(unaliased, _RANDOM_MATCH_FEATURES, weights)
    classifier = LikelihoodModel({"chance": random_match})
    accepted = [
        sample
        for sample in samples
        if classifier.compute_logit("chance", sample.features) > 0
        and (sample.is_positive or sample.kind.startswith(_ALIASING_KINDS))
    ]
    weights = _compute_balanced_weights(accepted, _ALIASING_PRIOR_ODDS)
    aliasing = fit_logistic_model(accepted, _ALIASING_FEATURES, weights, _ALIASING_BIAS)
    initial_score = {"bias": 0.0, "pair": 1.0, "path": 1.0}
    return {"chance": random_match, "look_alike": aliasing, "score": initial_score}


def fit_score_model(samples: Sequence[Sample]) -> dict[str, float]:
    """Fit the score model, with equal weight for all case kinds and no class balancing."""
    counts = Counter(sample.kind for sample in samples)
    weights = np.array([1 / counts[sample.kind] for sample in samples])
    return fit_logistic_model(samples, _SCORE_FEATURES, weights)


def _exclude_camera(samples: Sequence[Sample], camera: str) -> list[Sample]:
    return [sample for sample in samples if sample.camera != camera]


def fit_likelihood(output_directory: Path, model: str, worker_count: int) -> None:
    """Write `likelihood.json` and `left_out.json` to `output_directory`."""
    rendered_cases = [
        case
        for seed in _SEEDS
        for case in cases.generate_synthetic_cases(seed)
        if seed == _SEEDS[0] or case.kind.startswith(_ALIASING_KINDS)
    ]
    negative_cases = [
        case
        for case in cases.generate_negative_cases(_SEEDS[0])
        if case.kind not in _AMBIGUOUS_KINDS
    ]
    all_cases = [*cases.RECORDINGS, cases.HARD_POSITIVES[0], *negative_cases, *rendered_cases]
    # The empty name excludes no camera, and gives the shipped weights.
    cameras = ["", *dict.fromkeys(case.camera for case in cases.RECORDINGS)]
    with ProcessPoolExecutor(worker_count, get_context("spawn")) as pool:
        pairs = list(chain.from_iterable(pool.map(collect_pair_samples, all_cases, repeat(model))))
        folds = {camera: fit_pair_models(_exclude_camera(pairs, camera)) for camera in cameras}
        # Replay a recording with weights that were fitted without its camera, as in deployment.
        held_out = [LikelihoodModel(folds[case.camera]) for case in cases.RECORDINGS]
        results = pool.map(collect_score_samples, cases.RECORDINGS, repeat(model), held_out)
        scores = list(chain.from_iterable(results))
    for camera, weights in folds.items():
        weights["score"] = fit_score_model(_exclude_camera(scores, camera))
    for name, content in (("likelihood.json", folds.pop("")), (HELD_OUT_WEIGHTS_PATH.name, folds)):
        with replace_path_atomically(output_directory / name) as temporary_path:
            temporary_path.write_text(json.dumps(content, indent=2) + "\n")
        print(f"wrote {output_directory / name}")


def load_held_out_likelihood(camera: str) -> LikelihoodModel:
    """Load the weights that were fitted without any recording from `camera`."""
    return LikelihoodModel(json.loads(HELD_OUT_WEIGHTS_PATH.read_text())[camera])
