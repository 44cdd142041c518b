"""Wraps the CUDA driver calls that an engine needs, raising errors and releasing resources."""

import ctypes
import logging
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from siamese_ros.errors import BackendError

log = logging.getLogger(__name__)

_NO_GPU_STATUSES = (34, 100)  # CUDA_ERROR_STUB_LIBRARY and CUDA_ERROR_NO_DEVICE


def has_gpu() -> bool:
    """Return True if the driver reports a GPU, usable or not. The `gpu` extra is not required."""
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) not in _NO_GPU_STATUSES
    except OSError:
        return False


@dataclass(frozen=True, eq=False)
class Buffer:
    """Pinned host memory, and the address of the corresponding device memory."""

    host: np.ndarray
    device: int


class Gpu:
    """A CUDA stream on the first visible GPU, and the owner of all resources created for it."""

    def __init__(self) -> None:
        if not has_gpu():
            raise BackendError("no NVIDIA GPU was found")
        try:
            from cuda.bindings import driver

            self._driver = driver
            self._call_driver("cuInit", 0)
        except ImportError as error:
            raise BackendError(f"the GPU needs the `gpu` extra ({error})") from error
        except (RuntimeError, OSError) as error:
            raise BackendError(f"the CUDA driver failed to initialise ({error})") from error
        version = self._call_driver("cuDriverGetVersion")
        self.cuda_version = f"CUDA {version // 1000}.{version % 1000 // 10}"
        device = self._call_driver("cuDeviceGet", 0)
        self.name: str = self._call_driver("cuDeviceGetName", 128, device).split(b"\0")[0].decode()
        attributes = driver.CUdevice_attribute
        self.compute_capability: tuple[int, ...] = tuple(
            self._call_driver("cuDeviceGetAttribute", attribute, device)
            for attribute in (
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        self._context = self._call_driver("cuDevicePrimaryCtxRetain", device)
        self.activate_context()
        self._resources = ExitStack()
        weakref.finalize(self, self._resources.close)
        self.stream = self._call_driver(
            "cuStreamCreate", int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        )
        self._resources.callback(driver.cuStreamDestroy, self.stream)

    def _call_driver(self, name: str, *arguments: Any) -> Any:
        status, *results = getattr(self._driver, name)(*arguments)
        if status != self._driver.CUresult.CUDA_SUCCESS:
            raise BackendError(f"{name} failed with {status.name}")
        return results[0] if results else None

    def activate_context(self) -> None:
        """Make this GPU's context current on the calling thread."""
        self._call_driver("cuCtxSetCurrent", self._context)

    def allocate_buffer(self, shape: tuple[int, ...], dtype: np.dtype) -> Buffer:
        """Return a buffer for a tensor of `shape` and `dtype`, with zeroed host memory."""
        byte_count = int(np.prod(shape)) * dtype.itemsize
        address = self._call_driver("cuMemHostAlloc", byte_count, 0)
        self._resources.callback(self._driver.cuMemFreeHost, address)
        device = self._call_driver("cuMemAlloc", byte_count)
        self._resources.callback(self._driver.cuMemFree, device)
        host = np.ndarray(
            shape, dtype, memoryview((ctypes.c_byte * byte_count).from_address(int(address)))
        )
        host.fill(0)
        return Buffer(host, int(device))

    def upload_buffer(self, buffer: Buffer) -> None:
        """Enqueue a host-to-device copy of `buffer`."""
        host = buffer.host
        self._call_driver(
            "cuMemcpyHtoDAsync", buffer.device, host.ctypes.data, host.nbytes, self.stream
        )

    def download_buffer(self, buffer: Buffer) -> None:
        """Enqueue a device-to-host copy of `buffer`."""
        host = buffer.host
        self._call_driver(
            "cuMemcpyDtoHAsync", host.ctypes.data, buffer.device, host.nbytes, self.stream
        )

    def run(self, enqueue: Callable[[], None]) -> None:
        """Call `enqueue`, and synchronise the stream."""
        self.activate_context()
        enqueue()
        self._call_driver("cuStreamSynchronize", self.stream)

    def capture_graph(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Return a launcher of `enqueue`'s work as a CUDA graph, or `enqueue` if capture fails."""
        self.run(enqueue)  # TensorRT initialises lazily in the first run, which cannot be captured
        try:
            return partial(
                self._call_driver, "cuGraphLaunch", self._instantiate_graph(enqueue), self.stream
            )
        except BackendError as error:
            log.warning("running without a CUDA graph, which is slower, because %s", error)
            return enqueue

    def _instantiate_graph(self, enqueue: Callable[[], None]) -> Any:
        mode = self._driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        self._call_driver("cuStreamBeginCapture", self.stream, mode)
        try:
            enqueue()
        finally:  # this also resets the stream after a failed capture
            graph = self._call_driver("cuStreamEndCapture", self.stream)
            self._resources.callback(self._driver.cuGraphDestroy, graph)
        executable = self._call_driver("cuGraphInstantiate", graph, 0)
        self._resources.callback(self._driver.cuGraphExecDestroy, executable)
        return executable
