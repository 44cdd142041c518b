"""Launch the fusion node, and the matcher on its output."""

from launch import LaunchDescription

from siamese_ros.io.messages import is_rectified
from siamese_ros.nodes import launching

ARGUMENTS = {
    **launching.FUSION_ARGUMENTS,
    "fusion_params_file": ("", "Fusion parameter file. Defaults to config/fusion.yaml"),
    **launching.MATCHER_ARGUMENTS,
    **launching.COMMON_ARGUMENTS,
}


def _create_actions(values: launching.ArgumentValues) -> list:
    # The fused topic is never compressed, and its name does not indicate rectification.
    matcher_values = values | {
        "image": "fused/image",
        "camera_info": "",
        "compressed": "false",
        "image_kind": "rectified" if is_rectified(values["near"]) else "",
    }
    return [
        launching.create_fusion_node(values, values["fusion_params_file"]),
        launching.create_matcher_node(matcher_values),
    ]


def generate_launch_description() -> LaunchDescription:
    return launching.create_description(ARGUMENTS, _create_actions)
