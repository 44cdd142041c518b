"""Benchmark trials of one inference back end on synthetic data, and their comparison."""

from collections.abc import Iterable
from dataclasses import dataclass

import cv2
import numpy as np

from siamese_ros.evaluation.timing import Timing, time_calls, time_stages
from siamese_ros.fusion import Fuser
from siamese_ros.matching import Matcher, Result
from siamese_ros.simulation.rigs import RigFrame
from siamese_ros.simulation.sequences import CAMERA, SyntheticFrame

_FUSION_REPEAT_COUNT = 4
# Rounding can change the keyframe selection, or the frame at which a loop closure is accepted.
_MAX_FRAME_OFFSET = 3
_MIN_COMMON_CLOSURE_FRACTION = 0.9
_MAX_SIMILARITY_DIFFERENCE = 0.02
_MIN_PSNR_DB = 50


@dataclass(frozen=True, eq=False)
class Trial:
    """The outputs of one back end. `closures` maps a query frame index to its match's index."""

    timings: dict[str, dict[str, Timing]]
    closures: dict[int, int]
    similarities: list[float]
    fused_images: list[np.ndarray]


@dataclass(frozen=True)
class Comparison:
    """The comparison of one output of two trials. The field names are keys of `bench.json`."""

    what: str
    agree: bool
    figures: str


def run_trial(
    sequence: list[SyntheticFrame],
    rig_frames: list[RigFrame],
    image_size: tuple[int, int],
    backend: str,
) -> Trial:
    """Match `sequence` and fuse `rig_frames` on `backend`, in colour at `image_size`.

    The matcher receives the intrinsics. The fuser estimates its warp on the first pair.
    """
    results: list[Result] = []
    camera = CAMERA.scale_intrinsics(*image_size)
    with Matcher(backend=backend) as matcher:
        inputs = (
            (cv2.resize(frame.image, image_size), frame.stamp_ns, camera) for frame in sequence
        )
        matcher_timings = time_stages(
            matcher, lambda *args: results.append(matcher.process(*args)), inputs
        )
    similarities = [result.similarity.value if result.similarity else 0 for result in results]

    fuser = Fuser(backend=backend)
    pairs = [
        (cv2.resize(frame.near, image_size), cv2.resize(frame.far, image_size))
        for frame in rig_frames
    ]
    first_pair_timing = time_calls(fuser.fuse, pairs[:1])
    fused_images = [fuser.fuse(*pair).image for pair in pairs]
    fuser_timings = time_stages(fuser, fuser.fuse, pairs * _FUSION_REPEAT_COUNT)
    fuser_timings["first pair"] = first_pair_timing
    timings = {"matcher": matcher_timings, "fuser": fuser_timings}
    return Trial(timings, _collect_closures(results), similarities, fused_images)


def _collect_closures(results: Iterable[Result]) -> dict[int, int]:
    return {loop.query_frame: loop.match.frame for result in results for loop in result.loops}


def compare_trials(cpu: Trial, gpu: Trial) -> list[Comparison]:
    """Compare the outputs of `cpu` and `gpu`, with tolerances for FP16 rounding."""
    max_difference = float(np.abs(np.subtract(cpu.similarities, gpu.similarities)).max())
    image_pairs = zip(cpu.fused_images, gpu.fused_images, strict=True)
    min_psnr_db = min(cv2.PSNR(*pair) for pair in image_pairs)
    return [
        _compare_closures(cpu.closures, gpu.closures),
        Comparison(
            what="similarities",
            agree=max_difference <= _MAX_SIMILARITY_DIFFERENCE,
            figures=f"maximum difference {max_difference:.4f}; limit {_MAX_SIMILARITY_DIFFERENCE}",
        ),
        Comparison(
            what="fused images",
            agree=min_psnr_db >= _MIN_PSNR_DB,
            figures=f"minimum PSNR {min_psnr_db:.1f} dB; required {_MIN_PSNR_DB} dB",
        ),
    ]


def _compare_closures(cpu: dict[int, int], gpu: dict[int, int]) -> Comparison:
    """Require mostly common query frames, and a counterpart for every loop closure."""
    common_count, union_count = len(cpu.keys() & gpu.keys()), len(cpu.keys() | gpu.keys())
    unmatched_count = sum(
        all(
            np.abs(np.subtract(closure, reference)).max() > _MAX_FRAME_OFFSET
            for reference in references.items()
        )
        for closures, references in ((cpu, gpu), (gpu, cpu))
        for closure in closures.items()
    )
    has_enough_common = 0 < _MIN_COMMON_CLOSURE_FRACTION * union_count <= common_count
    return Comparison(
        what="closures",
        agree=unmatched_count == 0 and has_enough_common,
        figures=f"{len(cpu)} on the CPU, {len(gpu)} on the GPU, {common_count} at the same frames, "
        f"{unmatched_count} without a counterpart within {_MAX_FRAME_OFFSET} frames",
    )
