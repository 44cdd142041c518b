"""Models for tests: the bundled ones at fixed sizes, and variants of them."""

from dataclasses import replace

import numpy as np
import pytest

from siamese_ros.fusion.layout import Layout
from siamese_ros.inference import Model

onnx = pytest.importorskip("onnx", reason="needs the gpu extra")

from siamese_ros.inference.precision import convert_to_mixed_precision  # noqa: E402


def load_test_model(kind, far_channels=3):
    if kind == "shallow":
        return Model.load("matcher").shallow
    model = Model.load(kind)
    if kind != "fusion":
        return model
    return Layout.from_size(300, 210).specialise_model(model, 3, (200, 320, far_channels))


def make_mixed_precision_model(model):
    """Return `model` with the graph that TensorRT compiles, for ONNX Runtime to run."""
    return replace(model, onnx=convert_to_mixed_precision(model), needs_resampling=False)


def corrupt_weights(model):
    """Return `model` with the convolution weights among every third initialiser negated."""
    graph = onnx.load_from_string(model.onnx)
    for weight in graph.graph.initializer[::3]:
        if len(weight.dims) == 4:
            values = np.negative(onnx.numpy_helper.to_array(weight))
            weight.CopyFrom(onnx.numpy_helper.from_array(values, weight.name))
    return replace(model, onnx=graph.SerializeToString())
