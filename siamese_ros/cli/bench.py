"""`siamese-ros bench`."""

import json
import logging
import os
import platform
from dataclasses import asdict, dataclass, field
from importlib.metadata import distributions
from pathlib import Path
from typing import Annotated, Any

import cv2
import numpy as np
import onnxruntime
import typer
from rich.console import Console
from rich.table import Table

from siamese_ros.cli.build_engines import build_engines
from siamese_ros.cli.options import parse_size
from siamese_ros.errors import BackendError
from siamese_ros.evaluation.timing import TOTAL_STAGE, time_pipeline_transfers
from siamese_ros.evaluation.trials import Trial, compare_trials, run_trial
from siamese_ros.files import replace_path_atomically
from siamese_ros.inference.gpu import Gpu
from siamese_ros.inference.tensorrt_backend import describe_platform
from siamese_ros.simulation.rigs import Rig
from siamese_ros.simulation.sequences import make_block_sequence

logger = logging.getLogger(__name__)

_DEFAULT_SIZE = "1280x720"


@dataclass
class _BenchmarkReport:
    """The benchmark results. The field names are keys of the JSON output."""

    machine: str
    software: str
    gpu: str = ""
    timings: list[dict[str, Any]] = field(default_factory=list)
    comparisons: list[dict[str, Any]] = field(default_factory=list)
    problem: str = ""

    def add_trial(self, trial: Trial, backend: str, size: str) -> None:
        for component, stage_timings in trial.timings.items():
            for stage, timing in stage_timings.items():
                row = {"part": component, "backend": backend, "size": size, "stage": stage}
                self.timings.append(row | asdict(timing))


def benchmark_backends(
    out: Annotated[Path, typer.Option(help="Output JSON file.")] = Path("bench.json"),
    size: Annotated[
        list[str] | None, typer.Option(help=f"Image size. Repeatable. Default: {_DEFAULT_SIZE}.")
    ] = None,
) -> None:
    """Time the matcher and the fuser on each back end, and fail if their outputs differ."""
    image_sizes = {size_text: parse_size(size_text) for size_text in size or [_DEFAULT_SIZE]}
    report = _BenchmarkReport(machine=platform.machine(), software=_format_versions())
    try:
        report.gpu = describe_platform(Gpu())
    except BackendError as error:
        report.problem = str(error)
    logger.info("rendering the synthetic inputs")
    sequence = list(make_block_sequence())
    rig_frames = list(map(Rig(baseline_m=0).render_frame, range(6)))

    for size_text, image_size in image_sizes.items():
        cpu_trial = run_trial(sequence, rig_frames, image_size, "onnxruntime")
        report.add_trial(cpu_trial, "onnxruntime", size_text)
        if report.problem:
            continue
        try:
            build_engines([size_text])
            gpu_trial = run_trial(sequence, rig_frames, image_size, "tensorrt")
            for component, timing in time_pipeline_transfers(image_size).items():
                gpu_trial.timings[component]["transfers alone"] = timing
        except BackendError as error:
            report.problem = str(error)
        else:
            report.add_trial(gpu_trial, "tensorrt", size_text)
            for comparison in compare_trials(cpu_trial, gpu_trial):
                report.comparisons.append({"size": size_text} | asdict(comparison))

    _print_report(report)
    with replace_path_atomically(out) as temporary_path:
        temporary_path.write_text(json.dumps(asdict(report), indent=2) + "\n")
    if report.gpu and report.problem:
        raise BackendError(f"TensorRT does not work on this GPU ({report.gpu})")
    if failures := [row for row in report.comparisons if not row["agree"]]:
        details = ", ".join(f"{row['what']} at {row['size']}" for row in failures)
        raise BackendError(f"TensorRT and ONNX Runtime disagree on {details}")


def _format_versions() -> str:
    installed = distributions(name="siamese_ros")
    version = next((distribution.version for distribution in installed), "from source")
    return (
        f"siamese_ros {version}, Python {platform.python_version()}, NumPy {np.__version__}, "
        f"OpenCV {cv2.__version__}, ONNX Runtime {onnxruntime.__version__}"
    )


def _print_report(report: _BenchmarkReport) -> None:
    print(f"{platform.platform()}, {os.cpu_count()} cores")
    print(report.software)
    print(f"GPU: {report.gpu or 'none in use'}")
    table = Table("Part", "Back end", "Size", "Stage", "Calls", "Median ms", "99% ms")
    for row in report.timings:
        if row["stage"] == TOTAL_STAGE:
            table.add_section()
        cells = (str(row[key]) for key in ("part", "backend", "size", "stage", "calls"))
        table.add_row(*cells, f"{row['median_ms']:.2f}", f"{row['p99_ms']:.2f}")
    Console(width=100).print(table)
    for row in report.comparisons:
        status = "agree" if row["agree"] else "DISAGREE"
        print(f"At {row['size']}, {row['what']} {status}: {row['figures']}")
    if report.problem:
        prefix = "Nothing more" if report.comparisons else "Nothing"
        print(f"{prefix} was compared, because {report.problem}")
