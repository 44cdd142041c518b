"""Launch the fusion node for a near-focused and a far-focused camera."""

from launch import LaunchDescription

from siamese_ros.nodes import launching

ARGUMENTS = {
    **launching.FUSION_ARGUMENTS,
    "params_file": ("", "Parameter file. Defaults to config/fusion.yaml"),
    **launching.COMMON_ARGUMENTS,
}


def generate_launch_description() -> LaunchDescription:
    return launching.create_description(
        ARGUMENTS, lambda values: [launching.create_fusion_node(values, values["params_file"])]
    )
