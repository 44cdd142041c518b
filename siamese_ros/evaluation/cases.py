"""The sequences, with ground truth, on which the loop classifier is trained and evaluated."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from siamese_ros.arrays import convert_to_grey
from siamese_ros.evaluation import hard_negatives
from siamese_ros.evaluation.datasets import get_data_path
from siamese_ros.evaluation.ground_truth import (
    GroundTruth,
    MatchLabel,
    MatchListGroundTruth,
    PoseGroundTruth,
    ScoringThresholds,
    TraversalPairGroundTruth,
)
from siamese_ros.io.frames import Frame
from siamese_ros.io.images.decoding import read_image
from siamese_ros.io.sources import open_source
from siamese_ros.io.trajectories import read_matches, read_poses
from siamese_ros.simulation import conditions
from siamese_ros.simulation.sequences import SEQUENCE_FACTORIES

DAY_LEFT = "gardens_point/day_left"
DAY_RIGHT = "gardens_point/day_right"
NIGHT_RIGHT = "gardens_point/night_right"
ROOM_THRESHOLDS = ScoringThresholds(revisit_m=1, right_m=2.5, neutral_m=5, left_m=1.5)
_THRESHOLDS_BY_DATASET = {
    "kitti_00": ScoringThresholds(),
    "euroc_v101": ROOM_THRESHOLDS,
    "hololens_office": ROOM_THRESHOLDS,
    "garage_laps": ScoringThresholds(revisit_m=2, right_m=7, neutral_m=15, left_m=15),
    "courthouse": ScoringThresholds(revisit_m=3, right_m=10, neutral_m=20, left_m=20),
    "alberta": ScoringThresholds(revisit_m=6, right_m=10, neutral_m=25, left_m=25),
}
_LOOP_FREE_SEQUENCES = (
    *("kitti_01", "kitti_04", "kitti_06", "kitti_09", "kitti_raw_0005", "kitti_raw_street"),
    *("kitti_raw_traffic", "camvid_city", "udacity_highway"),
)
# The limit on negative training samples from a case whose distractor is visible only briefly.
_MAX_TRANSIENT_NEGATIVES = 10

LabelledSequence = tuple[list[Frame], GroundTruth]
Augmentation = Callable[..., Iterable[Frame]]


@dataclass(frozen=True)
class Case:
    """A lazily loaded sequence. Cross-validation holds out all cases of one `camera` together.

    Negative training samples are taken from frame `negatives_start_index` onwards, because earlier
    frames duplicate another case. Only the `max_negative_count` hardest are kept.
    """

    name: str
    camera: str
    load: Callable[[], LabelledSequence]
    negatives_start_index: int = 0
    max_negative_count: int | None = None

    @property
    def kind(self) -> str:
        """The prefix of `name` that is common to cases that differ only by seed."""
        return self.name.split(":")[0]


class LoopFreeGroundTruth:
    """Ground truth of a sequence without revisits."""

    def __init__(self) -> None:
        self.revisits: set[int] = set()

    def classify_match(self, query_index: int, match_index: int) -> MatchLabel:
        return MatchLabel.FALSE_POSITIVE


class SceneChangeGroundTruth:
    """Ground truth of a sequence that enters a different scene at frame `change_index`.

    Matches between two frames of the new scene are ignored.
    """

    def __init__(self, original: GroundTruth, change_index: int) -> None:
        self._original, self._change_index = original, change_index
        self.revisits = {index for index in original.revisits if index < change_index}

    def classify_match(self, query_index: int, match_index: int) -> MatchLabel:
        if query_index < self._change_index:
            return self._original.classify_match(query_index, match_index)
        return MatchLabel.FALSE_POSITIVE if match_index < self._change_index else MatchLabel.IGNORED


def load_frames(*names: str) -> list[Frame]:
    """Return the readable frames of the sequences `names`, concatenated and in grey."""
    sources = (open_source(get_data_path("sequences", name), right_topic="") for name in names)
    return [
        frame
        for source in sources
        for frame in source.read_frames(grey=True)
        if isinstance(frame, Frame)
    ]


def load_true_poses(name: str) -> np.ndarray:
    """Return the ground-truth camera poses (N, 3, 4) of sequence `name`."""
    return read_poses(get_data_path("sequences", name, "poses.txt")).values


def load_interleaved_sequence(name: str) -> tuple[list[Frame], np.ndarray]:
    """Return frames 0, 4, 8, ... and then 2, 6, 10, ..., with poses: a short-baseline revisit."""
    sequence = load_frames(name)
    order = [*range(0, len(sequence), 4), *range(2, len(sequence), 4)]
    reordered = [
        replace(sequence[source_index], stamp_ns=sequence[index].stamp_ns)
        for index, source_index in enumerate(order)
    ]
    return reordered, load_true_poses(name)[order]


def _get_camera_name(sequence_name: str) -> str:
    return sequence_name.split("_")[0].split("/")[0]


def _format_title(names: Iterable[str]) -> str:
    return " then ".join(names).replace("gardens_point/", "")


def _load_recording(*names: str) -> LabelledSequence:
    sequence, dataset = load_frames(*names), names[0].split("/")[0]
    if dataset in _THRESHOLDS_BY_DATASET:
        return sequence, PoseGroundTruth(load_true_poses(dataset), _THRESHOLDS_BY_DATASET[dataset])
    if len(names) == 2:
        return sequence, TraversalPairGroundTruth(len(sequence) // 2, len(sequence) // 2)
    match_list_path = get_data_path("sequences", dataset, "ground_truth.csv")
    if match_list_path.exists():
        return sequence, MatchListGroundTruth(read_matches(match_list_path), len(sequence))
    return sequence, LoopFreeGroundTruth()


def _make_case(*names: str) -> Case:
    return Case(_format_title(names), _get_camera_name(names[0]), partial(_load_recording, *names))


RECORDINGS = [
    _make_case("kitti_00"),
    _make_case("rtabmap_samples"),
    _make_case(DAY_LEFT, DAY_RIGHT),
    _make_case(DAY_RIGHT, NIGHT_RIGHT),
    _make_case(DAY_LEFT, NIGHT_RIGHT),
    _make_case("euroc_v101"),
    _make_case("hololens_office"),
    _make_case("garage_laps"),
    _make_case("courthouse"),
    _make_case("lip6_outdoor"),
    _make_case("alberta/day", "alberta/evening"),
    _make_case("stromovka/autumn", "stromovka/winter"),
]


def _load_transformed(
    transform: Callable[[np.ndarray], np.ndarray], start_index: int, *names: str
) -> LabelledSequence:
    sequence, ground_truth = _load_recording(*names)
    transformed = [replace(frame, image=transform(frame.image)) for frame in sequence[start_index:]]
    return sequence[:start_index] + transformed, ground_truth


HARD_POSITIVES = [
    Case(
        "day_left then day_right, rolled 30°",
        "gardens",
        partial(
            _load_transformed, partial(conditions.apply_roll, degrees=30), 100, DAY_LEFT, DAY_RIGHT
        ),
    ),
    Case(
        "rtabmap_samples with projected dots",
        "rtabmap",
        partial(_load_transformed, conditions.add_projector_pattern, 0, "rtabmap_samples"),
    ),
]


def _load_mirrored(start_index: int, *names: str) -> LabelledSequence:
    sequence, ground_truth = _load_recording(*names)
    combined = [*sequence[:start_index], *hard_negatives.mirror_frames(sequence[start_index:])]
    return combined, SceneChangeGroundTruth(ground_truth, start_index)


def _load_augmented(name: str, augment: Augmentation, *arguments: object) -> LabelledSequence:
    return list(augment(load_frames(name), *arguments)), LoopFreeGroundTruth()


def _load_with_photo(name: str, augment: Augmentation, photo_id: int) -> LabelledSequence:
    photo = read_image(get_data_path("photos", "ecssd", "images", f"{photo_id:04d}.jpg"), grey=True)
    return _load_augmented(name, augment, photo)


def _read_masked_photo(photo_id: int) -> tuple[np.ndarray, np.ndarray]:
    directories = (get_data_path("photos", "ecssd", name) for name in ("images", "masks"))
    photo, mask = (
        read_image(next(directory.glob(f"{photo_id:04d}.*")), grey=True)
        for directory in directories
    )
    return photo, (mask > 127).astype(np.uint8)


def _load_with_object(
    name: str, augment: Augmentation, photo_id: int, *arguments: float
) -> LabelledSequence:
    return _load_augmented(name, augment, *_read_masked_photo(photo_id), *arguments)


def _load_mirrored_with_payload(photo_id: int, start_index: int) -> LabelledSequence:
    sequence, ground_truth = _load_mirrored(start_index, DAY_LEFT, DAY_RIGHT)
    return list(hard_negatives.add_payload(sequence, *_read_masked_photo(photo_id))), ground_truth


def _make_augmented_case(
    name: str,
    kind: str,
    load: Callable[..., LabelledSequence],
    augment: Augmentation,
    *arguments: object,
) -> Case:
    return Case(
        name=" ".join([f"{kind}: {_format_title([name])}", *map(str, arguments)]),
        camera=_get_camera_name(name),
        load=partial(load, name, augment, *arguments),
        max_negative_count=None if kind == "a load" else _MAX_TRANSIENT_NEGATIVES,
    )


def generate_negative_cases(seed: int = 0) -> Iterator[Case]:
    """Yield loop-free recordings, and recordings augmented to induce false loop closures.

    `seed` selects the inserted photos and the frame indices at which mirroring starts.
    """
    rng = np.random.default_rng(seed)
    for case in map(_make_case, _LOOP_FREE_SEQUENCES):
        yield replace(case, name=f"no loop: {case.name}")

    mirror_starts: list[tuple[tuple[str, ...], int]]
    mirror_starts = [(("rtabmap_samples",), index + seed % 5) for index in range(40, 80, 5)]
    for traversals in ((DAY_LEFT, DAY_RIGHT), (DAY_LEFT, NIGHT_RIGHT), (DAY_RIGHT, NIGHT_RIGHT)):
        mirror_starts += [(traversals, 100), (traversals, int(rng.integers(130, 180)))]
    mirror_starts += [(("alberta/day", "alberta/evening"), int(rng.integers(360, 560)))]
    mirror_starts += [(("stromovka/autumn", "stromovka/winter"), int(rng.integers(130, 180)))]
    for names, start_index in mirror_starts:
        camera = _get_camera_name(names[0])
        yield Case(
            name=f"mirrored {camera}: {_format_title(names)} from {start_index}",
            camera=camera,
            load=partial(_load_mirrored, start_index, *names),
            negatives_start_index=start_index,
        )

    photo_ids = iter(rng.permutation(np.arange(1, 1001)).tolist())
    augment: Augmentation = hard_negatives.add_repeated_object
    for object_fraction in (0.3, 0.4, 0.5, 0.6) * 3:
        arguments = next(photo_ids), object_fraction
        yield _make_augmented_case(
            DAY_LEFT, "an object twice", _load_with_object, augment, *arguments
        )
    photo_augmentations: list[tuple[str, Callable[..., LabelledSequence], Augmentation]] = [
        ("a poster", _load_with_photo, hard_negatives.add_poster),
        ("a picture twice", _load_with_photo, hard_negatives.add_repeated_image),
        ("a load", _load_with_object, hard_negatives.add_payload),
    ]
    for name in (DAY_LEFT, NIGHT_RIGHT, "kitti_04"):
        for kind, load, augment in photo_augmentations:
            yield _make_augmented_case(name, kind, load, augment, next(photo_ids))
    for start_index in (150, 175):
        load = partial(_load_mirrored_with_payload, next(photo_ids), start_index)
        yield Case(f"a load and a fork: from {start_index}", "gardens", load)
    yield _make_augmented_case(
        "kitti_09", "a test card", _load_augmented, hard_negatives.add_test_pattern
    )
    for interval in (1, 2, 5):
        yield _make_augmented_case(
            DAY_LEFT, "a stale frame", _load_augmented, hard_negatives.add_stale_frames, interval
        )


def _render_sequence(name: str, seed: int) -> LabelledSequence:
    synthetic = SEQUENCE_FACTORIES[name](seed)
    sequence = [
        Frame(convert_to_grey(frame.image), frame.stamp_ns, synthetic.camera) for frame in synthetic
    ]
    thresholds = ROOM_THRESHOLDS if name == "room" else None
    return sequence, PoseGroundTruth(synthetic.poses[:, :3], thresholds)


def generate_synthetic_cases(seed: int = 0) -> Iterator[Case]:
    """Yield one case per synthetic sequence, in the world generated from `seed`."""
    for name in SEQUENCE_FACTORIES:
        yield Case(
            name=f"rendered {name}: {seed}",
            camera="rendered",
            load=partial(_render_sequence, name, seed),
            max_negative_count=_MAX_TRANSIENT_NEGATIVES if name in ("van", "lorries") else None,
        )
