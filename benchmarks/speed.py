"""Measure the command line's run time, and the library's against its baselines on one core."""

import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Annotated

import cv2
import numpy as np
import typer

from benchmarks.figures import Row, make_ratio_row, print_table
from benchmarks.fusion_speed import benchmark_fuser
from siamese_ros.arrays import convert_to_grey
from siamese_ros.cli.running import run_app
from siamese_ros.evaluation.cases import load_frames
from siamese_ros.evaluation.datasets import get_data_path
from siamese_ros.evaluation.timing import time_calls
from siamese_ros.matching import Camera, Matcher
from siamese_ros.simulation import worlds
from siamese_ros.simulation.degradations import add_gaussian_noise
from siamese_ros.simulation.sequences import SyntheticSequence

KITTI_SIZE = (1241, 376)
_PASS_COUNT, _CHUNK_FRAME_COUNT = 3, 100
# One frame in eight is then a keyframe candidate, and over a quarter of the frames are revisits.
_ROOM_FRAME_COUNT, _ROOM_SPEED_FACTOR = 720, 1 / 9


def load_full_size_kitti() -> list[tuple]:
    """Return the `Matcher.process` arguments of every kitti_00 frame, upscaled to `KITTI_SIZE`."""
    return [
        (
            cv2.resize(frame.image, KITTI_SIZE, interpolation=cv2.INTER_CUBIC),
            frame.stamp_ns,
            frame.camera and frame.camera.scale_intrinsics(*KITTI_SIZE),
        )
        for frame in load_frames("kitti_00")
    ]


def render_room_inputs(seed: int = 7) -> list[tuple]:
    """Return the `Matcher.process` arguments of a rendered room at 30 Hz, with sensor noise."""
    camera, rng = Camera(640, 480, 525.0, 525.0, 319.5, 239.5), np.random.default_rng(seed)
    poses = worlds.generate_handheld_trajectory(_ROOM_FRAME_COUNT, seed, _ROOM_SPEED_FACTOR)
    sequence = SyntheticSequence(worlds.build_room(seed), poses, camera)
    images = (add_gaussian_noise(convert_to_grey(frame.image), rng, 1.5) for frame in sequence)
    return [(image, index * 10**9 // 30, camera) for index, image in enumerate(images)]


def _time_matcher_and_orb(inputs: list[tuple]) -> tuple[np.ndarray, np.ndarray, str]:
    """Return the per-frame times (passes, N) in ms of the matcher and ORB, and a workload summary.

    The two are timed in interleaved chunks, so that transient system load affects both.
    """
    orb, matcher_ms, orb_ms = cv2.ORB_create(2000), [], []
    for _ in range(_PASS_COUNT):
        candidate_count = closure_count = 0
        with Matcher(backend="onnxruntime") as matcher:
            for chunk_start in range(0, len(inputs), _CHUNK_FRAME_COUNT):
                chunk = inputs[chunk_start : chunk_start + _CHUNK_FRAME_COUNT]
                for arguments in chunk:
                    previous_tracks, start_s = matcher.stream.detector.tracks, time.perf_counter()
                    closure_count += len(matcher.process(*arguments).loops)
                    matcher_ms.append(1000 * (time.perf_counter() - start_s))
                    if matcher.stream.detector.tracks is not previous_tracks:
                        candidate_count += 1
                for image, *_ in chunk:
                    orb_ms.append(time_calls(orb.detectAndCompute, [(image, None)]).mean_ms)
    workload = (
        f"{candidate_count / len(inputs):.0%} keyframe candidates, "
        f"{closure_count / len(inputs):.0%} closures"
    )
    shape = _PASS_COUNT, -1
    return np.reshape(matcher_ms, shape), np.reshape(orb_ms, shape), workload


def _benchmark_matcher(name: str, inputs: list[tuple], max_ratio: float) -> list[Row]:
    matcher_ms, orb_ms, workload = _time_matcher_and_orb(inputs)
    frame_ms = np.median(matcher_ms, axis=0)  # a frame's workload is identical in every pass
    label = f"{name} ({workload})"
    return [
        make_ratio_row(label, matcher_ms.mean(), "2000 ORB features", orb_ms.mean(), max_ratio),
        make_ratio_row("Slowest frame", frame_ms.max(), "Median frame", np.median(frame_ms), 10),
    ]


def _measure_command_s(*command: object) -> float:
    start_s = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return time.perf_counter() - start_s


def _report_command_times(directory: Path) -> None:
    pair_paths = [get_data_path("focus", "nyu-synth", f"01-{suffix}.jpg") for suffix in "AB"]
    arguments_by_label = {
        "--help": [],
        "fuse, 600x440": [*pair_paths, "--out", directory / "fused.jpg"],
        "loops, kitti_01": [get_data_path("sequences", "kitti_01"), "--out", directory],
        "loops, kitti_00 (176 s recording)": [
            get_data_path("sequences", "kitti_00"),
            "--out",
            directory,
        ],
    }
    rows = [
        [label, f"{_measure_command_s('siamese-ros', label.split(',')[0], *arguments):.2f}"]
        for label, arguments in arguments_by_label.items()
    ]
    print_table("Command line wall time, on all cores", ["siamese-ros", "s"], rows)


app = typer.Typer(add_completion=False)


@app.command(help=__doc__)
def main(
    released: Annotated[
        Path | None, typer.Option(help="Checkout of version 0.2.0, as a baseline for the fuser.")
    ] = None,
) -> None:
    with tempfile.TemporaryDirectory() as directory:
        _report_command_times(Path(directory))
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        os.environ["OMP_NUM_THREADS"] = "1"
        cv2.setNumThreads(1)
        rows = _benchmark_matcher("Matcher.process, KITTI at 1241x376", load_full_size_kitti(), 0.7)
        rows += _benchmark_matcher("A room at 640x480 and 30 Hz", render_room_inputs(), 1)
        rows += benchmark_fuser(Path(directory), released)
    print_table("Mean time", ["Operation", "ms", "Baseline", "ms", "Ratio", "Target", ""], rows)


if __name__ == "__main__":
    run_app(app)
