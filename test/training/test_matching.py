import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from siamese_ros.evaluation.pairs import sample_evaluation_pairs
from siamese_ros.matching import Matcher
from siamese_ros.matching.feature_extractor import standardise_image
from training.loop import RunConfig
from training.matching.exits import MatcherExits
from training.matching.network import PaperNetwork, flatten_patches
from training.matching.shipped import train_from_photos


def test_matcher_exits_with_shipped_weights_equal_run_time_outputs(synthetic_frames):
    exits = MatcherExits.from_backbone("")
    exits.load_deep_weights()
    exits.load_shallow_weights()
    deep, shallow = exits.deep.eval(), exits.shallow.eval()
    with Matcher() as matcher, torch.no_grad():
        encodings = [matcher.encode_image(synthetic_frames[index].image) for index in (0, 0, 2, 90)]
        thumbnails = [encoding.shallow.thumbnail for encoding in encodings]
        images = torch.tensor(np.array([standardise_image(image)[None] for image in thumbnails]))
        actual_patches = [encoding.patches for encoding in encodings]
        np.testing.assert_allclose(actual_patches, deep(images)[0], atol=1e-3)
        assert matcher.encoder.model_id == exits.model_id
        patches = flatten_patches(shallow.encoder(deep.encoder.encode_trunk(images)))
        weights = shallow.compute_patch_weights(images)
        similarity, divergence = shallow.compare_patches(patches[1:], patches[[0] * 3], weights[1:])
        results = [matcher.compute_similarity(encoding, encodings[0]) for encoding in encodings[1:]]
    np.testing.assert_allclose([result.value for result in results], similarity, atol=1e-3)
    np.testing.assert_allclose([result.divergence for result in results], divergence, atol=1e-3)


@pytest.mark.parametrize("plain_kl", [False, True])
def test_paper_network_has_16_patches_and_unit_self_similarity(plain_kl):
    network = PaperNetwork(plain_kl=plain_kl)
    assert network(torch.zeros(2, 3, 64, 64))[0].shape[:2] == (2, 16)
    assert all(
        layer.padding == (0, 0) for layer in network.modules() if isinstance(layer, torch.nn.Conv2d)
    )
    patches, weights = torch.eye(16)[None], torch.ones(1, 16)
    self_similarity = network.compare_patches(patches, patches, weights)[0].item()
    assert self_similarity == pytest.approx(1, abs=1e-3)
    # The XOR masks displace every patch by a Manhattan distance of 1 and of 4.
    divergence_1, divergence_4 = (
        network.compare_patches(patches, patches[:, torch.arange(16) ^ mask], weights)[1].item()
        for mask in (1, 10)
    )
    assert divergence_4 == pytest.approx(divergence_1 if plain_kl else 4 * divergence_1, rel=1e-2)


def test_evaluation_pairs_respect_time_offset_ranges():
    stamps_ns = np.random.default_rng(0).integers(1, 2 * 10**8, 300).cumsum()
    positive_ns, negative_ns, hard_ns = (
        stamps_ns[pairs[:, 0]] - stamps_ns[pairs[:, 1]]
        for pairs in sample_evaluation_pairs(stamps_ns)
    )
    assert 0 < positive_ns.min() <= positive_ns.max() < 5e8 <= min(negative_ns.min(), hard_ns.min())
    assert hard_ns.max() < 2e9 < negative_ns.max()


def run_training_command(*arguments):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.run(
        [sys.executable, "-m", "training", *map(str, arguments)],
        capture_output=True,
        text=True,
        env=environment,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_fine_tune_matcher_on_two_devices_exports_loadable_model(
    sequence_directory, synthetic_frames, tmp_path
):
    options = ("--steps", 2, "--batch", 2, "--devices", 2, "--out", tmp_path)
    stdout = run_training_command("matcher", "--data", sequence_directory, *options)
    assert stdout.count("Tested on 38 held-out frames") == 1
    assert "too short for a significance test" in stdout.splitlines()[-1]
    with Matcher(model=str(tmp_path / "matcher.onnx")) as tuned, Matcher() as shipped:
        tuned_descriptor = tuned.encode_image(synthetic_frames[0].image).descriptor
        shipped_descriptor = shipped.encode_image(synthetic_frames[0].image).descriptor
    assert 0.9 < tuned_descriptor @ shipped_descriptor < 0.99999
    assert "patch" in next(tmp_path.glob("curves/*/metrics.csv")).read_text()


def test_train_from_photos_ranks_adjacent_frame_above_distant_frame(
    sequence_directory, synthetic_frames, tmp_path
):
    config = RunConfig(tmp_path, step_count=1, batch_size=2)
    train_from_photos(config, [sequence_directory], backbone_directory="", keep_deep=False)
    with Matcher(model=str(tmp_path / "matcher.onnx")) as matcher:
        query, adjacent, distant = (
            matcher.encode_image(synthetic_frames[index].image) for index in (0, 1, 90)
        )
        assert (
            matcher.compute_similarity(query, adjacent).value
            > matcher.compute_similarity(query, distant).value
        )
