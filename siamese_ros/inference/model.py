"""Loads an ONNX model, with its input specifications and metadata."""

import base64
import hashlib
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import onnxruntime

from siamese_ros.errors import InputError

MODEL_DIRECTORY = Path(__file__).parent.parent / "models"

_DTYPES: dict[str, type] = {"tensor(float)": np.float32, "tensor(uint8)": np.uint8}


@dataclass(frozen=True)
class InputSpec:
    """The shape and dtype of a model input. A dynamic axis has a name instead of a size."""

    axes: tuple[int | str, ...]
    dtype: type


@dataclass(frozen=True, eq=False)
class Model:
    """A network with named inputs and outputs. `id` is a hash of its content.

    `sizes` fixes the dynamic axes by name, as TensorRT requires. If `needs_resampling`, the backend
    runs the `resampling` module's step first.
    A matcher's graph runs from the early exit to the final exit. The graph up to the early exit,
    `shallow`, is stored in the file's metadata, because neither backend can run a subgraph.
    """

    id: str
    kind: str
    inputs: dict[str, InputSpec]
    output_names: tuple[str, ...]
    metadata: dict[str, str] = field(repr=False)
    onnx: bytes = field(repr=False)
    sizes: dict[str, int] = field(default_factory=dict)
    needs_resampling: bool = False
    shallow: "Model | None" = field(default=None, repr=False)

    @classmethod
    def load(cls, kind: str, path: str | Path = "") -> "Model":
        """Load the model of `kind` from `path`, or the bundled one if `path` is empty."""
        path = Path(path).expanduser() if path else MODEL_DIRECTORY / f"{kind}.onnx"
        try:
            return cls._parse_onnx(kind, path.read_bytes(), path)
        except InputError:
            raise
        except Exception as error:  # ONNX Runtime's errors have no more specific base class
            raise InputError(f"cannot load the model {path}: {error}") from error

    @classmethod
    def _parse_onnx(cls, kind: str, onnx: bytes, path: Path) -> "Model":
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(onnx, options, ["CPUExecutionProvider"])
        metadata = session.get_modelmeta().custom_metadata_map
        if metadata.get("kind") != kind:
            raise InputError(f"{path} is not a {kind} model exported by this project's training")
        inputs = {}
        for tensor in session.get_inputs():
            if tensor.type not in _DTYPES:
                raise InputError(
                    f"input {tensor.name!r} of {path} is a {tensor.type}; "
                    f"expected {' or '.join(_DTYPES)}"
                )
            inputs[tensor.name] = InputSpec(tuple(tensor.shape), _DTYPES[tensor.type])
        output_names = tuple(output.name for output in session.get_outputs())
        encoded = metadata.pop("shallow", None)
        shallow = cls._parse_onnx("shallow", base64.b64decode(encoded), path) if encoded else None
        model_id = hashlib.sha256(onnx).hexdigest()[:16]
        return cls(model_id, kind, inputs, output_names, metadata, onnx, shallow=shallow)

    @property
    def graphs(self) -> "list[Model]":
        """The graphs in execution order. Every graph needs a separate engine."""
        return [self.shallow, self] if self.shallow else [self]

    def fix_axes(self, **sizes: int) -> "Model":
        """Return a copy of the model with its dynamic axes fixed to `sizes`."""
        return replace(self, sizes=sizes)

    def get_input_shape(self, name: str) -> tuple[int, ...]:
        """Return the shape of the input `name`, whose dynamic axes must be in `sizes`."""
        axes = self.inputs[name].axes
        return tuple(axis if isinstance(axis, int) else self.sizes[axis] for axis in axes)
