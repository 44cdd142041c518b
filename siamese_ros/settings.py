"""Declaration and validation of settings, as frozen dataclasses.

ROS parameters, command-line options and `docs/parameters.md` are all generated from these fields.
"""

from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from siamese_ros.errors import InputError

T = TypeVar("T")


def declare_setting(
    default: T,
    description: str,
    *,
    choices: tuple[str, ...] = (),
    bounds: tuple[T, T] | None = None,
) -> T:
    """Return a dataclass field for a `Settings` class. `bounds` are inclusive."""
    metadata = {"description": description, "choices": choices, "bounds": bounds}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Settings:
    """Base class that validates every field against its `choices` and `bounds`."""

    def __post_init__(self) -> None:
        for declaration in fields(self):
            name = declaration.name
            value: Any = getattr(self, name)
            choices, bounds = declaration.metadata["choices"], declaration.metadata["bounds"]
            if choices and value not in choices:
                raise InputError(f"{name} is {value!r}; expected {' or '.join(choices)}")
            if bounds and not bounds[0] <= value <= bounds[1]:
                raise InputError(f"{name} is {value}; expected {bounds[0]} to {bounds[1]}")
