"""Launch the player and the matcher on a recording, and shut down when playback ends."""

from launch import LaunchDescription

from siamese_ros.nodes import launching

ARGUMENTS = {
    "source": ("", "Path of a bag, a video or an image directory"),
    "topic": ("", "Image topic to play, if the bag has several"),
    "depth_topic": ("", "Depth topic in a bag. Defaults to the aligned one; none disables depth"),
    "right_topic": ("", "Right image topic in a bag. Detected by default; none disables stereo"),
    "depth_unit_m": ("", "Metres per unit of 16-bit depth. Defaults to the recording's value"),
    "rate": ("1.0", "Playback rate relative to the recording. 0 is the nodes' maximum rate"),
    "loop": ("false", "Restart playback after the last frame"),
    "clock": ("true", "Publish /clock"),
    **launching.MATCHER_ARGUMENTS,
    **launching.COMMON_ARGUMENTS,
    "reliability": ("reliable", "reliable drops no frame. best_effort behaves as a live camera"),
    "use_sim_time": ("true", "Use the time on /clock"),
}


def _create_actions(values: launching.ArgumentValues) -> list:
    lossless = values["reliability"] == "reliable"
    string_names = ("source", "topic", "depth_topic", "right_topic")
    yaml_names = ("depth_unit_m", "rate", "loop", "clock")
    player_parameters = launching.get_overrides(values, string_names, yaml_names)
    player_parameters |= {"grey": True, "paced": lossless}
    return [
        launching.create_matcher_node(values, required=True),
        launching.create_node(
            "player", values, [player_parameters], {"depth": values["depth"]}, required=True
        ),
    ]


def generate_launch_description() -> LaunchDescription:
    return launching.create_description(ARGUMENTS, _create_actions)
