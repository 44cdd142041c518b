"""Training of the shipped fusion model."""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader

from training.export import export_onnx
from training.fusion.cameras import sample_rig_pair
from training.fusion.deployed import (
    DYNAMIC_AXES,
    OUTPUT_NAMES,
    DeployedNetwork,
    make_example_inputs,
)
from training.fusion.losses import compute_ssim_loss
from training.fusion.muon import Muon
from training.fusion.network import ShippedNetwork, upsample_2x
from training.fusion.objects import read_masked_photos
from training.fusion.rendered import render_masked_photos
from training.loop import RunConfig, Task, train_task

_MSE_FLOOR = (1 / 255) ** 2
_RENDERED_IMAGES_PER_PHOTO = 0.2
_RENDERED_ONLY_COUNTS = (600, 60)  # training and validation images, if there are no photos


class ShippedTask(Task):
    """A task with the paper's loss on M, BCE on the mismatch, and the fused image's log MSE."""

    learning_rate = 6e-3
    _validation_batches: list | None = None

    def compute_losses(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        coarse_logits, logits = self.network(batch["pair"], batch["noise"])
        target = functional.avg_pool2d(batch["target_maps"], 2)
        # Relative sharpness is undefined where the images have different content.
        valid = 1 - target[:, 1:]
        weights = torch.cat([valid, torch.ones_like(valid)], 1)
        compute_bce = functional.binary_cross_entropy_with_logits
        coarse_target, coarse_weights = (functional.avg_pool2d(x, 4) for x in (target, weights))

        first, second = batch["pair"].unbind(1)
        fused = second + upsample_2x(logits.amax(1, keepdim=True)).sigmoid() * (first - second)
        mse = ((fused - batch["target_image"]) ** 2).mean((1, 2, 3))
        fine_loss = 2 * compute_bce(logits, target, weights)
        return {
            "bce": fine_loss + compute_bce(coarse_logits, coarse_target, coarse_weights) / 2,
            "ssim": 2 * compute_ssim_loss(logits[:, :1].sigmoid() * valid, target[:, :1] * valid),
            "image": 0.5 * (1 + mse / _MSE_FLOOR).log().mean(),
        }

    def create_optimiser(self) -> torch.optim.Optimizer:
        unet = self.network.get_submodule("unet")
        kernels = [parameter for parameter in unet.parameters() if parameter.dim() == 4]
        return Muon(self.parameters(), kernels, self.learning_rate)

    def val_dataloader(self) -> DataLoader:
        """Cache the batches: on a GPU, generating pairs takes longer than training on them."""
        self._validation_batches = self._validation_batches or list(super().val_dataloader())
        return DataLoader(self._validation_batches, batch_size=None)


def train_model(config: RunConfig, photo_directory: Path | None) -> None:
    """Train on rendered images and any masked photos in `photo_directory`, and export to ONNX."""
    torch.manual_seed(config.seed)
    network, samplers = ShippedNetwork(), []
    splits = read_masked_photos(photo_directory, grey=True) if photo_directory else ((), ())
    for split_index, photos in enumerate(splits):
        if photos:
            rendered_count = round(_RENDERED_IMAGES_PER_PHOTO * len(photos))
        else:
            rendered_count = _RENDERED_ONLY_COUNTS[split_index]
        rendered = render_masked_photos(rendered_count, seed=split_index)
        samplers.append(partial(sample_rig_pair, [*photos, *rendered]))
    if train_task(ShippedTask(network, *samplers), config, {"photos": photo_directory}):
        export_model(network, config.output_directory / "fusion.onnx")


def export_model(network: ShippedNetwork, path: Path) -> None:
    """Write the complete fusion graph to `path`, with a dynamic image size."""
    graph, inputs = DeployedNetwork(network), make_example_inputs(90, 125)
    export_onnx(graph, inputs, OUTPUT_NAMES, {"kind": "fusion"}, path, DYNAMIC_AXES)
