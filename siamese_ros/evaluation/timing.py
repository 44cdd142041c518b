"""Latency measurement of calls, their stages, and host-device transfers."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np

from siamese_ros.fusion import Fuser
from siamese_ros.inference import Model
from siamese_ros.inference.gpu import Gpu
from siamese_ros.inference.onnx_backend import OnnxEngine
from siamese_ros.inference.validation import render_inputs
from siamese_ros.matching import Matcher

TOTAL_STAGE = "whole"


@dataclass(frozen=True)
class Timing:
    """Latency statistics of the calls that reached a stage."""

    calls: int
    median_ms: float
    p99_ms: float
    mean_ms: float

    @classmethod
    def from_durations(cls, durations_s: Iterable[float]) -> "Timing":
        """Compute the statistics of the per-call `durations_s`."""
        durations_ms = 1000 * np.array(list(durations_s))
        return cls(
            calls=len(durations_ms),
            median_ms=float(np.median(durations_ms)),
            p99_ms=float(np.percentile(durations_ms, 99)),
            mean_ms=float(durations_ms.mean()),
        )


def time_calls(function: Callable[..., object], argument_tuples: Iterable[tuple]) -> Timing:
    """Time `function` on each of `argument_tuples`, excluding the time to generate them."""
    durations_s: list[float] = []
    timed_function = _wrap_with_timer(function, durations_s)
    for arguments in argument_tuples:
        timed_function(*arguments)
    return Timing.from_durations(durations_s)


def _wrap_with_timer(function: Callable[..., Any], durations_s: list[float]) -> Callable[..., Any]:
    def time_call(*args: Any, **kwargs: Any) -> Any:
        start_s = time.perf_counter()
        result = function(*args, **kwargs)
        durations_s.append(time.perf_counter() - start_s)
        return result

    return time_call


def time_stages(
    pipeline: Matcher | Fuser, function: Callable[..., object], argument_tuples: Iterable[tuple]
) -> dict[str, Timing]:
    """Time `function` in total, and every stage in `pipeline.STAGES` that it reaches."""
    stage_durations_s: dict[str, list[float]] = defaultdict(list)
    for stage, attribute_path in pipeline.STAGES.items():
        parent_path, _, method_name = attribute_path.rpartition(".")
        parent = attrgetter(parent_path)(pipeline) if parent_path else pipeline
        method = getattr(parent, method_name)
        setattr(parent, method_name, _wrap_with_timer(method, stage_durations_s[stage]))
    timings = {TOTAL_STAGE: time_calls(function, argument_tuples)}
    for stage, durations_s in stage_durations_s.items():
        if durations_s:
            timings[stage] = Timing.from_durations(durations_s)
    return timings


def time_transfers(upload_bytes: int, download_bytes: int) -> Timing:
    """Time an upload and a download without kernels: a lower bound on a GPU call's latency."""
    gpu = Gpu()
    upload_buffer = gpu.allocate_buffer((upload_bytes,), np.dtype(np.uint8))
    download_buffer = gpu.allocate_buffer((download_bytes,), np.dtype(np.uint8))

    def copy_buffers() -> None:
        gpu.upload_buffer(upload_buffer)
        gpu.download_buffer(download_buffer)

    return time_calls(gpu.run, [(gpu.capture_graph(copy_buffers),)] * 200)


def time_pipeline_transfers(image_size: tuple[int, int]) -> dict[str, Timing]:
    """Time the transfers of the matcher's early-exit tensors and of the fuser's images.

    The fuser uploads two BGR images of `image_size` (width, height), and downloads one.
    """
    model = Model.load("matcher").graphs[0]
    inputs = render_inputs(model)
    outputs = OnnxEngine(model).run(inputs)
    input_bytes = sum(tensor.nbytes for tensor in inputs.values())
    output_bytes = sum(tensor.nbytes for tensor in outputs.values())
    image_bytes = 3 * image_size[0] * image_size[1]
    return {
        "matcher": time_transfers(input_bytes, output_bytes),
        "fuser": time_transfers(2 * image_bytes, image_bytes),
    }
