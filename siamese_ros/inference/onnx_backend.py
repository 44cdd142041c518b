"""The CPU backend."""

from collections.abc import Mapping

import numpy as np
import onnxruntime

from siamese_ros.inference.model import Model
from siamese_ros.inference.resampling import PhotometricModel, resample_far


def make_session_options(model: Model, threads: int = 1) -> onnxruntime.SessionOptions:
    """Return the ONNX Runtime options for `model`, with `threads` intra-op threads."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # A memory pattern is slightly faster, but reallocates all buffers on the second run.
    options.enable_mem_pattern = model.kind != "fusion"
    # Spinning would take CPU time from the robot's remaining nodes between frames.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    for axis, size in model.sizes.items():  # static shapes allow more layer fusion
        options.add_free_dimension_override_by_name(axis, size)
    return options


class OnnxEngine:
    """An engine that runs a model on ONNX Runtime."""

    backend = "onnxruntime"

    def __init__(self, model: Model, threads: int = 1) -> None:
        options = make_session_options(model, threads)
        self._session = onnxruntime.InferenceSession(model.onnx, options, ["CPUExecutionProvider"])
        self._model, self._output_names = model, list(model.output_names)

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        if self._model.needs_resampling:
            inputs = dict(inputs)
            photometry = PhotometricModel(*map(inputs.pop, ("curve", "mix", "gain", "spectrum")))
            warp_field, cell_px = inputs.pop("grid"), self._model.sizes["cell_px"]
            inputs["far"] = resample_far(
                inputs["near"], inputs["far"], warp_field, photometry, cell_px
            )
        return dict(
            zip(self._output_names, self._session.run(self._output_names, inputs), strict=True)
        )
