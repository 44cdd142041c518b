"""The matching paper's task: classify whether two video frames are less than 0.5 s apart."""

from dataclasses import dataclass

import numpy as np

from siamese_ros.errors import InputError

MAX_POSITIVE_GAP_NS = 500_000_000
MAX_HARD_NEGATIVE_GAP_NS = 2_000_000_000
POSITIVE_FRACTION = 0.25


@dataclass(frozen=True)
class SceneCategory:
    """A column of the paper's results table, with the sequences that evaluate it here."""

    name: str
    sequence_names: tuple[str, ...]
    paper_accuracy: float


SCENE_CATEGORIES = (
    SceneCategory("Streets", ("kitti_00",), 0.892),
    SceneCategory("Cities", ("kitti_raw_0005",), 0.782),
    SceneCategory("Highways", ("kitti_01", "udacity_highway"), 0.699),
)


class PairSampler:
    """A uniform sampler of the frame pairs whose time gap is in [`min_gap_ns`, `max_gap_ns`)."""

    def __init__(self, stamps_ns: np.ndarray, min_gap_ns: int, max_gap_ns: int = 2**62) -> None:
        self._min_later_indices = np.searchsorted(stamps_ns, stamps_ns + min_gap_ns)
        pair_counts = np.searchsorted(stamps_ns, stamps_ns + max_gap_ns) - self._min_later_indices
        self._ends = np.cumsum(pair_counts)
        self._starts = self._ends - pair_counts
        if not pair_counts.any():
            comparison = "less" if min_gap_ns < MAX_POSITIVE_GAP_NS else "more"
            raise InputError(f"no two frames are {comparison} than 0.5 s apart")

    def sample_pairs(self, rng: np.random.Generator, pair_count: int) -> np.ndarray:
        """Return frame indices (`pair_count`, 2), with the later frame in column 0."""
        pair_indices = rng.integers(self._ends[-1], size=pair_count)
        earlier = np.searchsorted(self._ends, pair_indices, side="right")
        later = self._min_later_indices[earlier] + pair_indices - self._starts[earlier]
        return np.column_stack([later, earlier])


@dataclass(frozen=True)
class PairAccuracy:
    """Balanced accuracy against all negatives (`overall`) and against hard negatives (`hard`)."""

    overall: float
    hard: float

    @classmethod
    def from_similarities(cls, similarities: np.ndarray, threshold: float = 0.5) -> "PairAccuracy":
        """Apply `threshold` to the `similarities` (3, N) of `sample_evaluation_pairs`."""
        rates = (similarities > threshold).mean(axis=1).tolist()
        true_positive_rate, false_positive_rate, hard_false_positive_rate = rates
        return cls(
            overall=(true_positive_rate + 1 - false_positive_rate) / 2,
            hard=(true_positive_rate + 1 - hard_false_positive_rate) / 2,
        )


def sample_evaluation_pairs(stamps_ns: np.ndarray, pair_count: int = 1000) -> np.ndarray:
    """Return seeded indices (3, `pair_count`, 2) of positives, negatives and hard negatives."""
    rng = np.random.default_rng(0)
    samplers = (
        PairSampler(stamps_ns, 1, MAX_POSITIVE_GAP_NS),
        PairSampler(stamps_ns, MAX_POSITIVE_GAP_NS),
        PairSampler(stamps_ns, MAX_POSITIVE_GAP_NS, MAX_HARD_NEGATIVE_GAP_NS),
    )
    return np.stack([sampler.sample_pairs(rng, pair_count) for sampler in samplers])
