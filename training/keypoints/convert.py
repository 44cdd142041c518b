"""Converts the published weights of EdgePoint2 S64 to the keypoint model."""

import hashlib
from pathlib import Path

import torch

from siamese_ros.arrays import convert_to_grey, resize_image
from siamese_ros.errors import InputError
from siamese_ros.matching.feature_extractor import standardise_image
from siamese_ros.matching.keypoint_extractor import KEYPOINT_INPUT_SIZE
from siamese_ros.simulation.rigs import Rig
from training.export import export_onnx
from training.keypoints.network import KeypointNetwork

_CHECKPOINT_SHA256 = "a2c7737a85844921a0fded7225cf48c5f596b7eff130abc8711ee5ae5017f097"


def convert_checkpoint(checkpoint_path: Path, output_directory: Path) -> None:
    """Write `keypoints.onnx`. The checkpoint is a pickle, so only the known file is loaded."""
    try:
        digest = hashlib.sha256(checkpoint_path.read_bytes()).hexdigest()
    except OSError as error:
        raise InputError(f"cannot read {checkpoint_path}: {error.strerror}") from error
    if digest != _CHECKPOINT_SHA256:
        raise InputError(
            f"{checkpoint_path} has the SHA-256 {digest}; expected {_CHECKPOINT_SHA256}, "
            "that of EdgePoint2's weights/S64.pth"
        )
    tensors = torch.load(checkpoint_path, "cpu", weights_only=True).values()
    network = KeypointNetwork()
    network.load_state_dict(dict(zip(network.state_dict(), tensors, strict=True)))
    output_directory.mkdir(parents=True, exist_ok=True)
    export_network(network, output_directory / "keypoints.onnx")


def export_network(network: KeypointNetwork, path: Path) -> None:
    """Export `network`, and check it on a rendered image."""
    grey = resize_image(convert_to_grey(Rig().render_frame().near), KEYPOINT_INPUT_SIZE)
    image = torch.from_numpy(standardise_image(grey))[None, None]
    export_onnx(network, image, ["points", "logits", "descriptors"], {"kind": "keypoints"}, path)
