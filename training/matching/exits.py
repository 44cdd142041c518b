"""Serialisation of the matcher's two exits, as weights for fine-tuning and as an ONNX model."""

import base64
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save, save_file
from torch import Tensor, nn

from siamese_ros.mapping.features import INPUT_SIZE
from training.export import export_onnx
from training.matching.encoders import PretrainedEncoder, ShallowHead
from training.matching.network import ShippedNetwork, flatten_patches

DEEP_WEIGHTS_PATH = Path(__file__).with_name("matcher.safetensors")
SHALLOW_WEIGHTS_PATH = Path(__file__).with_name("shallow.safetensors")


@dataclass
class MatcherExits:
    """Both exits. `model_id` identifies the deep weights: a map with that id is not re-encoded."""

    deep: ShippedNetwork
    shallow: ShippedNetwork
    model_id: str = ""

    @classmethod
    def from_backbone(cls, backbone_directory: str) -> "MatcherExits":
        """Create untrained exits on the pretrained backbone."""
        deep = ShippedNetwork(PretrainedEncoder(backbone_directory))
        return cls(deep, ShippedNetwork(ShallowHead()))

    def load_deep_weights(self) -> None:
        """Load the shipped weights of the deep exit, and their `model_id`."""
        self.deep.load_state_dict({**self.deep.state_dict(), **load_file(DEEP_WEIGHTS_PATH)})
        with safe_open(DEEP_WEIGHTS_PATH, "pt") as file:
            self.model_id = file.metadata()["encoding"]

    def load_shallow_weights(self) -> None:
        """Load the shipped weights of the shallow exit."""
        self.shallow.load_state_dict(load_file(SHALLOW_WEIGHTS_PATH))

    def update_model_id(self) -> None:
        """Set `model_id` to a hash of the deep exit's weights. Call this after training them."""
        self.model_id = hashlib.sha256(save(_get_trained_weights(self.deep))).hexdigest()[:16]

    def save_model(self, directory: Path) -> None:
        """Write the weights of both exits and `matcher.onnx` to `directory`."""
        deep_weights = _get_trained_weights(self.deep)
        save_file(deep_weights, directory / DEEP_WEIGHTS_PATH.name, {"encoding": self.model_id})
        save_file(_get_trained_weights(self.shallow), directory / SHALLOW_WEIGHTS_PATH.name)
        encoder, linear = self.deep.encoder.eval(), self.shallow.similar
        image = torch.randn(1, 1, *INPUT_SIZE[::-1], generator=torch.Generator().manual_seed(0))
        output_names, shallow_path = ["patches", "texture", "features"], directory / "shallow.onnx"
        shallow_graph = _ShallowGraph(encoder, self.shallow)
        export_onnx(shallow_graph, image, output_names, {"kind": "shallow"}, shallow_path)
        metadata = {
            "kind": "matcher",
            "shallow": base64.b64encode(shallow_path.read_bytes()).decode(),
            "encoding": self.model_id,
            "sigma": str(self.shallow.sigma),
            "similar_weights": json.dumps((linear.weight[0] / linear.in_features).tolist()),
        }
        inputs = {"features": encoder.encode_trunk(image)}
        export_onnx(_DeepGraph(encoder), inputs, ["patches"], metadata, directory / "matcher.onnx")


def _get_trained_weights(network: ShippedNetwork) -> dict[str, Tensor]:
    state = network.state_dict()
    return {name: tensor.contiguous() for name, tensor in state.items() if ".backbone." not in name}


class _ShallowGraph(nn.Module):
    def __init__(self, encoder: PretrainedEncoder, shallow: ShippedNetwork) -> None:
        super().__init__()
        self.encoder, self.head = encoder, shallow.encoder
        self.texture = shallow.compute_patch_weights

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        features = self.encoder.encode_trunk(image)
        return flatten_patches(self.head(features)), self.texture(image), features


class _DeepGraph(nn.Module):
    def __init__(self, encoder: PretrainedEncoder) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, features: Tensor) -> tuple[Tensor]:
        return (flatten_patches(self.encoder.encode_deep(features)),)
