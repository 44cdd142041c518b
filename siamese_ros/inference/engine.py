"""The interface of an inference backend."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np


class Engine(Protocol):
    """An executor of one model. It is not thread-safe."""

    @property
    def backend(self) -> str:
        """The backend of the next call: `tensorrt` or `onnxruntime`."""

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return the model's outputs by name. The caller owns the arrays."""
