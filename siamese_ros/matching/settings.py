"""The matcher's user settings."""

from dataclasses import dataclass

from siamese_ros.errors import InputError
from siamese_ros.inference import InferenceSettings
from siamese_ros.settings import declare_setting


@dataclass(frozen=True)
class MatcherSettings(InferenceSettings):
    """The settings. Loop detection has no configurable thresholds: its defaults fit all cameras."""

    keyframes: str = declare_setting(
        "auto",
        "`auto` inserts a keyframe at each new viewpoint. "
        "`every_frame` is for a SLAM system that publishes only its keyframes.",
        choices=("auto", "every_frame"),
    )
    mask: str = declare_setting(
        "",
        "Path of an image that is black where the robot occludes the scene. "
        "Cameras that need different masks take `FRAME_ID=PATH,FRAME_ID=PATH`.",
    )
    depth_unit_m: float = declare_setting(
        0.001,
        "Metres per unit of a 16-bit depth image. TUM uses 0.0002.",
        bounds=(1e-6, 1.0),
    )
    map_path: str = declare_setting(
        "", "Map file, loaded if it exists and then extended. Empty means a temporary map."
    )
    read_only: bool = declare_setting(False, "Localise in the map file without modifying it.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.read_only and not self.map_path:
            raise InputError("read_only needs a map to localise in, but map_path is empty")
