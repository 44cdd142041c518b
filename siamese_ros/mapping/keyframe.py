"""The metadata of a keyframe."""

from dataclasses import dataclass, field

from siamese_ros.geometry.camera import Camera

# The sequence indices skipped between sessions, so that no hypothesis spans two sessions.
SESSION_INDEX_GAP = 16


@dataclass(frozen=True)
class Keyframe:
    """An image in the map. `run` is its session id, and `frame` its zero-based index in it.

    `place` is the sequence index, which increments with each viewpoint change along the trajectory.
    A keyframe created during a revisit takes the index of its match once the match is accepted.
    """

    id: int
    run: int
    frame: int
    stamp_ns: int
    frame_id: str
    place: int
    camera: Camera | None = field(repr=False)
