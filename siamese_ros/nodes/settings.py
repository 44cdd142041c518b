"""Parameters that apply only to the nodes, not to the library."""

import re
from dataclasses import dataclass

from siamese_ros.errors import InputError
from siamese_ros.settings import Settings, declare_setting

_TOPIC_PREFIX = re.compile(r"(/?[A-Za-z_]\w*)(/[A-Za-z_]\w*)*", re.ASCII)


def split_list(text: str) -> tuple[str, ...]:
    """Split a command-line list of the form `a,b` or `[a, b]`. An entry may be empty."""
    entries = tuple(entry.strip(" '\"") for entry in text.strip(" []").split(","))
    return entries if any(entries) else ()


@dataclass(frozen=True)
class InputSettings(Settings):
    """The transport and QoS of a node's image subscriptions."""

    compressed: bool = declare_setting(
        False,
        "Subscribe to `<image>/compressed` or a video transport, even if the raw topic exists.",
    )
    reliability: str = declare_setting(
        "auto",
        "`auto` matches the publisher's QoS and, like `best_effort`, skips to the newest frame "
        "under overload. `reliable` queues every frame, up to 2 GiB.",
        choices=("auto", "reliable", "best_effort"),
    )


@dataclass(frozen=True)
class CameraSettings(Settings):
    """The matcher's camera names, and the interpretation of their `camera_info`."""

    cameras: tuple[str, ...] = declare_setting(
        (),
        "Names of up to eight cameras that share the map, such as `[front, rear]`. A camera's "
        "name prefixes its topics. Empty selects a single camera, on `image`.",
    )
    image_kind: str = declare_setting(
        "auto",
        "`raw` images use K and D of `camera_info`, and `rectified` images use P. "
        "`auto` selects `rectified` if the topic name contains `rect`.",
        choices=("auto", "raw", "rectified"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        are_valid = all(_TOPIC_PREFIX.fullmatch(name) for name in self.cameras)
        if not are_valid or len(set(self.cameras)) < len(self.cameras):
            raise InputError(
                f"cameras is {list(self.cameras)}; "
                "expected unique names that are valid topic prefixes"
            )


@dataclass(frozen=True)
class LocaliserSettings(Settings):
    """The localiser's coordinate frames and transform output."""

    map_frame: str = declare_setting("map", "Frame of the corrected poses.")
    odom_frame: str = declare_setting(
        "odom", "Fixed frame of the odometry, and child of `map_frame`."
    )
    base_frame: str = declare_setting("base_link", "Body frame, with x forward and z up.")
    publish_tf: bool = declare_setting(
        True,
        "Publish `map → odom`. Disable it if AMCL or a SLAM system publishes that transform: "
        "`initialpose` is then published once, after relocalisation in a saved map.",
    )
    transform_tolerance: float = declare_setting(
        0.2, "Seconds by which the transform is post-dated, as in AMCL.", bounds=(0, 10)
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        frame_ids = [self.map_frame, self.odom_frame, self.base_frame]
        tf_frame_ids = frame_ids if self.publish_tf else frame_ids[1:]
        has_duplicates = len(set(tf_frame_ids)) < len(tf_frame_ids)
        if has_duplicates or any(not name or name.startswith("/") for name in frame_ids):
            raise InputError(
                f"map_frame, odom_frame and base_frame are {frame_ids}; "
                "expected unique names, non-empty and without a leading slash"
            )


@dataclass(frozen=True)
class PlayerSettings(Settings):
    """The player's source, playback rate and output topics."""

    source: str = declare_setting("", "Path of a bag, a video or an image directory.")
    topic: str = declare_setting("", "Image topic to play, if the bag has several.")
    depth_topic: str = declare_setting(
        "", "Depth topic in a bag. Empty selects the aligned topic, and `none` disables depth."
    )
    right_topic: str = declare_setting(
        "", "Right image topic in a bag. Empty detects a stereo pair, and `none` disables stereo."
    )
    depth_unit_m: float = declare_setting(
        0.0,
        "Metres per unit of the recording's 16-bit depth. 0 uses the unit that the recording "
        "declares, or else publishes the depth unscaled.",
        bounds=(0, 1),
    )
    rate: float = declare_setting(
        1.0, "Playback rate relative to the recording. 0 is unlimited.", bounds=(0, 1000)
    )
    loop: bool = declare_setting(False, "Restart playback after the last frame.")
    clock: bool = declare_setting(False, "Publish the stamp of every frame on `/clock`.")
    grey: bool = declare_setting(
        False, "Publish greyscale images, which are sufficient for the matcher."
    )
    reliability: str = declare_setting(
        "reliable", "QoS reliability of the image topic.", choices=("reliable", "best_effort")
    )
    paced: bool = declare_setting(
        False,
        "Publish at most four frames ahead of the matcher's `similarity` messages, and wait for "
        "the last one before exiting.",
    )
