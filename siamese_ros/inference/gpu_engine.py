"""The GPU backend: uploads the inputs, runs the network and downloads the outputs."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from siamese_ros.inference.gpu import Buffer, Gpu
from siamese_ros.inference.model import Model


class Network(Protocol):
    """A network that is loaded on a GPU, with one buffer per input and output."""

    buffers: dict[str, Buffer]

    def enqueue_inference(self) -> None:
        """Enqueue one inference from the input buffers to the output buffers, on the device."""


class GpuEngine:
    """An engine that runs a network and its transfers as one CUDA graph, if capture succeeds."""

    backend = "tensorrt"

    def __init__(self, model: Model, network: Network, gpu: Gpu) -> None:
        self._inputs = {name: network.buffers[name] for name in model.inputs}
        self._outputs = {name: network.buffers[name] for name in model.output_names}
        self._network, self._gpu = network, gpu  # keeps the graph's memory alive

        def enqueue_all() -> None:
            for name in model.inputs:
                gpu.upload_buffer(network.buffers[name])
            network.enqueue_inference()
            for name in model.output_names:
                gpu.download_buffer(network.buffers[name])

        self._enqueue = gpu.capture_graph(enqueue_all)

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        for name, buffer in self._inputs.items():
            np.copyto(buffer.host, inputs[name])
        self._gpu.run(self._enqueue)
        return {name: output.host.copy() for name, output in self._outputs.items()}
