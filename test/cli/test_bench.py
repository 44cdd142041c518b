import json

import pytest

from siamese_ros.fusion import Fuser
from siamese_ros.matching import Matcher
from test.cli.commands import run_expecting_error, run_expecting_success
from test.inference.test_backends import get_gpu_error


def test_bench_reports_stage_timings_and_comparisons(tmp_path):
    stdout = run_expecting_success("bench", "--size", "320x240", "--out", tmp_path / "bench.json")
    rows = json.loads((tmp_path / "bench.json").read_text())["timings"]
    cpu_rows = [row for row in rows if row["backend"] == "onnxruntime"]
    total_ms = {(row["part"], row["stage"]): row["calls"] * row["mean_ms"] for row in cpu_rows}
    for component, pipeline_class in (("matcher", Matcher), ("fuser", Fuser)):
        for stage in pipeline_class.STAGES:
            assert 0 < total_ms[component, stage] < total_ms[component, "whole"]
            assert stage in stdout
    assert ("Nothing was compared, because" in stdout) == bool(get_gpu_error())
    assert ("closures agree" in stdout) != bool(get_gpu_error())


@pytest.mark.skipif(not get_gpu_error(), reason="TensorRT is available")
def test_build_engines_reports_missing_gpu_and_invalid_size():
    assert "GPU" in run_expecting_error("build-engines")
    assert "1280x720" in run_expecting_error("build-engines", "--size", "720p")
