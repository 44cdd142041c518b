"""Runs test code on a fake CUDA driver, through the real `cuda-bindings`.

A process cannot unload its driver, so the code runs in a worker process. TensorRT's kernels cannot
run on the fake, so ONNX Runtime runs the mixed-precision graph instead.
"""

import ctypes
import io
import logging
import os
import subprocess
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pytest

from siamese_ros.errors import BackendError
from siamese_ros.inference import backends
from siamese_ros.inference.gpu import Gpu
from siamese_ros.inference.gpu_engine import GpuEngine
from siamese_ros.inference.onnx_backend import OnnxEngine
from siamese_ros.inference.validation import render_inputs


def compile_driver(directory):
    """Compile the fake into `directory`, and return the environment variables that load it."""
    source, name = Path(__file__).with_name("fake_driver.c"), "libcuda.so.1"
    flags = ["-shared", "-fPIC", f"-Wl,-soname,{name}"]
    subprocess.run(["cc", *flags, source, "-o", directory / name, "-ldl"], check=True)
    paths = filter(None, [str(directory), os.environ.get("LD_LIBRARY_PATH")])
    return {"LD_LIBRARY_PATH": os.pathsep.join(paths), "CUDA_VISIBLE_DEVICES": "0"}


@contextmanager
def start_worker(environment):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in environment.items():
                patch.setenv(name, value)
            pool.submit(int).result()  # spawns the process
        yield pool


def run_scenario(scenario, cache_directory, *arguments):
    """Call `scenario(monkeypatch, *arguments)` in the worker, and return the logged warnings."""
    handler = logging.StreamHandler(io.StringIO())
    handler.setLevel(logging.WARNING)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logging.getLogger("siamese_ros"), "handlers", [handler])
        patch.setenv("XDG_CACHE_HOME", str(cache_directory))
        scenario(patch, *arguments)
    return handler.stream.getvalue().splitlines()


def _load_driver():
    return ctypes.CDLL("libcuda.so.1")


def read_counter(name):
    return ctypes.c_int.in_dll(_load_driver(), name).value


class HostNetwork:
    """A network that runs the real model on the fake's device memory, as a stream callback."""

    def __init__(self, model, gpu):
        from test.inference.models import make_mixed_precision_model

        engine = OnnxEngine(make_mixed_precision_model(model))
        inputs = render_inputs(model)
        tensors = inputs | engine.run(inputs)
        self.buffers = {name: gpu.allocate_buffer(x.shape, x.dtype) for name, x in tensors.items()}
        arrays = {name: _map_device_memory(buffer) for name, buffer in self.buffers.items()}

        @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
        def run_kernel(_):
            for name, output in engine.run({name: arrays[name] for name in inputs}).items():
                arrays[name][:] = output

        self._kernel, self._gpu = run_kernel, gpu

    def enqueue_inference(self):
        # Call the driver directly, as TensorRT does. The bindings' callback can run only once.
        stream = ctypes.c_void_p(int(self._gpu.stream))
        if _load_driver().cuLaunchHostFunc(stream, self._kernel, None):
            raise BackendError("cuLaunchHostFunc failed")


def _map_device_memory(buffer):
    memory = (ctypes.c_byte * buffer.host.nbytes).from_address(buffer.device)
    return np.frombuffer(memory, buffer.host.dtype).reshape(buffer.host.shape)


def run_networks_on_host(patch, transform=lambda model: model):
    """Patch `open_engine` to run `transform(model)` as a `HostNetwork` on the fake driver."""

    def open_on_host(model, retry):
        gpu = Gpu()
        return GpuEngine(model, HostNetwork(transform(model), gpu), gpu)

    patch.setattr(backends, "open_tensorrt", open_on_host)
