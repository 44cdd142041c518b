"""Measure the inference engines against eager PyTorch, on the CPU and any available GPU."""

import cv2
import numpy as np
import torch

from benchmarks.figures import format_status, print_table
from siamese_ros.arrays import downscale_to_grey
from siamese_ros.blas import limit_blas_threads
from siamese_ros.errors import BackendError
from siamese_ros.evaluation.timing import time_calls, time_pipeline_transfers
from siamese_ros.fusion import Fuser
from siamese_ros.fusion.layout import Layout
from siamese_ros.inference import InferenceSettings, Model, check_backend, open_engine
from siamese_ros.inference.validation import render_inputs
from siamese_ros.mapping.features import WORKING_SIDE_PX
from siamese_ros.matching import Matcher
from siamese_ros.simulation.rigs import Rig
from siamese_ros.simulation.sequences import make_block_sequence
from training.fusion import network as fusion
from training.matching import network as matching
from training.matching.encoders import PretrainedEncoder, ShallowHead

_GPU_TARGETS_MS = {
    "Image to similarity": 0.4,
    "Matcher.process": 2,
    "Fusion, 520x520": 0.8,
    "Fusion, 1080p": 3,
}


def _measure_eager_ms(
    network: torch.nn.Module, shapes: list[tuple[int, ...]], device: str
) -> float:
    """Return the median time including transfers from and to host memory, as for an engine."""
    network, inputs = network.to(device).eval(), [torch.rand(shape) for shape in shapes]
    with torch.inference_mode():
        return time_calls(
            lambda: network(*(tensor.to(device) for tensor in inputs))[-1].cpu(), [()] * 15
        ).median_ms


def _measure_engine_ms(model: Model, backend: str) -> float:
    engine = open_engine(model, InferenceSettings(backend=backend))
    return time_calls(engine.run, [(render_inputs(model),)] * 50).median_ms


def _report_inference_times(backend: str, device: str) -> None:
    matcher_graphs = Model.load("matcher").graphs
    fusion_graph = Layout.from_size(520, 520).specialise_model(
        Model.load("fusion"), 3, (520, 520, 3)
    )
    shallow_graph, encoder = matcher_graphs[0], PretrainedEncoder()
    shallow_encoder = torch.nn.Sequential(encoder.backbone[0], ShallowHead())
    image_shape = shallow_graph.get_input_shape("image")
    # The PyTorch module, its input shapes, and the equivalent ONNX graphs.
    cases: dict[str, tuple[torch.nn.Module, list[tuple[int, ...]], list[Model]]] = {
        "Matcher, to the shallow exit": (shallow_encoder, [image_shape], [shallow_graph]),
        "Matcher, to the deep exit": (encoder, [image_shape], matcher_graphs),
        "Matching paper, a pair of 64x64": (matching.PaperNetwork(), [(2, 3, 64, 64)], []),
        "Fusion, 520x520": (fusion.ShippedNetwork(), [(1, 2, 1, 544, 544), (1, 2)], [fusion_graph]),
        "Fusion paper, 256x256": (fusion.PaperNetwork(), [(1, 2, 3, 256, 256)], []),
    }
    rows = []
    for name, (network, shapes, graphs) in cases.items():
        engine_ms = sum(_measure_engine_ms(graph, backend) for graph in graphs)
        eager_ms = _measure_eager_ms(network, shapes, device)
        rows.append([name, f"{engine_ms:.2f}" if engine_ms else "", f"{eager_ms:.2f}"])
    print_table(f"Inference on {device}, median ms", ["Network", backend, "Eager PyTorch"], rows)


def _measure_gpu_times() -> list[tuple[float, float]]:
    """Return the median total time and transfer time in ms, in the order of `_GPU_TARGETS_MS`."""
    inputs = [
        (cv2.resize(frame.image[..., 1], (1241, 376)), frame.stamp_ns)
        for frame in make_block_sequence()
    ]
    with Matcher(backend="tensorrt") as matcher:
        reference = matcher.encode_image(inputs[0][0]).shallow
        transfer_ms = time_pipeline_transfers((1241, 376))["matcher"].median_ms

        def compare_with_reference(image: np.ndarray, _: int) -> None:
            features = matcher.encoder.encode_shallow(downscale_to_grey(image, WORKING_SIDE_PX))
            matcher.stream.compute_similarity(features, features.patches @ reference.patches.T)

        times_ms = [
            (time_calls(limit_blas_threads(compare_with_reference), inputs).median_ms, transfer_ms),
            (time_calls(matcher.process, inputs).median_ms, transfer_ms),
        ]
    pair = Rig(baseline_m=0).render_frame()
    for size in ((520, 520), (1920, 1080)):
        images = cv2.resize(pair.near, size), cv2.resize(pair.far, size)
        median_ms = time_calls(Fuser(backend="tensorrt").fuse, [images] * 50).median_ms
        times_ms.append((median_ms, time_pipeline_transfers(size)["fuser"].median_ms))
    return times_ms


def main() -> None:
    """Run the CPU and GPU benchmarks, and print the results."""
    torch.set_num_threads(1)
    _report_inference_times("onnxruntime", "cpu")
    rows = []
    try:
        check_backend(InferenceSettings(backend="tensorrt"))
    except BackendError:
        for name, target_ms in _GPU_TARGETS_MS.items():
            rows.append([name, "", "", str(target_ms), "unmeasured: no GPU"])
    else:
        _report_inference_times("tensorrt", "cuda" if torch.cuda.is_available() else "cpu")
        for (name, target_ms), (total_ms, transfer_ms) in zip(
            _GPU_TARGETS_MS.items(), _measure_gpu_times(), strict=True
        ):
            status = format_status(total_ms <= target_ms)
            rows.append([name, f"{total_ms:.2f}", f"{transfer_ms:.2f}", str(target_ms), status])
    header = ["Operation", "Ours", "Transfers only", "Target on an H100", ""]
    print_table("On the GPU, median ms", header, rows)


if __name__ == "__main__":
    main()
