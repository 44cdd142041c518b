import numpy as np
import torch

from siamese_ros.inference import Model
from training.export import export_onnx


class GainModule(torch.nn.Module):
    def forward(self, image, gain):
        return ((image.float() * gain).clamp(0, 255).to(torch.uint8),)


def test_export_onnx_preserves_input_names_and_dtypes(tmp_path):
    example_inputs = {
        "image": torch.arange(24, dtype=torch.uint8).view(4, 6),
        "gain": torch.ones(4, 1) * 20,
    }
    path = tmp_path / "model.onnx"
    export_onnx(GainModule(), example_inputs, ["output"], {"kind": "fusion"}, path)
    dtypes = {name: spec.dtype for name, spec in Model.load("fusion", path).inputs.items()}
    assert dtypes == {"image": np.uint8, "gain": np.float32}
