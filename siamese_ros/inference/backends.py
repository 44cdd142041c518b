"""Selects the backend, and falls back to the CPU when the GPU fails."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from siamese_ros.errors import BackendError
from siamese_ros.inference.engine import Engine
from siamese_ros.inference.gpu import Gpu, has_gpu
from siamese_ros.inference.model import Model
from siamese_ros.inference.onnx_backend import OnnxEngine
from siamese_ros.inference.tensorrt_backend import open_tensorrt
from siamese_ros.inference.tensorrt_build import import_tensorrt
from siamese_ros.settings import Settings, declare_setting

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class InferenceSettings(Settings):
    """The model file and the backend that runs it."""

    backend: str = declare_setting(
        "auto",
        "`auto` uses TensorRT, and falls back to ONNX Runtime if it is unavailable or fails. "
        "`tensorrt` fails instead of falling back.",
        choices=("auto", "tensorrt", "onnxruntime"),
    )
    model: str = declare_setting(
        "", "Path of an ONNX file from training. Empty means the bundled model."
    )
    threads: int = declare_setting(1, "CPU threads for ONNX Runtime.", bounds=(1, 64))


def check_backend(settings: InferenceSettings) -> None:
    """Raise `BackendError` if `settings` requires an unavailable TensorRT. This needs no model."""
    if settings.backend == "tensorrt":
        Gpu()
        import_tensorrt()


def open_engine(model: Model, settings: InferenceSettings) -> Engine:
    """Return an engine for `model`, and log the selected backend and the reason."""
    if settings.backend == "tensorrt":
        return open_tensorrt(model, retry=True)
    if settings.backend == "onnxruntime":
        return _open_cpu_engine(model, settings, "as requested", logging.INFO)
    try:
        return _FallbackEngine(open_tensorrt(model, retry=False), model, settings)
    except BackendError as error:
        level = logging.WARNING if has_gpu() else logging.INFO
        return _open_cpu_engine(model, settings, f"because {error}", level)


def open_engines(models: Sequence[Model], settings: InferenceSettings) -> list[Engine]:
    """Return an engine for each of `models`. If the last is on the CPU, the others are too."""
    *others, last = models
    last_engine = open_engine(last, settings)
    if isinstance(last_engine, OnnxEngine):
        return [*(OnnxEngine(model, settings.threads) for model in others), last_engine]
    return [*(open_engine(model, settings) for model in others), last_engine]


def _open_cpu_engine(model: Model, settings: InferenceSettings, reason: str, level: int) -> Engine:
    log.log(level, f"running the {model.kind} model on ONNX Runtime (CPU), {reason}")
    return OnnxEngine(model, settings.threads)


class _FallbackEngine:
    """An engine that switches permanently to the CPU on failure: most CUDA errors are sticky."""

    def __init__(self, engine: Engine, model: Model, settings: InferenceSettings) -> None:
        self._engine, self._model, self._settings = engine, model, settings

    @property
    def backend(self) -> str:
        return self._engine.backend

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        try:
            return self._engine.run(inputs)
        except BackendError as error:
            reason = f"because the GPU failed: {error}"
        self._engine = _open_cpu_engine(self._model, self._settings, reason, logging.WARNING)
        return self._engine.run(inputs)
