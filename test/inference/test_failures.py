"""Tests GPU failures on a fake driver. The `check_…` scenarios run in its worker process."""

import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from siamese_ros.errors import BackendError
from siamese_ros.fusion import Fuser
from siamese_ros.inference import InferenceSettings, open_engine
from siamese_ros.inference.tensorrt_build import import_tensorrt
from siamese_ros.inference.validation import validate_engine_outputs
from siamese_ros.matching import Matcher
from test.inference.fake_driver import read_counter, run_networks_on_host
from test.inference.models import load_test_model

AUTO, TENSORRT = InferenceSettings(), InferenceSettings(backend="tensorrt")


def check_engine_run(patch, model, failing_call, expected_launches):
    run_networks_on_host(patch)
    patch.setenv("FAKE_CUDA_FAILING_CALL", failing_call)
    gc.collect()
    initial_launches = read_counter("graph_launch_count")
    initial_allocations = read_counter("allocation_count")
    engine = open_engine(model, AUTO)
    with ThreadPoolExecutor(1) as thread:  # as in a node
        thread.submit(validate_engine_outputs, engine, model).result()
    assert engine.backend == "tensorrt"
    assert read_counter("graph_launch_count") - initial_launches == expected_launches
    del engine
    assert read_counter("allocation_count") == initial_allocations


@pytest.mark.parametrize("kind", ["fusion", "keypoints"])
def test_gpu_engine_launches_one_graph_and_frees_memory(run_on_fake_driver, kind):
    assert run_on_fake_driver(check_engine_run, load_test_model(kind), "", 1) == []


@pytest.mark.parametrize(
    "failing_call",
    ["cuStreamBeginCapture", "capture", "cuStreamEndCapture", "cuGraphInstantiateWithFlags"],
)
def test_gpu_engine_failed_capture_runs_without_graph(run_on_fake_driver, failing_call):
    (warning,) = run_on_fake_driver(check_engine_run, load_test_model("fusion"), failing_call, 0)
    assert "without a CUDA graph" in warning


def check_runtime_fallback(patch, rig, failing_call):
    run_networks_on_host(patch)
    near, far = rig.near[:128, :192], rig.far[:128, :192]
    fuser, tensorrt_fuser = Fuser(align=False), Fuser(align=False, backend="tensorrt")
    with Matcher() as matcher:
        matcher.process(rig.near, 1)
        fused = fuser.fuse(near, far).image
        tensorrt_fuser.fuse(near, far)
        assert matcher.encoder.backend == fuser.backend == "tensorrt"
        patch.setenv("FAKE_CUDA_FAILING_CALL", failing_call)
        for stamp_ns in (2, 3):
            assert matcher.process(rig.near, stamp_ns).similarity.value > 0.95
            np.testing.assert_allclose(fuser.fuse(near, far).image, fused, atol=1)
        assert matcher.encoder.backend == fuser.backend == "onnxruntime"
    with pytest.raises(BackendError, match=failing_call):
        tensorrt_fuser.fuse(near, far)


@pytest.mark.parametrize(
    "failing_call", ["cuCtxSetCurrent", "cuGraphLaunch", "cuStreamSynchronize"]
)
def test_run_failed_launch_falls_back_to_cpu_without_frame_loss(
    run_on_fake_driver, registered_pair, failing_call
):
    matcher_warning, fuser_warning = run_on_fake_driver(
        check_runtime_fallback, registered_pair, failing_call
    )
    expected = f"shallow model on ONNX Runtime (CPU), because the GPU failed: {failing_call}"
    assert expected in matcher_warning
    assert "fusion model on ONNX Runtime" in fuser_warning


def check_startup_fallback(patch, environment, missing_modules):
    for name, value in environment.items():
        patch.setenv(name, value)
    for module in missing_modules:
        patch.setitem(sys.modules, module, None)
    import_tensorrt.cache_clear()
    assert open_engine(load_test_model("matcher"), AUTO).backend == "onnxruntime"
    with pytest.raises(BackendError):
        open_engine(load_test_model("matcher"), TENSORRT)


@pytest.mark.parametrize(
    ("environment", "missing_modules", "cause"),
    [
        ({}, ["cuda.bindings"], "`gpu` extra"),
        ({}, ["tensorrt", "tensorrt_rtx"], "TensorRT cannot be imported"),
        ({"FAKE_CUDA_FAILING_CALL": "cuInit"}, [], "driver failed to initialise"),
        ({"FAKE_CUDA_FAILING_CALL": "cuDevicePrimaryCtxRetain"}, [], "cuDevicePrimaryCtxRetain"),
    ],
)
def test_open_engine_unusable_gpu_logs_warning(
    run_on_fake_driver, environment, missing_modules, cause
):
    (warning,) = run_on_fake_driver(check_startup_fallback, environment, missing_modules)
    assert "ONNX Runtime (CPU)" in warning
    assert cause in warning


def test_open_engine_without_gpu_logs_no_warning(run_on_fake_driver):
    assert run_on_fake_driver(check_startup_fallback, {"CUDA_VISIBLE_DEVICES": ""}, []) == []


def check_failed_build(patch):
    """Run the real TensorRT, whose build fails because the fake driver is incomplete."""
    model = load_test_model("fusion")
    for _ in range(2):
        assert open_engine(model, AUTO).backend == "onnxruntime"
    assert not list(Path(os.environ["XDG_CACHE_HOME"]).rglob("*.engine"))
    patch.setenv("FAKE_CUDA_ABORT", "1")
    with pytest.raises(BackendError, match=r"^TensorRT's build failed: Aborted"):
        open_engine(model, TENSORRT)


def test_open_engine_caches_build_failure_and_isolates_crash(run_on_fake_driver):
    pytest.importorskip("tensorrt_rtx")
    first_warning, second_warning = run_on_fake_driver(check_failed_build)
    assert "because TensorRT's build failed" in first_warning
    assert "because an earlier build failed" in second_warning
    assert first_warning.endswith(second_warning[-50:])


def check_compute_capability(patch, capability):
    patch.setenv("FAKE_CUDA_COMPUTE_CAPABILITY", capability)
    assert open_engine(load_test_model("shallow"), AUTO).backend == "onnxruntime"


@pytest.mark.parametrize(("capability", "is_data_centre"), [("90", True), ("89", False)])
def test_open_engine_on_data_centre_gpu_recommends_tensorrt(
    run_on_fake_driver, capability, is_data_centre
):
    if pytest.importorskip("tensorrt_rtx") is not import_tensorrt()[0]:
        pytest.skip("tensorrt is installed")
    (warning,) = run_on_fake_driver(check_compute_capability, capability)
    assert "build failed" in warning
    assert ("`pip install tensorrt`" in warning) == is_data_centre
