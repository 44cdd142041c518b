"""Launch the localiser, which estimates `map → odom` from cameras and odometry."""

from launch import LaunchDescription
from launch_ros.actions import Node

from siamese_ros.nodes import launching

_FRAME_ARGUMENTS = ("map_frame", "odom_frame", "base_frame")
ARGUMENTS = {
    **launching.CAMERA_ARGUMENTS,
    "odom": ("odom", "Odometry topic. /tf is used until its first message"),
    "tf": ("/tf", "Transform topic. Static transforms use this name with the suffix _static"),
    **dict.fromkeys(_FRAME_ARGUMENTS, ("", f"Frame id. {launching.FILE_DEFAULT_HELP}")),
    "publish_tf": ("", f"false publishes initialpose instead of TF. {launching.FILE_DEFAULT_HELP}"),
    "read_only": ("", f"true localises without modifying the map. {launching.FILE_DEFAULT_HELP}"),
    "rviz": ("false", "Also start RViz, with config/localise.rviz"),
    **launching.MATCHER_ARGUMENTS,
    **launching.COMMON_ARGUMENTS,
}


def _create_actions(values: launching.ArgumentValues) -> list:
    parameters = launching.get_overrides(values, _FRAME_ARGUMENTS, ("publish_tf", "read_only"))
    tf_remappings = {"/tf": values["tf"], "/tf_static": f"{values['tf']}_static"}
    remappings = tf_remappings | {"odom": values["odom"]}
    localiser = launching.create_matcher_node(
        values, "localiser", parameters, remappings, required=True
    )
    if values["rviz"].lower() != "true":
        return [localiser]
    fixed_frame = ["-f", values["map_frame"]] if values["map_frame"] else []
    rviz = Node(
        package="rviz2",
        executable="rviz2",
        namespace=values["namespace"],
        arguments=["-d", str(launching.get_config_path("localise.rviz")), *fixed_frame],
        parameters=[launching.get_overrides(values, yaml_names=("use_sim_time",))],
        remappings=list(tf_remappings.items()),
    )
    return [rviz, localiser]  # RViz first: if it is missing, launch orphans the started nodes


def generate_launch_description() -> LaunchDescription:
    return launching.create_description(ARGUMENTS, _create_actions)
