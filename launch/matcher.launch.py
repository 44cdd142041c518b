"""Launch the matcher for one camera, or for several that share a map."""

from launch import LaunchDescription

from siamese_ros.nodes import launching

ARGUMENTS = {
    **launching.CAMERA_ARGUMENTS,
    **launching.MATCHER_ARGUMENTS,
    **launching.COMMON_ARGUMENTS,
}


def generate_launch_description() -> LaunchDescription:
    return launching.create_description(
        ARGUMENTS, lambda values: [launching.create_matcher_node(values)]
    )
