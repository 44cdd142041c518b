"""Runs an ONNX model on TensorRT if a GPU is available, and otherwise on ONNX Runtime."""

from siamese_ros.inference.backends import InferenceSettings, check_backend, open_engine
from siamese_ros.inference.engine import Engine
from siamese_ros.inference.model import MODEL_DIRECTORY, Model

__all__ = [
    "MODEL_DIRECTORY",
    "Engine",
    "InferenceSettings",
    "Model",
    "check_backend",
    "open_engine",
]
