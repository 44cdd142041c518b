"""Measure fusion quality against the targets and the baseline methods."""

from collections.abc import Callable
from dataclasses import astuple, replace
from typing import Annotated

import numpy as np
import typer

from benchmarks.figures import Row, format_status, print_table
from siamese_ros.arrays import convert_to_grey
from siamese_ros.cli.running import run_app
from siamese_ros.evaluation.fusion_metrics import (
    METRIC_NAMES,
    compute_chroma_retention,
    compute_psnr,
    score_fusion,
)
from siamese_ros.evaluation.fusion_sets import load_focus_scenes
from siamese_ros.fusion import Fuser, RigCalibration
from siamese_ros.simulation.defocus import apply_disk_blur
from siamese_ros.simulation.degradations import (
    PHOTOMETRIC_DEGRADATIONS,
    add_gaussian_noise,
    make_defocused_pair,
    misalign_image,
)
from siamese_ros.simulation.rigs import Rig, RigFrame

LYTRO_BASELINES = {
    "DSIFT": (1.1876, 0.7266, 0.9881, 0.8093),
    "SRCF": (1.1929, 0.7284, 0.9890, 0.8093),
    "GACN": (1.1723, 0.7266, 0.9878, 0.8062),
    "Guided filter": (1.0989, 0.7205, 0.9822, 0.7977),
    "enfuse": (0.9789, 0.6702, 0.9390, 0.7478),
}
MFFW_BASELINES = {
    "StackMFF-V2": (1.1764, 0.6987, 0.9739, 0.7511),
    "Guided filter": (0.9583, 0.6779, 0.9413, 0.7253),
    "enfuse": (0.8777, 0.6381, 0.8957, 0.6873),
}
# The results of version 0.2.0, minus 0.001. That version reported only two metrics for MFFW.
LYTRO_TARGETS = (1.1896, 0.7277, 0.9884, 0.8081)
MFFW_TARGETS = (0, 0.6999, 0.9734, 0)
_SUMMARY_HEADER = ["Case", "Mean", "Target", "Worst", "Target", ""]


def _fuse_pair(model: str, near: np.ndarray, far: np.ndarray) -> np.ndarray:
    return Fuser(model=model).fuse(near, far).image


def _compute_psnr_gain(fused: np.ndarray, near: np.ndarray, reference: np.ndarray) -> float:
    return compute_psnr(fused, reference) - compute_psnr(near, reference)


def _report_no_reference_metrics(
    dataset: str, baselines: dict, targets: tuple[float, ...], model: str
) -> None:
    pairs = load_focus_scenes(dataset)
    triples = [(a, b, Fuser(align=False, model=model).fuse(a, b).image) for a, b in pairs]
    fused_scores = np.mean([astuple(score_fusion(*triple)) for triple in triples], 0)
    first_scores = np.mean([astuple(score_fusion(a, b, a)) for a, b in pairs], 0)
    scores = {"Ours": fused_scores, "Target": targets, **baselines, "First image": first_scores}
    rows = [
        [method, *(f"{value:.4f}" if value else "" for value in values), ""]
        for method, values in scores.items()
    ]
    rows[0][-1] = format_status(bool((fused_scores >= targets).all()))
    print_table(f"{dataset}, without alignment", ["Method", *METRIC_NAMES, ""], rows)


def _report_synthetic_psnr(model: str) -> None:
    rng = np.random.default_rng(0)
    # Name, degradation, target PSNR, and the PSNR of the guided filter and of focus-stack.
    cases: list[tuple[str, Callable[..., tuple], float, str, str]] = [
        ("Unmodified", lambda a, b: (a, b), 50.1, "48.3", "42.2"),
        (
            "Noise of σ 5",
            lambda a, b: (add_gaussian_noise(a, rng), add_gaussian_noise(b, rng)),
            35.2,
            "34.9",
            "33.2",
        ),
        (
            "Scaled 1.01, translated (2, 1)",
            lambda a, b: (a, misalign_image(b, 1.01, 0, (2, 1), 1)),
            44.7,
            "24.9",
            "41.3",
        ),
        (
            "Scaled 1.03, rotated 1°, translated (12, -7), gain 0.8",
            lambda a, b: (a, misalign_image(b, 1.03, 1, (12, -7), 0.8)),
            44.3,
            "17.9",
            "38.1",
        ),
    ]
    rows = []
    for name, degrade_pair, target_db, *baselines in cases:
        scenes = load_focus_scenes("nyu-synth", ("A", "B", "GT"))
        triples = [(*degrade_pair(near, far), reference) for near, far, reference in scenes]
        scores_db = [
            (compute_psnr(_fuse_pair(model, near, far), reference), compute_psnr(near, reference))
            for near, far, reference in triples
        ]
        fused_db, near_db = np.mean(scores_db, 0)
        status = format_status(fused_db >= target_db)
        rows.append([name, f"{fused_db:.2f}", str(target_db), f"{near_db:.1f}", *baselines, status])
    header = ["Case", "Ours", "Target", "First image", "Guided filter", "focus-stack", ""]
    print_table("nyu-synth, PSNR in dB", header, rows)


