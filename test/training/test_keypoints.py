import numpy as np
import pytest
import torch

from siamese_ros.arrays import convert_to_grey
from siamese_ros.errors import InputError
from siamese_ros.inference import Model
from siamese_ros.inference.onnx_backend import OnnxEngine
from siamese_ros.inference.validation import render_inputs
from siamese_ros.matching.keypoint_extractor import KEYPOINT_INPUT_SIZE, KeypointExtractor
from training.keypoints.convert import convert_checkpoint, export_network
from training.keypoints.network import KEYPOINT_COUNT, KeypointNetwork


@pytest.fixture
def network():
    """Return a network with random weights, scaled so that rounding does not reorder its peaks."""
    torch.manual_seed(0)
    network = KeypointNetwork().eval()
    for module in network.modules():
        if isinstance(module, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(module.weight)
    return network


def test_export_network_has_interface_of_bundled_model(network, tmp_path, registered_pair):
    export_network(network, tmp_path / "keypoints.onnx")
    model, bundled = Model.load("keypoints", tmp_path / "keypoints.onnx"), Model.load("keypoints")
    assert model.inputs == bundled.inputs
    inputs = render_inputs(model)
    outputs, bundled_outputs = OnnxEngine(model).run(inputs), OnnxEngine(bundled).run(inputs)
    assert {name: output.shape for name, output in outputs.items()} == {
        name: output.shape for name, output in bundled_outputs.items()
    }
    assert (np.diff(outputs["logits"]) <= 0).all()
    np.testing.assert_allclose(np.linalg.norm(outputs["descriptors"], axis=1), 1, atol=1e-4)
    extractor = KeypointExtractor(OnnxEngine(model))
    assert len(extractor.extract_keypoints(convert_to_grey(registered_pair.near))) > 100


def test_forward_keeps_points_inside_image_without_peaks(network):
    width, height = KEYPOINT_INPUT_SIZE
    with torch.no_grad():
        points, _, descriptors = network(torch.zeros(1, 1, height, width))
    assert points.shape == (KEYPOINT_COUNT, 2) and descriptors.isfinite().all()
    assert ((points > 0) & (points < torch.tensor([width - 1, height - 1]))).all()


def test_convert_checkpoint_rejects_unknown_or_missing_file(network, tmp_path):
    checkpoint_path, output_directory = tmp_path / "S64.pth", tmp_path / "models"
    with pytest.raises(InputError, match=r"cannot read .*S64\.pth"):
        convert_checkpoint(checkpoint_path, output_directory)
    torch.save(network.state_dict(), checkpoint_path)
    with pytest.raises(InputError, match=r"S64\.pth has the SHA-256 \w{64}; expected"):
        convert_checkpoint(checkpoint_path, output_directory)
    assert not output_directory.exists()
