"""Statistical comparison of a fine-tuned matcher with the shipped matcher on a test split."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.random import default_rng
from scipy import stats

from siamese_ros.evaluation.pairs import MAX_POSITIVE_GAP_NS
from siamese_ros.matching import Matcher
from training.matching.augment import relight_image
from training.matching.clips import Clip
from training.matching.views import sample_warped_pair

_METRIC_NAMES = (
    "Pair classification accuracy (under 0.5 s apart)",
    "Retrieval accuracy (warped and relit queries)",
)
_MAX_FRAME_COUNT = 600  # evaluated frames, over all recordings
_QUERIES_PER_FRAME = 4  # warped and relit copies
_MIN_BLOCK_DURATION_S, _MIN_BLOCK_COUNT, _MAX_BLOCK_COUNT = 2, 3, 10
_SIGNIFICANCE_LEVEL = 0.05  # family-wise, over all metrics


@dataclass(frozen=True)
class AccuracyChange:
    """An accuracy before and after fine-tuning, and the margin of error of the difference."""

    before: float
    after: float
    margin: float

    @classmethod
    def from_scores(
        cls, before: np.ndarray, after: np.ndarray, block_count: int
    ) -> "AccuracyChange":
        """Compare the per-frame scores `before` and `after` (N,), which are in temporal order.

        Scores of adjacent frames are correlated, so the t-test uses the means of contiguous blocks.
        """
        margin = math.inf
        if block_count >= _MIN_BLOCK_COUNT:
            differences = after - before
            block_means = [block.mean() for block in np.array_split(differences, block_count)]
            # Few blocks can underestimate the error. That of independent frames is a lower bound.
            standard_error = max(stats.sem(block_means), stats.sem(differences))
            tail_probability = _SIGNIFICANCE_LEVEL / 2 / len(_METRIC_NAMES)
            margin = standard_error * stats.t.isf(tail_probability, block_count - 1)
        return cls(float(before.mean()), float(after.mean()), float(margin))

    @property
    def sign(self) -> int:
        """1 for a significant increase, -1 for a significant decrease, and 0 otherwise."""
        difference = self.after - self.before
        return int(difference > self.margin) - int(difference < -self.margin)

    def __str__(self) -> str:
        accuracies = f"{self.before:.1%} before, {self.after:.1%} after"
        if math.isinf(self.margin):
            return accuracies
        outcome = {1: "better", -1: "worse", 0: "not significant"}[self.sign]
        return f"{accuracies} ({outcome}: margin of error {100 * self.margin:.1f} points)"


def _score_frames(matcher: Matcher, clip: Clip, stride: int) -> np.ndarray:
    """Return scores (2, N) in [0, 1] per metric and frame. All models get the same queries."""
    rng, pair_scores, database, queries = default_rng(0), [], [], []
    images, stamps_ns = clip.images[::stride], clip.stamps_ns[::stride]
    for image, stamp_ns in zip(images, stamps_ns, strict=True):
        features, offsets_ns = matcher.encode_image(image), abs(clip.stamps_ns - stamp_ns)
        is_correct = []
        for label in (True, False):
            indices = np.flatnonzero(
                (offsets_ns > 0) & ((offsets_ns < MAX_POSITIVE_GAP_NS) == label)
            )
            if len(indices):
                reference = matcher.encode_image(clip.images[rng.choice(indices)])
                is_correct.append(
                    (matcher.compute_similarity(features, reference).value > 0.5) == label
                )
        pair_scores.append(np.mean(is_correct))
        database.append(features.descriptor)
        query_images = (
            relight_image(rng, sample_warped_pair(image, rng).second)
            for _ in range(_QUERIES_PER_FRAME)
        )
        queries.append([matcher.encode_image(query).descriptor for query in query_images])
    nearest_indices = np.argmax(np.array(queries) @ np.array(database).T, axis=2)
    is_retrieved = abs(stamps_ns[nearest_indices] - stamps_ns[:, None]) < MAX_POSITIVE_GAP_NS
    return np.array([pair_scores, is_retrieved.mean(axis=1)])


def compare_with_shipped_model(model_path: Path, test_clips: Sequence[Clip]) -> str:
    """Return a report of both metrics for the shipped model and `model_path`, with a conclusion."""
    stride = math.ceil(sum(len(clip.images) for clip in test_clips) / _MAX_FRAME_COUNT)
    scores = []
    for model in ("", str(model_path)):
        with Matcher(model=model, backend="onnxruntime") as matcher:
            scores.append(np.hstack([_score_frames(matcher, clip, stride) for clip in test_clips]))
    frame_count = scores[0].shape[1]
    duration_s = sum(np.ptp(clip.stamps_ns) for clip in test_clips) / 1e9
    block_count = min(int(duration_s / _MIN_BLOCK_DURATION_S), _MAX_BLOCK_COUNT, frame_count)
    changes = [
        AccuracyChange.from_scores(before, after, block_count)
        for before, after in zip(*scores, strict=True)
    ]
    lines = [
        f"Tested on {frame_count} held-out frames from the last sixth of each recording "
        f"({duration_s:.1f} s in total):",
        *(f"  {name}: {change}." for name, change in zip(_METRIC_NAMES, changes, strict=True)),
        _format_conclusion(changes),
    ]
    return "\n".join(lines)


def _format_conclusion(changes: Sequence[AccuracyChange]) -> str:
    signs = {change.sign for change in changes} - {0}
    if math.isinf(changes[0].margin):
        return (
            "The test split is too short for a significance test, which requires recordings of "
            f"over {6 * _MIN_BLOCK_COUNT * _MIN_BLOCK_DURATION_S} s in total."
        )
    if not signs:
        return "The difference between the new model and the shipped model is not significant."
    if signs == {-1}:
        return "The new model is worse than the shipped model on this data. Keep the shipped model."
    advice = "This does not test loop closures: compare both models with `siamese-ros loops`."
    if signs == {1}:
        return f"The new model is better than the shipped model on this data. {advice}"
    return f"The new model is better on one metric and worse on one metric. {advice}"
