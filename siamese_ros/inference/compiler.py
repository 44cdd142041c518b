"""Compiles ONNX to a TensorRT plan, with one code path for TensorRT 10, 11 and TensorRT for RTX.

It runs as a separate process: python -m siamese_ros.inference.compiler MODEL PLAN [--any-gpu]
"""

import sys
from pathlib import Path

from siamese_ros.inference.tensorrt_build import get_major_version, import_tensorrt


def main(onnx_path: str, plan_path: str, *flags: str) -> None:
    """Compile `onnx_path` to a strongly typed plan at `plan_path`, or exit with the error."""
    trt, logger = import_tensorrt()
    builder = trt.Builder(logger)
    network_flags = 0  # TensorRT 11 and TensorRT for RTX have only strongly typed networks
    if trt.__name__ == "tensorrt" and get_major_version(trt) == 10:
        network_flags = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    network = builder.create_network(network_flags)
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(Path(onnx_path).read_bytes()):
        sys.exit(f"cannot parse the model: {parser.get_error(0)}")
    config = builder.create_builder_config()
    if trt.__name__ == "tensorrt_rtx":
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # for CUDA graph capture
        if "--any-gpu" not in flags:  # that flag targets all RTX GPUs from Ampere on
            config.num_compute_capabilities = 1
            config.set_compute_capability(trt.ComputeCapability.CURRENT, 0)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        sys.exit(1)  # the logger has reported the cause
    Path(plan_path).write_bytes(plan)


if __name__ == "__main__":
    main(*sys.argv[1:])
