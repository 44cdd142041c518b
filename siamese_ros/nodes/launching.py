"""Arguments and helper functions shared by the launch files."""

from collections.abc import Callable
from pathlib import Path

from ament_index_python.packages import get_package_share_directory
from launch import LaunchContext, LaunchDescription
from launch.actions import DeclareLaunchArgument, EmitEvent, OpaqueFunction
from launch.events import Shutdown
from launch.substitutions import TextSubstitution
from launch_ros.actions import Node
from launch_ros.parameter_descriptions import ParameterValue

from siamese_ros.io.messages import get_camera_info_topic
from siamese_ros.nodes.settings import split_list

ArgumentSpecs = dict[str, tuple[str, str]]  # (default, description) by argument name
ArgumentValues = dict[str, str]
Remappings = dict[str, str]

FILE_DEFAULT_HELP = "Defaults to the parameter file's value"
_INFO_DEFAULT_HELP = "Defaults to camera_info in the image's namespace"
_TOPIC_BY_ARGUMENT = {
    "image": "image",
    "camera_info": "camera_info",
    "depth": "depth",
    "right": "right/image",
    "right_camera_info": "right/camera_info",
}
COMMON_ARGUMENTS: ArgumentSpecs = {
    "namespace": ("", "Namespace of the nodes and their topics"),
    "backend": ("", f"auto, tensorrt or onnxruntime. {FILE_DEFAULT_HELP}"),
    "reliability": ("", f"auto, reliable or best_effort. {FILE_DEFAULT_HELP}"),
    "compressed": ("", f"true subscribes to <image>/compressed. {FILE_DEFAULT_HELP}"),
    "use_sim_time": ("false", "Use the time on /clock"),
}
FUSION_ARGUMENTS: ArgumentSpecs = {
    "near": ("near/image", "Image topic of the near-focused camera, which sets the output frame"),
    "far": ("far/image", "Image topic of the far-focused camera"),
    "camera_info": ("", f"Calibration topic of the near camera. {_INFO_DEFAULT_HELP}"),
    "far_camera_info": ("", f"Calibration topic of the far camera. {_INFO_DEFAULT_HELP}"),
}
CAMERA_ARGUMENTS: ArgumentSpecs = {
    "image": ("image", "Image topic, or a comma-separated list with one topic per camera"),
    "camera_info": ("", f"Calibration topic per camera. {_INFO_DEFAULT_HELP}"),
    "right": ("", "Right image topic per stereo camera. Defaults to right/image"),
    "right_camera_info": ("", f"Calibration topic per right camera. {_INFO_DEFAULT_HELP}"),
    "cameras": ("", "Comma-separated camera names, which prefix the per-camera topics"),
}
MATCHER_ARGUMENTS: ArgumentSpecs = {
    "params_file": ("", "Parameter file. Defaults to the node's file in config/"),
    "map_path": ("", "Map file, which is loaded if it exists and then extended"),
    "depth": ("depth", "Depth topic per camera, aligned with its image"),
}


def create_description(
    arguments: ArgumentSpecs, create_actions: Callable[[ArgumentValues], list]
) -> LaunchDescription:
    """Declare `arguments`, and pass their values to `create_actions` at launch time."""

    def resolve_actions(context: LaunchContext) -> list:
        return create_actions({name: context.launch_configurations[name] for name in arguments})

    declarations = [
        DeclareLaunchArgument(name, default_value=default, description=description)
        for name, (default, description) in arguments.items()
    ]
    return LaunchDescription([*declarations, OpaqueFunction(function=resolve_actions)])


def create_node(
    executable: str,
    values: ArgumentValues,
    parameters: list,
    remappings: Remappings,
    required: bool = False,
) -> Node:
    """Create the action for `executable`. If `required`, its exit shuts the launch down."""
    on_exit = [EmitEvent(event=Shutdown(reason=f"the {executable} exited"))] if required else None
    return Node(
        package="siamese_ros",
        executable=executable,
        name=executable,
        namespace=values["namespace"],
        parameters=parameters,
        remappings=list(remappings.items()),
        output="screen",
        on_exit=on_exit,
    )


