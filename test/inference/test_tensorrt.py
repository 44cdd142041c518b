import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest

pytest.importorskip("onnx", reason="needs the gpu extra")

import onnx

from siamese_ros import stopping
from siamese_ros.errors import BackendError, InputError
from siamese_ros.fusion.layout import Layout
from siamese_ros.inference import InferenceSettings, Model, open_engine
from siamese_ros.inference.onnx_backend import OnnxEngine
from siamese_ros.inference.precision import convert_to_mixed_precision
from siamese_ros.inference.tensorrt_build import build_plan, import_tensorrt
from siamese_ros.inference.validation import render_inputs, validate_engine_outputs
from test.inference.models import corrupt_weights, load_test_model, make_mixed_precision_model
from test.inference.test_backends import get_gpu_error

FP16_MODEL_NAMES = ["shallow", "matcher", "fusion", "grey far"]

needs_gpu = pytest.mark.skipif(bool(get_gpu_error()), reason=get_gpu_error())


@pytest.fixture(params=[*FP16_MODEL_NAMES, "keypoints"])
def model(request, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return (
        load_test_model("fusion", 1)
        if request.param == "grey far"
        else load_test_model(request.param)
    )


def test_build_plan_compiles_model(model):
    if pytest.importorskip("tensorrt_rtx") is not import_tensorrt()[0] and get_gpu_error():
        pytest.skip("only TensorRT for RTX builds without a GPU")
    assert len(build_plan(model, for_current_gpu=False)) > len(model.onnx) / 3


def test_build_plan_shutdown_request_terminates_child(monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    children = Path(f"/proc/self/task/{threading.get_native_id()}/children")
    initial_children = children.read_text()
    monkeypatch.setattr(stopping, "requested", False)

    def request_stop():
        deadline = time.monotonic() + 20
        while children.read_text() == initial_children and time.monotonic() < deadline:
            time.sleep(0.01)
        stopping.requested = True

    with ThreadPoolExecutor(1) as thread, pytest.raises(BackendError, match="was cancelled"):
        thread.submit(request_stop)
        build_plan(load_test_model("matcher"), for_current_gpu=False)
    assert children.read_text() == initial_children


def test_convert_to_mixed_precision_passes_validation(model):
    converted = make_mixed_precision_model(model)
    onnx.checker.check_model(converted.onnx, full_check=True)
    validate_engine_outputs(OnnxEngine(converted), model)


@pytest.mark.parametrize("model", FP16_MODEL_NAMES, indirect=True)
def test_convert_to_mixed_precision_folds_weights_and_casts_only_trunk(model):
    graph = onnx.shape_inference.infer_shapes(
        onnx.load_from_string(convert_to_mixed_precision(model))
    ).graph
    initialisers = {weight.name for weight in graph.initializer}
    convolutions = [node for node in graph.node if node.op_type == "Conv"]
    assert all(initialisers.issuperset(node.input[1:]) for node in convolutions)

    fp16_tensors = {
        info.name
        for info in graph.value_info
        if info.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
    }
    fp16_operators = [node.op_type for node in graph.node if node.output[0] in fp16_tensors]
    min_fraction = 0.65 if model.kind == "fusion" else 0.85
    assert fp16_operators.count("Conv") > min_fraction * len(convolutions)
    fp32_only = {"ReduceL2", "Div", "Sqrt", "GridSample", "Tanh", "Sigmoid"}
    assert not fp32_only.intersection(fp16_operators)
    assert fp16_operators.count("Cast") <= 2  # casts at the input only, with no round trips


def test_convert_to_mixed_precision_keypoint_model_stays_fp32():
    graph = onnx.load_from_string(convert_to_mixed_precision(load_test_model("keypoints"))).graph
    types = {weight.data_type for weight in graph.initializer}
    assert onnx.TensorProto.FLOAT in types
    assert onnx.TensorProto.FLOAT16 not in types


def test_convert_to_mixed_precision_unnamed_layers_stay_fp32():
    model = load_test_model("matcher")
    graph = onnx.load_from_string(model.onnx)
    for node in graph.graph.node:
        node.name = ""
    mixed = onnx.load_from_string(
        convert_to_mixed_precision(replace(model, onnx=graph.SerializeToString()))
    )
    types = {weight.data_type for weight in mixed.graph.initializer}
    assert onnx.TensorProto.FLOAT in types
    assert onnx.TensorProto.FLOAT16 not in types


def test_validate_engine_outputs_rejects_corrupt_weights(model):
    with pytest.raises(BackendError, match="differs"):
        validate_engine_outputs(OnnxEngine(corrupt_weights(model)), model)


def test_validate_engine_outputs_ignores_keypoint_order():
    class ReorderingEngine(OnnxEngine):
        def run(self, inputs):
            outputs = super().run(inputs)
            return outputs | {name: outputs[name][::-1] for name in self.reordered_names}

    model = load_test_model("keypoints")
    engine = ReorderingEngine(model)
    engine.reordered_names = ["points", "logits", "descriptors"]
    validate_engine_outputs(engine, model)
    engine.reordered_names = ["points", "logits"]
    with pytest.raises(BackendError, match="'descriptors' differs"):
        validate_engine_outputs(engine, model)


def test_render_inputs_has_regions_in_focus_in_both_images():
    model = Layout.from_size(1280, 720).specialise_model(Model.load("fusion"), 3, (720, 1280, 3))
    logits = OnnxEngine(model).run(render_inputs(model))["logits"]
    assert min((logits > 2).mean(), (logits < -2).mean()) > 0.05


@pytest.mark.parametrize("far_channels", [1, 3])
def test_resampling_layers_match_opencv(far_channels):
    model = load_test_model("fusion", far_channels)
    inputs, rng = render_inputs(model), np.random.default_rng(0)
    inputs["grid"] = inputs["grid"] @ np.float32([[1.05, 0.02], [-0.03, 0.9]]) + np.float32(4)
    inputs["gain"] = rng.uniform(0.8, 1.1, inputs["gain"].shape).astype(np.float32)
    inputs["curve"] = 55 + 200 * (inputs["curve"] / 255) ** 0.8
    inputs["mix"] = np.float32(0.7 * inputs["mix"] + rng.uniform(0, 0.05, inputs["mix"].shape))
    inputs["far"] = np.uint8(np.clip(2.0 * inputs["far"] - 70, 0, 255))
    if far_channels == 1:
        inputs["spectrum"] = np.float32([[-0.2, 0.3, 0.9]])
    inputs["last_logits"][:], inputs["rate"][:] = -6, 0  # selects far at every pixel
    cpu, gpu = (
        OnnxEngine(variant).run(inputs) for variant in (model, make_mixed_precision_model(model))
    )
    assert cpu["image"].dtype == cpu["decision"].dtype == np.uint8
    assert not cpu["decision"].any()
    assert cv2.PSNR(cpu["image"], gpu["image"]) > 48 > 20 > cv2.PSNR(cpu["image"], inputs["near"])


@needs_gpu
def test_open_engine_on_gpu_is_valid_when_built_cached_and_rebuilt(model, tmp_path):
    for should_truncate in (False, True, False):
        engine = open_engine(model, InferenceSettings(backend="tensorrt"))
        assert engine.backend == "tensorrt"
        validate_engine_outputs(engine, model)
        (cached,) = tmp_path.glob("siamese_ros/*.engine")
        is_rtx = import_tensorrt()[0].__name__ == "tensorrt_rtx"
        assert cached.with_suffix(".kernels").exists() == is_rtx
        if should_truncate:
            cached.write_bytes(cached.read_bytes()[:1000])


def test_load_model_unsupported_input_type_raises(tmp_path):
    graph = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17], metadata_props: ["kind": "fusion"]>'
        "copy (double[1] image) => (double[1] logits) {logits = Identity(image)}"
    )
    onnx.save(graph, tmp_path / "double.onnx")
    with pytest.raises(InputError, match=r"is a tensor\(double\)"):
        Model.load("fusion", tmp_path / "double.onnx")
