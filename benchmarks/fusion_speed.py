"""Fuser run time against enfuse and version 0.2.0, and its CPU time outside the engine."""

import shutil
import subprocess
import sys
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import cv2
import numpy as np

from benchmarks.figures import Row, format_status, make_ratio_row
from siamese_ros.evaluation.datasets import get_data_path
from siamese_ros.evaluation.fusion_sets import load_focus_scenes
from siamese_ros.evaluation.timing import time_calls
from siamese_ros.fusion import Fuser
from siamese_ros.fusion.layout import Layout
from siamese_ros.fusion.network import FusionNetwork
from siamese_ros.simulation.degradations import misalign_image
from siamese_ros.simulation.rigs import Rig

_ENFUSE_COMMAND = "enfuse --exposure-weight=0 --saturation-weight=0 --contrast-weight=1 --hard-mask"
_RENDERED_PAIR_COUNT, _WARMUP_PAIR_COUNT, _TIMED_PAIR_COUNT = 10, 70, 300
# This script runs in a checkout of either version, so it uses only their common API.
_TIMING_SCRIPT = f"""
import sys, time, cv2, numpy
from siamese_ros.fusion import Fuser
cv2.setNumThreads(1)
pairs, fuser, end_times_s = numpy.load(sys.argv[1]), Fuser(backend="onnxruntime"), []
for index in range({_WARMUP_PAIR_COUNT + _TIMED_PAIR_COUNT}):
    fuser.fuse(*pairs[index % len(pairs)])
    end_times_s.append(time.process_time())
print(1000 * numpy.diff(end_times_s)[-{_TIMED_PAIR_COUNT}:].mean())
"""


def benchmark_fuser(temporary_directory: Path, released_checkout: Path | None) -> list[Row]:
    """Return the fuser's timing rows. `released_checkout` is a checkout of version 0.2.0."""
    rows = _compare_with_enfuse(temporary_directory)
    pairs_path = temporary_directory / "stream.npy"
    for name, baseline_m in (("one viewpoint", 0), ("5 cm apart", 0.05)):
        pairs = _render_stream(baseline_m)
        np.save(pairs_path, pairs)
        label = f"Fuser.fuse, 1080p, {name}"
        time_ms = _measure_stream_ms(pairs_path, Path(__file__).parents[1])
        if released_checkout:
            released_ms = _measure_stream_ms(pairs_path, released_checkout)
            rows.append(make_ratio_row(label, time_ms, "0.2.0", released_ms, 0.5))
        else:
            rows.append([label, f"{time_ms:.2f}", "requires --released", "", "", "", "unmeasured"])
        overhead_ms = _measure_overhead_ms(pairs)
        status = format_status(overhead_ms <= 3)
        rows.append(["Outside the engine", f"{overhead_ms:.2f}", "", "", "", "3 ms", status])
    return rows


def _compare_with_enfuse(temporary_directory: Path) -> list[Row]:
    """Time the fuser and enfuse alternately, so that transient system load affects both."""
    if not shutil.which("enfuse"):
        return [["Fuser.fuse", "", "enfuse is not installed", "", "", "", "unmeasured"]]
    paths, rows = sorted(get_data_path("focus", "nyu-synth").glob("*-[AB].jpg")), []
    enfuse_command = [*_ENFUSE_COMMAND.split(), "-o", temporary_directory / "out.tif"]
    for name, scale, max_ratio in (("aligned", 1.0, 0.15), ("scaled 1.03", 1.03, 0.2)):
        fuser_ms, enfuse_ms = [], []
        for index, (first, second) in enumerate(load_focus_scenes("nyu-synth")):
            fuser = Fuser(backend="onnxruntime")
            pair = first, misalign_image(second, scale, 0, (0, 0), 1)
            fuser.fuse(*pair)
            fuser_ms.append(time_calls(fuser.fuse, [pair] * 60).mean_ms)
            command = [*enfuse_command, *paths[2 * index : 2 * index + 2]]
            enfuse_ms.append(time_calls(_run_command, [(command,)] * 4).mean_ms)
        label = f"Fuser.fuse, 600x440, {name}"
        rows.append(make_ratio_row(label, fmean(fuser_ms), "enfuse", fmean(enfuse_ms), max_ratio))
    return rows


def _render_stream(baseline_m: float) -> np.ndarray:
    """Return a rig's 1080p pairs, forward then reversed. The far focal length is 3% longer."""
    rig, pairs = Rig(3, baseline_m), []
    for index in range(_RENDERED_PAIR_COUNT):
        pair = rig.render_frame(index)
        near, far = (
            cv2.resize(image[20:380], (1920, 1080), interpolation=cv2.INTER_CUBIC)
            for image in (pair.near, pair.far)
        )
        pairs.append((near, misalign_image(far, 1.03, 0, (0, 0), 1)))
    return np.array(pairs + pairs[-2:0:-1])


def _run_command(command: list, working_directory: Path | None = None) -> bytes:
    return subprocess.run(command, check=True, capture_output=True, cwd=working_directory).stdout


def _measure_stream_ms(pairs_path: Path, checkout: Path) -> float:
    return float(_run_command([sys.executable, "-c", _TIMING_SCRIPT, pairs_path], checkout))


def _measure_overhead_ms(pairs: np.ndarray) -> float:
    """Return the mean time per pair with GPU settings and cached outputs, including refits."""
    fuser, run_original = Fuser(backend="onnxruntime"), FusionNetwork.run
    fuser._network.max_graph_pixels = pairs[0, 0].size
    cached_outputs: dict[str, np.ndarray] = {}

    def run_cached(network: FusionNetwork, layout: Layout, inputs: dict) -> dict:
        if not cached_outputs:
            cached_outputs.update(run_original(network, layout, inputs))
        return cached_outputs

    call_count = _WARMUP_PAIR_COUNT + _TIMED_PAIR_COUNT
    arguments = [tuple(pairs[index % len(pairs)]) for index in range(call_count)]
    with patch.object(FusionNetwork, run_original.__name__, run_cached):
        time_calls(fuser.fuse, arguments[:_WARMUP_PAIR_COUNT])
        return time_calls(fuser.fuse, arguments[_WARMUP_PAIR_COUNT:]).mean_ms
