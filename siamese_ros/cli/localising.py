"""Odometry support of `siamese-ros loops`."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

from siamese_ros.cli.running import track_progress
from siamese_ros.errors import InputError
from siamese_ros.evaluation.localisation_replay import ReplayTrajectories, replay_with_odometry
from siamese_ros.evaluation.odometry import RecordedOdometry, read_odometry
from siamese_ros.evaluation.replay import ReplayLog
from siamese_ros.io.frames import Frame, Source, UnreadableFrame
from siamese_ros.localisation import Localiser
from siamese_ros.localisation.transform_buffer import ArcTimeline
from siamese_ros.matching import Result


def load_odometry(sources: list[Source], paths: list[Path], topic: str) -> list[RecordedOdometry]:
    """Return one `RecordedOdometry` per source, from the TUM files `paths` or from `topic`."""
    if paths and topic:
        raise InputError("--odometry and --odometry-topic are mutually exclusive")
    if len(paths) not in (0, 1, len(sources)):
        raise InputError(
            f"received {len(paths)} --odometry files for {len(sources)} sources; "
            "expected one in total, or one per source"
        )
    named_poses: list[tuple[str, ArcTimeline | None]]
    named_poses = [(str(path), read_odometry(path)) for path in paths] or [(topic, None)]
    pairs = zip(sources, itertools.cycle(named_poses))
    return [RecordedOdometry(source, name, poses) for source, (name, poses) in pairs]


def localise_sources(
    localiser: Localiser,
    sources: list[Source],
    source_odometry: list[RecordedOdometry],
    on_result: Callable[[Frame, Result], None],
) -> tuple[ReplayLog, ReplayTrajectories]:
    """Replay `sources` in order through `localiser`, with one `source_odometry` per source."""
    odometry = source_odometry[0]

    def read_frames() -> Iterator[Frame | UnreadableFrame]:
        nonlocal odometry
        for source, odometry in zip(sources, source_odometry, strict=True):
            yield from source.read_frames(grey=True)
            if odometry.last_error and not odometry.reading_count:
                raise InputError(odometry.last_error)

    frames = track_progress(read_frames(), sum(map(len, sources)))
    return replay_with_odometry(
        localiser, frames, lambda _, frame: odometry.get_reading(frame), on_result
    )
