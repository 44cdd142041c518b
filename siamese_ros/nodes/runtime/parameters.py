"""ROS parameters generated from a `Settings` class."""

from dataclasses import fields
from typing import TypeVar

from rcl_interfaces.msg import ParameterDescriptor
from rclpy.node import Node

from siamese_ros.errors import InputError
from siamese_ros.nodes.settings import split_list
from siamese_ros.settings import Settings

S = TypeVar("S", bound=Settings)


def _parse_string_list(name: str, value: object) -> tuple[str, ...]:
    if isinstance(value, str):
        return split_list(value)
    if isinstance(value, list) and all(isinstance(entry, str) for entry in value):
        return tuple(value)
    raise InputError(f"{name} is {value!r}; expected a list of names")


def declare_settings(node: Node, settings_type: type[S]) -> S:
    """Declare the fields of `settings_type` as read-only parameters and return validated values."""
    values = {}
    for field in fields(settings_type):
        descriptor = ParameterDescriptor(
            description=field.metadata["description"],
            additional_constraints=", ".join(field.metadata["choices"]),
            read_only=True,
            dynamic_typing=True,  # accepts the integer in `rate:=2` as 2.0
        )
        is_list = field.default == ()  # ROS cannot infer the type of an empty list
        value = node.declare_parameter(
            field.name, "" if is_list else field.default, descriptor
        ).value
        if is_list:
            values[field.name] = _parse_string_list(field.name, value)
            continue
        if field.type is float and type(value) is int:
            value = float(value)
        if type(value) is not field.type:
            raise InputError(
                f"{field.name} is {value!r}; expected a {type(field.default).__name__}"
            )
        values[field.name] = value
    return settings_type(**values)
