"""Converts a model for TensorRT: constants folded, the trunk in FP16 and the rest in FP32."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from siamese_ros.inference.model import Model
from siamese_ros.inference.onnx_backend import make_session_options
from siamese_ros.inference.resampling_graph import prepend_resampling_layers

# The exported names of the modules that account for nearly all the computation. The layers before
# and after them stay in FP32: small energies and their roots, sums of squares, and ratios.
_TRUNK_MODULES: dict[str, tuple[str, ...]] = {
    "shallow": ("/backbone", "/head/project/"),
    "matcher": ("/backbone", "/head/"),
    "keypoints": (),  # FP16 would round the logits from which subpixel positions are computed
    "fusion": ("/encoder.", "/decoder."),
}


def convert_to_mixed_precision(model: Model) -> bytes:
    """Return the serialised graph at `model.sizes`, with unchanged inputs and outputs."""
    model = prepend_resampling_layers(model) if model.needs_resampling else model
    folded = onnx.shape_inference.infer_shapes(_fold_constants(model))
    _cast_to_fp16(folded.graph, _find_trunk_tensors(folded.graph, _TRUNK_MODULES[model.kind]))
    return folded.SerializeToString()


def _fold_constants(model: Model) -> onnx.ModelProto:
    """Precompute weights and shapes in FP32. TensorRT requires a layer's weights to be constant."""
    options = make_session_options(model)
    # Higher levels introduce operators that only ONNX Runtime implements.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as directory:
        options.optimized_model_filepath = str(Path(directory, "folded.onnx"))
        onnxruntime.InferenceSession(model.onnx, options, ["CPUExecutionProvider"])
        return onnx.load(options.optimized_model_filepath)


def _find_trunk_tensors(graph: onnx.GraphProto, modules: tuple[str, ...]) -> set[str]:
    """Return the outputs of the layers of `modules`, and of every layer between two of them."""
    layers = [
        (any(m in node.name for m in modules), node.input, node.output) for node in graph.node
    ]
    reversed_layers = [(is_seed, outputs, inputs) for is_seed, inputs, outputs in reversed(layers)]
    module_outputs = {name for is_seed, _, outputs in layers if is_seed for name in outputs}
    return _find_reachable(layers) & (_find_reachable(reversed_layers) | module_outputs)


def _find_reachable(layers: Iterable[tuple[bool, Iterable[str], Iterable[str]]]) -> set[str]:
    """Return the tensors downstream of the seeds among `layers` (is_seed, inputs, outputs)."""
    reachable: set[str] = set()
    for is_seed, inputs, outputs in layers:
        if is_seed or not reachable.isdisjoint(inputs):
            reachable.update(filter(None, outputs))
    return reachable


def _cast_to_fp16(graph: onnx.GraphProto, trunk: set[str]) -> None:
    """Convert the layers that output `trunk` to FP16, and remove unused casts and weights."""
    weights = {weight.name: weight for weight in graph.initializer}
    value_infos = (*graph.input, *graph.value_info, *graph.output)
    types = {info.name: info.type.tensor_type.elem_type for info in value_infos}
    types |= {name: weight.data_type for name, weight in weights.items()}
    fp32_names = {name for name, data_type in types.items() if data_type == TensorProto.FLOAT}
    nodes, fp16_names = [], {}

    def get_fp16_tensor(name: str) -> str:
        if name not in fp16_names:
            fp16_names[name] = fp16_name = f"{name}/fp16"
            if name in weights:
                values = numpy_helper.to_array(weights[name]).astype(np.float16)
                weights[fp16_name] = numpy_helper.from_array(values, fp16_name)
            else:
                nodes.append(helper.make_node("Cast", [name], [fp16_name], to=TensorProto.FLOAT16))
        return fp16_names[name]

    for node in graph.node:
        fp32_casts = []
        if not trunk.isdisjoint(node.output):
            # The scales of a Resize are FP32, regardless of the type of its data input.
            for index, name in enumerate(node.input[: 1 if node.op_type == "Resize" else None]):
                node.input[index] = get_fp16_tensor(name) if name in fp32_names else name
            for index, name in enumerate(node.output):
                if name in fp32_names:
                    node.output[index] = fp16_names[name] = fp16_name = f"{name}/fp16"
                    fp32_casts.append(helper.make_node("Cast", [fp16_name], [name], to=types[name]))
        nodes += [node, *fp32_casts]

    used = {name for node in nodes for name in node.input} | {info.name for info in graph.output}
    used_nodes = [node for node in nodes if not used.isdisjoint(node.output)]
    used_weights = [weight for name, weight in weights.items() if name in used]
    graph.CopyFrom(
        helper.make_graph(used_nodes, graph.name, graph.input, graph.output, used_weights)
    )
