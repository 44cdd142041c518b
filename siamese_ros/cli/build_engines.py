"""`siamese-ros build-engines`."""

from typing import Annotated

import typer

from siamese_ros.cli.options import parse_size
from siamese_ros.fusion.layout import Layout
from siamese_ros.fusion.network import load_fusion_model
from siamese_ros.inference import InferenceSettings, Model, open_engine


def build_engines(
    size: Annotated[
        list[str] | None, typer.Option(help="Image size for fusion, such as 1280x720. Repeatable.")
    ] = None,
    far_size: Annotated[str, typer.Option(help="Far image size, if it differs from --size.")] = "",
    grey_near: Annotated[bool, typer.Option(help="The near camera is monochrome.")] = False,
    grey_far: Annotated[bool, typer.Option(help="The far camera is monochrome.")] = False,
    matcher_model: Annotated[str, typer.Option(help="ONNX file of a custom matcher model.")] = "",
    fusion_model: Annotated[str, typer.Option(help="ONNX file of a custom fusion model.")] = "",
) -> None:
    """Build, validate and cache TensorRT engines for this GPU, so that nodes start immediately."""
    models = [Model.load("keypoints"), *Model.load("matcher", matcher_model).graphs]
    fusion_network = load_fusion_model(fusion_model)
    near_channels = 1 if grey_near else 3
    far_channels = 1 if grey_near or grey_far else 3
    for size_text in size or ("640x480", "1280x720", "1920x1080"):
        far_width, far_height = parse_size(far_size or size_text)
        far_shape = far_height, far_width, far_channels
        layout = Layout.from_size(*parse_size(size_text))
        models.append(layout.specialise_model(fusion_network, near_channels, far_shape))
    for model in models:
        open_engine(model, InferenceSettings(backend="tensorrt"))
