"""ONNX export of a trained network, validated against PyTorch."""

import io
from pathlib import Path

import numpy as np
import onnx
import torch

from siamese_ros.files import replace_path_atomically
from siamese_ros.inference import Model
from siamese_ros.inference.onnx_backend import OnnxEngine


def export_onnx(
    network: torch.nn.Module,
    example_inputs: torch.Tensor | dict[str, torch.Tensor],
    output_names: list[str],
    metadata: dict[str, str],
    path: Path,
    dynamic_axes: dict[str, dict[int, str]] | None = None,
) -> None:
    """Export `network` to `path`, and check that ONNX Runtime reproduces its outputs.

    `example_inputs` is either one tensor, named "image", or named tensors in argument order.
    `metadata["kind"]` determines which node may load the file.
    """
    inputs = example_inputs if isinstance(example_inputs, dict) else {"image": example_inputs}
    network.eval()
    buffer = io.BytesIO()
    # The TorchScript exporter writes opset 17, which every supported TensorRT version parses.
    torch.onnx.export(
        network,
        tuple(inputs.values()),
        buffer,
        input_names=list(inputs),
        output_names=output_names,
        dynamic_axes=dynamic_axes,
        opset_version=17,
        dynamo=False,
    )
    graph = onnx.load_from_string(buffer.getvalue())
    onnx.helper.set_model_props(graph, metadata)
    onnx.checker.check_model(graph, full_check=True)
    with replace_path_atomically(path) as temporary_path, torch.no_grad():
        temporary_path.write_bytes(graph.SerializeToString())
        engine = OnnxEngine(Model.load(metadata["kind"], temporary_path))
        outputs = engine.run({name: tensor.numpy() for name, tensor in inputs.items()})
        for actual, expected in zip(outputs.values(), network(*inputs.values()), strict=True):
            atol = 1 if actual.dtype == np.uint8 else 1e-3
            np.testing.assert_allclose(np.float32(actual), expected.numpy(), atol=atol, rtol=1e-3)
    print(f"wrote {path}")