def _report_camera_degradations(model: str) -> None:
    rng, rows = np.random.default_rng(0), []
    scenes = load_focus_scenes("nyu-synth", ("A", "B", "GT"))
    references = [reference for *_, reference in scenes]

    scores_db = [
        compute_psnr(_fuse_pair(model, *make_defocused_pair(image)), image) for image in references
    ]
    rows.append(_make_summary_row("Strong defocus, misaligned: dB", scores_db, 42, 36))
    for radius_px in (2, 6):
        triples = [
            (
                add_gaussian_noise(image, rng, 1),
                add_gaussian_noise(apply_disk_blur(image, radius_px), rng),
                image,
            )
            for image in references
        ]
        gains_db = [
            _compute_psnr_gain(_fuse_pair(model, near, far), near, reference)
            for near, far, reference in triples
        ]
        name = f"Near sharp, far blurred by {radius_px} px and noisy: dB over near"
        rows.append(_make_summary_row(name, gains_db, None, -0.5))
    for encoding, channel_count in (("mono8", 1), ("bgr8", 3)):
        results = [
            (
                _fuse_pair(model, near, np.dstack([convert_to_grey(far)] * channel_count)),
                near,
                reference,
            )
            for near, far, reference in scenes
        ]
        colour_percent = [100 * compute_chroma_retention(fused, near) for fused, near, _ in results]
        name = f"Greyscale far, as {encoding}: % of near's colour"
        rows.append(_make_summary_row(name, colour_percent, None, 90))
        gains_db = [_compute_psnr_gain(*result) for result in results]
        rows.append(_make_summary_row("The same: dB over near", gains_db, None, -0.1))
    for name, simulate_camera in PHOTOMETRIC_DEGRADATIONS.items():
        gains_db = [
            _compute_psnr_gain(_fuse_pair(model, near, simulate_camera(far)), near, reference)
            for near, far, reference in scenes
        ]
        mean_cell, min_cell = f"{np.mean(gains_db):.2f}", f"{min(gains_db):.2f}"
        rows.append([f"Far ({name}): dB over near", mean_cell, "", min_cell, "", ""])
    print_table("nyu-synth ground truth with camera degradations", _SUMMARY_HEADER, rows)


def _make_summary_row(
    name: str, values: list[float], mean_target: float | None, min_target: float
) -> Row:
    meets_mean = mean_target is None or bool(np.mean(values) >= mean_target)
    cells = f"{np.mean(values):.2f}", str(mean_target or ""), f"{min(values):.2f}", str(min_target)
    return [name, *cells, format_status(min(values) >= min_target and meets_mean)]


def _report_rendered_rigs(model: str) -> None:
    def evaluate_pairs(
        name: str,
        pairs: list[RigFrame],
        mean_target: float | None,
        min_target: float,
        calibration: RigCalibration | None = None,
    ) -> Row:
        results = [Fuser(model=model).fuse(pair.near, pair.far, calibration) for pair in pairs]
        gains_db = [
            _compute_psnr_gain(result.image, pair.near, pair.sharp)
            for result, pair in zip(results, pairs, strict=True)
        ]
        *cells, status = _make_summary_row(name, gains_db, mean_target, min_target)
        aligned_count = sum(result.aligned for result in results)
        if mean_target and aligned_count < len(pairs):
            status = format_status(False)
        return [*cells, str(aligned_count), status]

    seeds = range(10)
    static = [Rig(seed).render_frame() for seed in seeds]
    dynamic = [Rig(seed, 0.05).render_frame(lag_m=0.04) for seed in seeds]
    dynamic_registered = [Rig(seed, 0).render_frame(lag_m=0.04) for seed in seeds]
    unrelated = [replace(pair, far=static[index - 1].far) for index, pair in enumerate(static)]
    rows = [  # the targets are the results of version 0.2.0, minus 0.3 dB
        evaluate_pairs("Identical cameras, 5 cm apart", static, 3.29, 0.7),
        evaluate_pairs("The same, with moving objects", dynamic, 3.99, 1.68),
        evaluate_pairs("Registered cameras, with moving objects", dynamic_registered, 2.8, 1.1),
        evaluate_pairs("An unrelated second image", unrelated, None, -0.1),
    ]
    for baseline_cm in (5, 9, 12):
        rigs = [Rig(seed, baseline_cm / 100, heterogeneous=True) for seed in seeds]
        pairs = [rig.render_frame() for rig in rigs]
        rows.append(evaluate_pairs(f"Dissimilar cameras, {baseline_cm} cm apart", pairs, 3, -0.1))
        rows.append(evaluate_pairs("The same, calibrated", pairs, 3, -0.1, rigs[0].calibration))
    header = [*_SUMMARY_HEADER[:-1], "Aligned", ""]
    print_table("Ten rendered rigs per case, dB over near", header, rows)


app = typer.Typer(add_completion=False)


@app.command(help=__doc__)
def main(
    model: Annotated[str, typer.Option(help="ONNX file that replaces the shipped model.")] = "",
) -> None:
    _report_no_reference_metrics("lytro", LYTRO_BASELINES, LYTRO_TARGETS, model)
    _report_no_reference_metrics("mffw", MFFW_BASELINES, MFFW_TARGETS, model)
    _report_synthetic_psnr(model)
    _report_camera_degradations(model)
    _report_rendered_rigs(model)


if __name__ == "__main__":
    run_app(app)
