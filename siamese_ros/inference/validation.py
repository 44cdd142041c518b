"""Validates an engine against ONNX Runtime on a rendered frame."""

from functools import cache

import numpy as np

from siamese_ros.arrays import convert_to_grey, resize_image
from siamese_ros.errors import BackendError
from siamese_ros.inference.engine import Engine
from siamese_ros.inference.model import Model
from siamese_ros.inference.onnx_backend import OnnxEngine
from siamese_ros.inference.resampling import PhotometricModel, compute_cell_centres
from siamese_ros.simulation.rigs import Rig, RigFrame

_MAX_RELATIVE_ERROR = 0.05


def validate_engine_outputs(engine: Engine, model: Model) -> None:
    """Raise `BackendError` if `engine` differs from ONNX Runtime by more than rounding error."""
    inputs = render_inputs(model)
    actual = engine.run(inputs)
    reference = OnnxEngine(model).run(inputs)
    if model.kind == "keypoints":
        # Rounding reorders keypoints of similar strength, so each is compared with the nearest.
        reference = {name: output[: len(output) // 2] for name, output in reference.items()}
        offsets = reference["points"][:, None] - actual["points"]
        nearest = np.square(offsets).sum(axis=2).argmin(axis=1)
        actual = {name: output[nearest] for name, output in actual.items()}
    for name, output in reference.items():
        expected = output.astype(np.float32)  # a uint8 difference would overflow
        error = np.linalg.norm(actual[name] - expected) / np.linalg.norm(expected)
        if not error <= _MAX_RELATIVE_ERROR:
            raise BackendError(
                f"the engine's output {name!r} differs from ONNX Runtime's by {error:.1%}; "
                f"expected at most {_MAX_RELATIVE_ERROR:.0%}"
            )


def render_inputs(model: Model) -> dict[str, np.ndarray]:
    """Return inputs for `model` from a rendered rig.

    Random noise is unsuitable, because FP16 errors occur in textureless or blurred regions.
    """
    if model.shallow:
        outputs = OnnxEngine(model.shallow).run(render_inputs(model.shallow))
        return {name: outputs[name] for name in model.inputs}
    pair = _render_pair()
    if model.kind != "fusion":
        *_, height, width = shape = model.get_input_shape("image")
        grey = _fit_to_size(convert_to_grey(pair.near), width, height).astype(np.float32)
        return {"image": np.broadcast_to((grey - grey.mean()) / grey.std(), shape).copy()}
    constants = {"last_logits": 0, "rate": 1, "least": -6, "noise": 0.6, "wary": 1, "gain": 0.98}
    inputs = PhotometricModel.make_identity(*model.get_input_shape("spectrum")[::-1]).inputs
    for name, value in constants.items():
        inputs[name] = np.full(model.get_input_shape(name), value, np.float32)
    for name, image in (("near", pair.near), ("far", pair.far)):
        height, width, channels = model.get_input_shape(name)
        inputs[name] = _fit_to_size(image, width, height)[..., :channels].copy()
    centres = compute_cell_centres(model.get_input_shape("rate")[::-1], model.sizes["cell_px"])
    return inputs | {"grid": centres + np.float32(0.3)}


@cache
def _render_pair() -> RigFrame:
    return Rig(baseline_m=0).render_frame()


def _fit_to_size(image: np.ndarray, width: int, height: int) -> np.ndarray:
    """Downscale or mirror-pad `image` to the size. Upscaling would blur the regions in focus."""
    image = resize_image(image, (min(width, image.shape[1]), min(height, image.shape[0])))
    padding = (0, height - image.shape[0]), (0, width - image.shape[1]), (0, 0)
    return np.pad(image, padding[: image.ndim], "symmetric")
