"""Tests `siamese-ros bench` with two backends. The scenarios run in the fake driver's worker."""

import io
import json
from contextlib import redirect_stdout
from dataclasses import replace

import pytest

from siamese_ros.cli import bench
from siamese_ros.errors import BackendError
from test.inference.fake_driver import run_networks_on_host
from test.inference.models import corrupt_weights


def run_bench_scenario(patch, frames, directory, engine_kind):
    patch.setattr(bench, "make_block_sequence", lambda: frames)  # reuses the rendered frames
    if engine_kind != "tensorrt":
        run_networks_on_host(
            patch, corrupt_weights if engine_kind == "corrupt" else lambda model: model
        )
    with redirect_stdout(io.StringIO()) as stdout:
        try:
            bench.benchmark_backends(directory / "bench.json", ["320x200"])
        finally:
            (directory / "stdout.txt").write_text(stdout.getvalue())


@pytest.fixture
def run_bench(run_on_fake_driver, synthetic_frames, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    return lambda frame_count, engine_kind: run_on_fake_driver(
        run_bench_scenario,
        [replace(frame, depth_m=None) for frame in synthetic_frames[:frame_count]],
        tmp_path,
        engine_kind,
    )


def test_bench_mixed_precision_agrees_with_cpu(run_bench, tmp_path):
    assert run_bench(None, "valid") == []
    stdout = (tmp_path / "stdout.txt").read_text()
    assert "GPU: Fake GPU, CUDA 13.0, tensorrt" in stdout
    for quantity in ("closures", "similarities", "fused images"):
        assert f"{quantity} agree" in stdout
    rows = json.loads((tmp_path / "bench.json").read_text())["timings"]
    times = {(r["part"], r["stage"]): r["median_ms"] for r in rows if r["backend"] == "tensorrt"}
    for part in ("matcher", "fuser"):
        assert 0 < times[part, "transfers alone"] < times[part, "whole"]


def test_bench_corrupt_engine_raises(run_bench, tmp_path):
    with pytest.raises(BackendError, match="disagree"):
        run_bench(10, "corrupt")
    stdout = (tmp_path / "stdout.txt").read_text()
    assert "similarities DISAGREE" in stdout
    assert "fused images DISAGREE" in stdout


def test_bench_failed_build_raises_after_report(run_bench, tmp_path):
    with pytest.raises(BackendError, match="does not work"):
        run_bench(10, "tensorrt")
    stdout = (tmp_path / "stdout.txt").read_text()
    assert "onnxruntime" in stdout
    assert "Nothing was compared, because TensorRT's build failed" in stdout
