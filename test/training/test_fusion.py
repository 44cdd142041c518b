import cv2
import numpy as np
import PIL.Image
import pytest
import torch

from siamese_ros.errors import InputError
from siamese_ros.fusion import Fuser
from training.fusion.cameras import sample_rig_pair
from training.fusion.deployed import DeployedNetwork, make_example_inputs
from training.fusion.losses import compute_hybrid_loss
from training.fusion.network import PaperNetwork, ShippedNetwork
from training.fusion.objects import read_masked_photos
from training.fusion.pairs import sample_paper_pair
from training.fusion.paper import VARIANTS, Scale, run_ablations
from training.fusion.rendered import render_masked_photos
from training.fusion.seams import compute_decision_logits, compute_max_gradient
from training.fusion.shipped import train_model
from training.loop import RunConfig


@pytest.fixture
def voc_directory(synthetic_frames, tmp_path):
    for name in ("JPEGImages", "SegmentationObject"):
        (tmp_path / name).mkdir()
    for index in range(13):
        cv2.imwrite(
            str(tmp_path / "JPEGImages" / f"{index}.jpg"), synthetic_frames[10 * index].image
        )
        mask = PIL.Image.fromarray((np.indices((270, 480))[1] < 240).astype(np.uint8))
        mask.putpalette([9, 9, 9, 0, 0, 128])
        if index > 0:  # as in VOC, not every photo has a mask
            mask.save(tmp_path / "SegmentationObject" / f"{index}.png")
    return tmp_path


def test_sample_paper_pair_has_sharp_foreground_in_first_image(voc_directory):
    training, validation = read_masked_photos(voc_directory, grey=False)
    assert (len(training), len(validation)) == (10, 2)
    sample = sample_paper_pair(training, 256, np.random.default_rng(0))
    first_gradient, second_gradient = np.abs(np.diff(sample["pair"], axis=2)).mean(axis=(1, 2))
    assert sample["target_map"][0, 0, [0, -1]].tolist() == [1, 0]
    assert first_gradient[:120].mean() > second_gradient[:120].mean()
    assert first_gradient[136:].mean() < second_gradient[136:].mean()


@pytest.mark.parametrize("variant", VARIANTS)
def test_paper_network_returns_four_full_size_maps_and_all_gradients(variant):
    network_options, loss_names = VARIANTS[variant]
    network = PaperNetwork(4, **network_options)
    stage_logits = network(torch.rand(2, 2, 3, 32, 48))
    assert [logits.shape for logits in stage_logits] == [(2, 1, 32, 48)] * 4
    losses = compute_hybrid_loss(stage_logits, torch.ones(2, 1, 32, 48))
    sum(losses[name] for name in loss_names).backward()
    assert all(parameter.grad is not None for parameter in network.parameters())


def test_deployed_network_logits_equal_trained_network_logits():
    torch.manual_seed(0)
    network, inputs = ShippedNetwork().eval(), make_example_inputs(64, 96)
    grey_images = [
        cv2.cvtColor(inputs[name].numpy() / np.float32(255), cv2.COLOR_BGR2GRAY)
        for name in ("near", "far")
    ]
    inputs["noise"] *= 30  # this noise level disables the additional fine-detail gain
    first, second = torch.tensor(np.array(grey_images))[:, None, None]
    prediction = network.predict_maps(first, second, inputs["noise"][None])
    for reject_mismatches, expected in (
        (1, prediction.focus_logits.maximum(prediction.mismatch_logits)),
        (0, prediction.focus_logits),
    ):
        logits = DeployedNetwork(network)(**inputs | {"wary": torch.tensor([reject_mismatches])})[2]
        torch.testing.assert_close(logits, expected[0, 0], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("difference", "detail", "reject_mismatches", "width_range"),
    [(0, 0, 1, (0, 2)), (30, 20, 1, (0, 2)), (30, 0, 0, (1, 4)), (30, 0, 1, (35, 60))],
)
def test_compute_decision_logits_widens_only_visible_seams(
    difference, detail, reject_mismatches, width_range
):
    logits, cells = torch.full((1, 1, 32, 160), -6.0), torch.ones(1, 1, 8, 40)
    logits[..., :40] = 6
    decision_logits = compute_decision_logits(
        logits,
        offset=torch.zeros(16, 80),
        max_gradient=compute_max_gradient(difference * cells, detail * cells),
        noise_attenuation=torch.ones(1),
        reject_mismatches=reject_mismatches * torch.ones(1),
    )
    weights = decision_logits.sigmoid()[0, 0, 16]
    assert width_range[0] <= ((weights > 0.05) & (weights < 0.95)).sum() <= width_range[1]
    assert weights[:32].min() > 0.99 and weights[110:].max() < 0.01


def test_sample_rig_pair_target_maps_reconstruct_target_image():
    photos, errors, has_mismatch = render_masked_photos(8, seed=0), [], []
    for seed in range(60):
        sample = sample_rig_pair(photos, np.random.default_rng(seed))
        (first, second), (decision, mismatch) = sample["pair"][:, 0], sample["target_maps"]
        unmasked = first + (1 - decision) * (second - first)
        masked = first + (1 - mismatch) * (unmasked - first)
        target = sample["target_image"]
        errors.append([np.mean((image - target) ** 2) for image in (masked, unmasked, first)])
        has_mismatch.append(mismatch.any())
    masked_error, *baseline_errors = np.mean(errors, axis=0)
    assert masked_error < 0.5 * min(baseline_errors)
    assert 0.25 < np.mean(has_mismatch) < 0.6


def test_train_model_exports_model_that_outperforms_averaging(
    voc_directory, registered_pair, tmp_path
):
    train_model(RunConfig(tmp_path / "run", step_count=80, batch_size=4), voc_directory)
    fused = Fuser(model=str(tmp_path / "run" / "fusion.onnx"), align=False).fuse(
        registered_pair.near, registered_pair.far
    )
    average = cv2.addWeighted(registered_pair.near, 0.5, registered_pair.far, 0.5, 0)
    assert cv2.PSNR(fused.image, registered_pair.sharp) > cv2.PSNR(average, registered_pair.sharp)


def test_run_ablations_raises_before_training_without_evaluation_pairs(tmp_path):
    with pytest.raises(InputError, match="lytro has no NN-A"):
        run_ablations(RunConfig(tmp_path, 1, 2), tmp_path, tmp_path / "lytro", Scale(), ["full"])
