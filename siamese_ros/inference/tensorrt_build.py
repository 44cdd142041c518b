"""Imports TensorRT, and builds a plan in a child process.

A build can take minutes and gigabytes. A child process can be cancelled immediately, isolates a
crash or an out-of-memory kill, and releases its memory on exit.
"""

import importlib
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from siamese_ros import stopping
from siamese_ros.errors import BackendError
from siamese_ros.inference.model import Model

BUILD_REVISION = "r3"  # increment when the build changes, to invalidate the engine cache


@cache
def import_tensorrt() -> tuple[Any, Any]:
    """Return the installed TensorRT module and its logger, of which a process may have one."""
    errors = []
    for name in ("tensorrt", "tensorrt_rtx"):
        try:
            module = importlib.import_module(name)
        except (ImportError, OSError) as error:
            errors.append(str(error))
        else:
            if name == "tensorrt_rtx" or get_major_version(module) >= 10:
                return module, module.Logger(module.Logger.ERROR)
            errors.append(f"{name} has version {module.__version__}; expected 10 or later")
    raise BackendError(f"TensorRT cannot be imported ({'; '.join(errors)})")


def get_major_version(module: Any) -> int:
    """Return the major version of a TensorRT module. TensorRT for RTX counts from 1."""
    return int(module.__version__.split(".")[0])


def build_plan(model: Model, for_current_gpu: bool = True) -> bytes:
    """Return a plan at `model.sizes`. TensorRT for RTX needs a GPU only if `for_current_gpu`."""
    from siamese_ros.inference.precision import convert_to_mixed_precision  # `gpu` extra

    with tempfile.TemporaryDirectory() as directory:
        onnx_path, plan_path = Path(directory, "model.onnx"), Path(directory, "plan")
        onnx_path.write_bytes(convert_to_mixed_precision(model))
        _run_compiler(onnx_path, plan_path, *([] if for_current_gpu else ["--any-gpu"]))
        return plan_path.read_bytes()


def _run_compiler(*arguments: str | Path) -> None:
    child = subprocess.Popen(
        [sys.executable, "-m", "siamese_ros.inference.compiler", *arguments],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,  # otherwise SIGINT would be reported as a crash
    )
    with child:
        try:
            output = _wait_for_output(child)
        finally:
            child.kill()
    if child.returncode < 0:
        output = f"{signal.strsignal(-child.returncode)}. {output}"
    if child.returncode:
        raise BackendError(f"TensorRT's build failed: {' '.join(output.split())[-600:]}")


def _wait_for_output(child: "subprocess.Popen[bytes]") -> str:
    while not stopping.requested:
        with suppress(subprocess.TimeoutExpired):
            return child.communicate(timeout=0.1)[0].decode(errors="replace")
    raise BackendError("the build was cancelled by a shutdown request")