def get_overrides(
    values: ArgumentValues, string_names: tuple[str, ...] = (), yaml_names: tuple[str, ...] = ()
) -> dict:
    """Return non-empty arguments as parameters: `string_names` verbatim, `yaml_names` as YAML."""
    strings = {
        name: ParameterValue(values[name], value_type=str) for name in string_names if values[name]
    }
    parsed = {name: TextSubstitution(text=values[name]) for name in yaml_names if values[name]}
    return strings | parsed


def get_config_path(name: str) -> Path:
    """Return the installed path of `config/<name>`."""
    return Path(get_package_share_directory("siamese_ros"), "config", name)


def _get_common_parameters(executable: str, params_file: str, values: ArgumentValues) -> list:
    """Return the parameter file's path, followed by the common arguments that override it."""
    path = Path(params_file or get_config_path(f"{executable}.yaml")).expanduser()
    if not path.is_file():  # launch would only warn, and run with the defaults
        raise FileNotFoundError(f"the parameter file {path} does not exist")
    return [
        str(path),
        get_overrides(values, ("backend", "reliability"), ("compressed", "use_sim_time")),
    ]


def _resolve_camera_topics(values: ArgumentValues) -> tuple[tuple[str, ...], Remappings]:
    """Return the camera names and remappings. Multiple unnamed cameras become `camera_<index>`."""
    requested = {key: split_list(values.get(key, "")) for key in _TOPIC_BY_ARGUMENT}
    requested |= {key: () for key in ("image", "depth") if requested[key] == (key,)}  # defaults
    names, image_count = split_list(values.get("cameras", "")), len(requested["image"])
    if not names and image_count > 1:
        names = tuple(f"camera_{index}" for index in range(image_count))
    prefixes = [f"{name}/" for name in names] or [""]
    remappings: Remappings = {}
    for key, topics in requested.items():
        if len(topics) not in (0, len(prefixes)):
            raise ValueError(
                f"{key} lists {len(topics)} topics; expected {len(prefixes)}, one per camera"
            )
        for prefix, topic in zip(prefixes, topics, strict=False):
            if topic:
                remappings[prefix + _TOPIC_BY_ARGUMENT[key]] = topic
    for prefix in (*prefixes, *(f"{prefix}right/" for prefix in prefixes)):
        image_topic = remappings.get(f"{prefix}image", f"{prefix}image")
        remappings.setdefault(f"{prefix}camera_info", get_camera_info_topic(image_topic))
    return names, remappings


def create_matcher_node(
    values: ArgumentValues,
    executable: str = "matcher",
    extra_parameters: dict | None = None,
    extra_remappings: Remappings | None = None,
    required: bool = False,
) -> Node:
    """Create the action for the matcher, or for an `executable` that extends its interface."""
    names, remappings = _resolve_camera_topics(values)
    resolved = {"image_kind": ""} | values | {"cameras": ",".join(names)}
    overrides = get_overrides(resolved, ("map_path", "image_kind", "cameras"))
    parameters = _get_common_parameters(executable, values["params_file"], values)
    parameters.append(overrides | (extra_parameters or {}))
    remappings |= extra_remappings or {}
    return create_node(executable, values, parameters, remappings, required)


def create_fusion_node(values: ArgumentValues, params_file: str) -> Node:
    """Create the action for the fusion node, remapped to the `near` and `far` arguments."""
    remappings = {
        "near/image": values["near"],
        "far/image": values["far"],
        "near/camera_info": values["camera_info"] or get_camera_info_topic(values["near"]),
        "far/camera_info": values["far_camera_info"] or get_camera_info_topic(values["far"]),
    }
    parameters = _get_common_parameters("fusion", params_file, values)
    return create_node("fusion", values, parameters, remappings)
