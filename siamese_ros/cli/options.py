"""Command-line options generated from `Settings` classes."""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Annotated, Any

import typer

from siamese_ros.arrays import check_size
from siamese_ros.errors import InputError

_FLAG_OVERRIDES = {"map_path": "--map"}


def add_settings_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace every `Settings` parameter of `command` with one option per field.

    The parameter's name, without a `_settings` suffix, is the title of the options' help panel.
    """
    parameters = inspect.signature(command).parameters
    settings_classes: dict[str, Any] = {
        name: parameter.annotation
        for name, parameter in parameters.items()
        if is_dataclass(parameter.annotation)
    }
    options = [
        inspect.Parameter(
            field.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=field.default,
            annotation=Annotated[field.type, _make_option(field, name)],
        )
        for name, settings_class in settings_classes.items()
        for field in fields(settings_class)
    ]

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        for name, settings_class in settings_classes.items():
            values = {field.name: arguments.pop(field.name) for field in fields(settings_class)}
            arguments[name] = settings_class(**values)
        command(**arguments)

    expanded = [parameter for name, parameter in parameters.items() if name not in settings_classes]
    expanded += options
    run_command.__signature__ = inspect.Signature(expanded)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in expanded}
    return run_command


def _make_option(field: Any, parameter_name: str) -> Any:
    flags = [_FLAG_OVERRIDES[field.name]] if field.name in _FLAG_OVERRIDES else []
    return typer.Option(
        *flags,
        help=field.metadata["description"],
        metavar="|".join(field.metadata["choices"]) or None,
        rich_help_panel=parameter_name.removesuffix("_settings").capitalize(),
    )


def parse_size(text: str) -> tuple[int, int]:
    """Parse `text`, such as "1280x720", into (width, height)."""
    if not (match := re.fullmatch(r"([0-9]+)x([0-9]+)", text)):
        raise InputError(f"the size is {text!r}; expected WIDTHxHEIGHT, such as 1280x720")
    width, height = int(match[1]), int(match[2])
    check_size(width, height)
    return width, height
