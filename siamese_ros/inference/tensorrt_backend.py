"""Loads a TensorRT plan on the GPU, from the cache or newly built."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from siamese_ros.errors import BackendError
from siamese_ros.inference import engine_cache
from siamese_ros.inference.engine import Engine
from siamese_ros.inference.gpu import Gpu
from siamese_ros.inference.gpu_engine import GpuEngine
from siamese_ros.inference.model import Model
from siamese_ros.inference.tensorrt_build import BUILD_REVISION, build_plan, import_tensorrt
from siamese_ros.inference.validation import validate_engine_outputs

log = logging.getLogger(__name__)


class TensorRtNetwork:
    """A loaded plan. TensorRT for RTX JIT-compiles the kernels not cached at `kernels_path`."""

    def __init__(self, plan: bytes, gpu: Gpu, kernels_path: Path) -> None:
        trt, logger = import_tensorrt()
        # Attributes are released in this order, and the context must precede its dependencies.
        self._context: Any = None
        self._runtime = trt.Runtime(logger)
        self._engine = engine = self._runtime.deserialize_cuda_engine(plan)
        if engine is None:
            raise BackendError(f"TensorRT cannot load the engine on the {gpu.name}")
        if trt.__name__ == "tensorrt_rtx":
            self._config = engine.create_runtime_config()
            self._kernels = self._config.create_runtime_cache()
            if cached := engine_cache.read_entry(kernels_path):
                self._kernels.deserialize(cached)  # skips incompatible entries
            self._config.set_runtime_cache(self._kernels)
            self._context = engine.create_execution_context(self._config)
            if (compiled := bytes(self._kernels.serialize())) != cached:
                engine_cache.write_entry(kernels_path, compiled)
        else:
            self._context = engine.create_execution_context()
        if self._context is None:
            raise BackendError(f"TensorRT cannot create an execution context on the {gpu.name}")
        self.buffers = {}
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            dtype = np.dtype(trt.nptype(engine.get_tensor_dtype(name)))
            self.buffers[name] = gpu.allocate_buffer(tuple(engine.get_tensor_shape(name)), dtype)
            self._context.set_tensor_address(name, self.buffers[name].device)
        self._gpu = gpu

    def enqueue_inference(self) -> None:
        if not self._context.execute_async_v3(int(self._gpu.stream)):
            raise BackendError(f"TensorRT cannot run the engine on the {self._gpu.name}")


def describe_platform(gpu: Gpu) -> str:
    """Return the GPU name and the CUDA and TensorRT versions, on which an engine depends."""
    trt, _ = import_tensorrt()
    return f"{gpu.name}, {gpu.cuda_version}, {trt.__name__} {trt.__version__}"


def open_tensorrt(model: Model, retry: bool) -> Engine:
    """Return a validated GPU engine for `model`. If `retry`, a failed build is repeated."""
    gpu = Gpu()  # before TensorRT, whose import is slow and is useless without a GPU
    platform, sizes = describe_platform(gpu), "x".join(map(str, model.sizes.values()))
    path = engine_cache.get_cache_path(model.kind, model.id, sizes, BUILD_REVISION, platform)

    @_convert_errors()
    def load_engine(plan: bytes) -> Engine:
        engine = GpuEngine(model, TensorRtNetwork(plan, gpu, path.with_suffix(".kernels")), gpu)
        validate_engine_outputs(engine, model)
        return engine

    build_engine = _convert_errors()(lambda: build_plan(model))
    try:
        engine = engine_cache.load_or_build(path, build_engine, load_engine, retry)
    except BackendError as error:
        if _is_supported(gpu):
            raise
        major, minor = gpu.compute_capability
        raise BackendError(
            f"TensorRT for RTX does not support the {gpu.name} (compute capability "
            f"{major}.{minor}). For a data-centre GPU, run `pip install tensorrt`. Cause: {error}"
        ) from error
    log.info("running the %s model on TensorRT (%s), from %s", model.kind, platform, path)
    return engine


def _is_supported(gpu: Gpu) -> bool:
    """Return False if the module is TensorRT for RTX and it has no target for `gpu`."""
    trt, _ = import_tensorrt()
    major, minor = gpu.compute_capability
    return trt.__name__ == "tensorrt" or hasattr(trt.ComputeCapability, f"SM{major}{minor}")


@contextmanager
def _convert_errors() -> Iterator[None]:
    """Convert any exception to `BackendError`. A failed CUDA start even raises `TypeError`."""
    try:
        yield
    except BackendError:
        raise
    except Exception as error:
        raise BackendError(f"TensorRT initialisation failed: {error!r}") from error
